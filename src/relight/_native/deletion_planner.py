"""Decides which files may be deleted. Every deletion in a checkpoint's folder is planned here, from listings alone.

A plan names files that were seen, and never a pattern. Each of those names holds an attempt or a random token, so no
later writer can make a file that an old plan would hit. The root is the one exception, which `ledger.py` deals with.
Plain files, which no restore needs, go with the list that names them: see `plain_files.py`.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from relight._native import schema
from relight._storage import PENDING


class FolderListing(NamedTuple):
    """What was seen in one checkpoint's folder. Its files were listed before its root was read."""

    name: str
    files: tuple[str, ...]
    attempt: str | None = None  # the one that its root names
    has_damaged_root: bool = False
    is_link: bool = False


class Deletion(NamedTuple):
    """What is to go from one folder."""

    folder: str
    files: tuple[str, ...]
    root: str | None = None  # the attempt of the root, if that goes too
    leaves_empty: bool = False  # whether nothing of ours will be left

    @property
    def attempts(self) -> set[str]:
        return set(filter(None, [self.root, *map(schema.attempt_of, self.files)]))


def plan_deletions(
    listings: Iterable[FolderListing],
    *,
    unwanted: Collection[tuple[str, str]] = (),
    failed: Collection[str] = (),
    spared: Collection[str] = (),
    spare_replaced: bool = False,
) -> list[Deletion]:
    """Plans to delete the debris in these folders, and the checkpoints among them that are `unwanted`.

    Args:
        unwanted: The folder and the attempt of each checkpoint that retention has let go.
        failed: Attempts that are known never to have been committed. Only they can be told from what a damaged root
            names.
        spared: Attempts whose files may yet be given a root here, such as a copy that was cut short.
        spare_replaced: Whether other nodes may still depend on a checkpoint that a root here has replaced.
    """
    plan = []
    for listing in listings:
        if listing.is_link:  # It leads into another run, or to an archive.
            continue
        root_goes = (listing.name, listing.attempt) in unwanted
        kept = set()
        if listing.has_damaged_root:
            kept = set(filter(None, map(schema.attempt_of, listing.files))).difference(failed)
        elif not root_goes:
            kept = _attempts_in_use(listing, spared, spare_replaced)

        files = tuple(name for name in listing.files if _is_ours(name) and schema.attempt_of(name) not in kept)
        leaves_empty = not kept and not listing.has_damaged_root
        if files or leaves_empty:
            plan.append(Deletion(listing.name, files, listing.attempt if root_goes else None, leaves_empty))
    return plan


def plan_withdrawal(listing: FolderListing, attempt: str, writer: int | None) -> list[Deletion]:
    """Plans to delete what a failed attempt, or one of its ranks, wrote, unless its root got published after all."""
    if listing.attempt == attempt:
        return []
    marks = [f"-{attempt}-", schema.plain_list_name(attempt)]
    if writer is not None:
        marks = [f"-{attempt}-{writer}-", f"-{attempt}-{writer}."]
    own = [name for name in listing.files if schema.attempt_of(name) == attempt]
    files = tuple(name for name in own if any(mark in name for mark in marks))
    return [Deletion(listing.name, files, leaves_empty=listing.attempt is None)]


def _attempts_in_use(listing: FolderListing, spared: Collection[str], spare_replaced: bool) -> set[str]:
    in_use = {listing.attempt} if listing.attempt else set()
    for name in listing.files:
        attempt = schema.attempt_of(name)
        if attempt is None:
            continue
        is_replaced = spare_replaced and listing.attempt is not None and name == schema.replaced_name(attempt)
        if is_replaced or attempt in spared:
            in_use.add(attempt)
    return in_use


def _is_ours(name: str) -> bool:
    if name.endswith(PENDING):
        return name.startswith(schema.ROOT) or schema.attempt_of(name.rsplit(".", 2)[0]) is not None
    return schema.attempt_of(name) is not None
