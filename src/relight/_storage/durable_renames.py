"""Durable renames on a file system, for output that has no root file to publish."""

import contextlib
import ctypes
import errno
import os
from collections.abc import Iterator

from relight._base.errors import RunConflictError, StorageError
from relight._storage.local import LocalFolder

_AT_CWD, _EXCHANGE = -100, 2


def is_same(first: str, second: str) -> bool:
    """Whether two paths or URLs lead to one file or folder."""
    with contextlib.suppress(OSError):
        return first == second or os.path.samefile(first, second)
    return False


def is_movable(folder: LocalFolder) -> bool:
    """Whether another folder can take its place without breaking a link, a mount or the working directory."""
    path = folder.path
    if not os.path.lexists(path):
        return True
    is_anchor = os.path.islink(path) or os.path.ismount(path) or is_same(path, os.curdir)
    return not is_anchor and os.access(os.path.dirname(path), os.W_OK)


def move(old: LocalFolder, new: LocalFolder, replace: bool) -> None:
    """Gives a file a new name. It may keep the old one too."""
    with _arriving(new):
        if not replace:
            try:
                os.link(old.path, new.path)  # unlike a rename, it fails if the name is taken
            except OSError:  # which is also how a file system without hard links answers
                if os.path.lexists(new.path):
                    raise FileExistsError(errno.EEXIST, new.path) from None
            else:
                return
        os.replace(old.path, new.path)


def move_folder(old: LocalFolder, new: LocalFolder) -> None:
    """`new` must be absent or empty."""
    with _arriving(new):
        os.rename(old.path, new.path)


def exchange(first: LocalFolder, second: LocalFolder) -> None:
    """Swaps two folders: at one instant where the system can, and otherwise with `second` absent for a moment."""
    with _arriving(second):
        swap = getattr(ctypes.CDLL(None), "renameat2", None)
        if swap and swap(_AT_CWD, os.fsencode(first.path), _AT_CWD, os.fsencode(second.path), _EXCHANGE) == 0:
            return
        aside = first.path + "-replaced"
        os.rename(second.path, aside)
        try:
            os.rename(first.path, second.path)
        except BaseException:
            os.rename(aside, second.path)
            raise
        os.rename(aside, first.path)


@contextlib.contextmanager
def _arriving(at: LocalFolder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.EEXIST, errno.ENOTEMPTY):
            raise RunConflictError(f"Another process wrote {at} meanwhile, and it was left alone.") from None
        raise StorageError(f"Could not publish {at}: {error.strerror}. Check the disk and permissions.") from error
    at.parent().sync()
