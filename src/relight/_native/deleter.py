"""Looks at folders for the deletion planner, and carries out its plans. Nothing else deletes a checkpoint's files."""

import contextlib
from collections.abc import Callable, Collection, Sequence

from relight._base.errors import CheckpointError, StorageError
from relight._native import commits, plain_files, schema
from relight._native.commits import Commit, Unreadable
from relight._native.deletion_planner import Deletion, FolderListing, plan_withdrawal
from relight._native.ledger import Ledger
from relight._storage import Folder

_BATCH = 100  # deletions that are announced at once


def look_at(folder: Folder, *, is_step: bool = True) -> FolderListing:
    """Lists a checkpoint's folder. A step's folder that is a link isn't entered, but one that a user named is."""
    if is_step and folder.is_link():
        return FolderListing(folder.name, (), is_link=True)
    # The root is read last. If one appears in between, it then protects its files.
    files = tuple(name for name, entry in folder.entries().items() if not entry.is_folder)
    found = commits.find_commit(folder)
    attempt = found.root.attempt if isinstance(found, Commit) else None
    return FolderListing(folder.name, files, attempt, has_damaged_root=isinstance(found, Unreadable))


def carry_out(
    plan: Sequence[Deletion],
    ledger: Ledger,
    on_done: Callable[[Deletion], object] = lambda _: None,
    held: Callable[[], Collection[str]] = tuple,
) -> dict[str, StorageError]:
    """Deletes what `plan` names. One folder that fails doesn't stop the others: its error is returned, by its name.

    Each batch is announced first, which raises `RunConflictError` in a writer that has been superseded. So whatever
    this writer deletes, however late, it saw before any successor came, and the successor has been told. Only then
    is `held` asked for the folders that readers have come to hold since the plan was made.
    """
    failures = {}
    for first in range(0, len(plan), _BATCH):
        batch = plan[first : first + _BATCH]
        ledger.announce_deletions(batch)
        if any(deletion.root for deletion in batch) and (late := {each.folder for each in batch} & set(held())):
            ledger.retract_deletions(late)
            batch = [deletion for deletion in batch if deletion.folder not in late]
        for deletion in batch:
            try:
                _delete(ledger.folder_named(deletion.folder), deletion)
            except StorageError as error:
                failures[deletion.folder] = error
            else:
                on_done(deletion)
    return failures


def withdraw(folder: Folder, attempt: str, writer: int | None = None) -> None:
    """Deletes what this process's own failed attempt wrote. It needs no lock, as nobody else can commit the attempt."""
    with contextlib.suppress(CheckpointError):  # The first error is the one to report. A sweep takes what is left.
        for deletion in plan_withdrawal(look_at(folder, is_step=False), attempt, writer):
            _delete_files(folder, deletion.files)
            if deletion.leaves_empty:
                folder.delete_if_empty()


def _delete(folder: Folder, deletion: Deletion) -> None:
    if deletion.root:
        folder.delete([schema.ROOT])
    if deletion.files:
        # No power cut may bring back a root whose data is gone, be it the one above or one that a killed writer
        # replaced or deleted without syncing.
        try:
            folder.sync()
        except StorageError:
            if folder.entries():  # Otherwise someone else has removed the whole folder.
                raise
        _delete_files(folder, deletion.files)
    if deletion.leaves_empty:
        folder.delete_if_empty()


def _delete_files(folder: Folder, names: Collection[str]) -> None:
    lists = [name for name in names if schema.is_plain_list(name)]
    if lists and folder.entries():
        plain_files.delete(folder, lists)
    folder.delete(names)
