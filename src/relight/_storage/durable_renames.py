"""Durable renames on a file system, for output that has no root file to publish."""

import contextlib
import ctypes
import errno
import os
from collections.abc import Iterator

from relight._base.errors import RunConflictError, StorageError
from relight._storage.local import LocalFolder

REPLACED = "-replaced"  # Ends the name under which `exchange` keeps the second folder for a moment.

# Linux's constants for `renameat2`, which Python doesn't wrap.
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def is_same(first: str, second: str) -> bool:
    """Tells whether two paths or URLs lead to one file or folder."""
    with contextlib.suppress(OSError):
        return first == second or os.path.samefile(first, second)
    return False


def is_movable(folder: LocalFolder) -> bool:
    """Tells whether another folder can take its place without breaking a link, a mount or the working directory."""
    path = folder.path
    if not os.path.lexists(path):
        return True
    is_anchor = os.path.islink(path) or os.path.ismount(path) or is_same(path, os.curdir)
    return not is_anchor and os.access(os.path.dirname(path), os.W_OK)


def move(old: LocalFolder, new: LocalFolder, replace: bool) -> None:
    """Gives a file a new name, durably. The old name may remain too, so the caller deletes it.

    Unless `replace` is set, a file that already has the new name stays, and `RunConflictError` is raised.
    """
    with _renaming_to(new):
        if not replace:
            try:
                os.link(old.path, new.path)  # Unlike a rename, this fails if the name is taken.
            except OSError:
                # If the name is free, the file system has no hard links, and a rename has to do.
                if os.path.lexists(new.path):
                    raise FileExistsError(errno.EEXIST, new.path) from None
            else:
                return
        os.replace(old.path, new.path)


def move_folder(old: LocalFolder, new: LocalFolder) -> None:
    """Renames a folder, durably. `new` must be absent or empty."""
    with _renaming_to(new):
        os.rename(old.path, new.path)


def exchange(first: LocalFolder, second: LocalFolder) -> None:
    """Swaps two folders: at one instant where the system can, and otherwise with `second` absent for a moment."""
    with _renaming_to(second):
        if _exchange_atomically(first.path, second.path):
            return
        aside = first.path + REPLACED
        os.rename(second.path, aside)
        try:
            os.rename(first.path, second.path)
        except BaseException:
            os.rename(aside, second.path)
            raise
        os.rename(aside, first.path)


def _exchange_atomically(first: str, second: str) -> bool:
    """Returns False, having changed nothing, if the system or the file system can't."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    if renameat2 is None:
        return False
    status: int = renameat2(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE)
    return status == 0


@contextlib.contextmanager
def _renaming_to(target: LocalFolder) -> Iterator[None]:
    """Words the errors of a rename to `target`, and makes the new name durable if there were none."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.EEXIST, errno.ENOTEMPTY):
            raise RunConflictError(f"Another process wrote {target} meanwhile, and it was left alone.") from None
        raise StorageError(f"Could not publish {target}: {error.strerror}. Check the disk and permissions.") from error
    target.parent().sync()
