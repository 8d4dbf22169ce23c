"""Files that lie beside a checkpoint under names that other tools know, such as `config.json`.

No restore reads them. Their names hold no attempt, so a list that does says whose they are. It is written before
them and deleted after them, so that whatever a kill leaves can still be proved to be ours.
"""

import contextlib
from collections.abc import Collection, Mapping

import msgspec

from relight._base.errors import CheckpointNotFoundError
from relight._native import schema
from relight._storage import PENDING, Folder

_LONGEST_LIST = 1 << 20  # bytes


def write(folder: Folder, attempt: str, files: Mapping[str, bytes]) -> None:
    """Makes `files` durable in `folder`, each in one piece. A name may have slashes, for a folder inside."""
    folder.overwrite(schema.plain_list_name(attempt), msgspec.json.encode(sorted(files)))
    folder.sync()
    for path, data in files.items():
        place = _place_of(folder, path)
        if place is None:
            raise ValueError(f"{path!r} can't be the name of a file in {folder}")
        parent, name = place
        parent.create()
        parent.overwrite(name, data)
        parent.sync()


def names(folder: Folder, attempt: str) -> list[str]:
    """The plain files of `attempt`. A list that is missing or damaged proves nothing, and so names none."""
    try:
        return msgspec.json.decode(folder.read(schema.plain_list_name(attempt), _LONGEST_LIST), type=list[str])
    except (CheckpointNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
        return []


def copy(source: Folder, attempt: str, destination: Folder) -> None:
    """Copies the plain files of `attempt` as they are now, if it has any. A user may have edited or deleted some."""
    if source.stat(schema.plain_list_name(attempt)) is None:
        return
    files = {}
    for path in names(source, attempt):
        if place := _place_of(source, path):
            parent, name = place
            with contextlib.suppress(CheckpointNotFoundError), parent.reader(name) as reader:
                files[path] = reader.read(0, reader.size)
    write(destination, attempt, files)


def delete(folder: Folder, lists: Collection[str]) -> None:
    """Deletes the files that only these `lists` name. The lists themselves are left for the caller."""
    others = [name for name in folder.entries() if schema.is_plain_list(name) and name not in lists]
    for path in sorted(_named_by(folder, lists) - _named_by(folder, others)):
        if place := _place_of(folder, path):
            parent, name = place
            pending = [each for each in parent.entries() if each.startswith(f"{name}.") and each.endswith(PENDING)]
            entry = parent.stat(name)
            parent.delete(pending if entry and entry.is_folder else [*pending, name])
            while parent.location != folder.location:
                parent.delete_if_empty()
                parent = parent.parent()
    folder.sync()


def _named_by(folder: Folder, lists: Collection[str]) -> set[str]:
    attempts = filter(None, map(schema.attempt_of, lists))
    return {path for attempt in attempts for path in names(folder, attempt)}


def _place_of(folder: Folder, path: str) -> tuple[Folder, str] | None:
    """The folder and the name of a plain file, or None if `path` leads outside or to a file of the checkpoint."""
    *inner, name = path.split("/")
    if any(part in ("", ".", "..") or "\\" in part or not part.isprintable() for part in [*inner, name]):
        return None
    if name.lower() == schema.ROOT or schema.attempt_of(name.lower()):
        return None
    for part in inner:
        folder = folder.child(part)
        if folder.is_link():
            return None
    return folder, name
