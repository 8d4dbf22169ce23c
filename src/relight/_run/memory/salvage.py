"""Passes the data files of an earlier job's snapshots on to this job's slots, since new pages cost many copies.

A leader moves such files to the top of the run's folder in memory, under names that tell their size. Any rank of the
node can then claim one, by renaming it.
"""

import contextlib
import os
import secrets

_PREFIX = "left-"


def offer(file_path: str, run_path: str) -> None:
    with contextlib.suppress(OSError):
        size = os.lstat(file_path).st_size
        os.rename(file_path, os.path.join(run_path, f"{_PREFIX}{size}-{secrets.token_hex(8)}"))


def claim(run_path: str, size: int, new_path: str) -> bool:
    """Moves a file of that size to `new_path`, and returns whether there was one."""
    for name in os.listdir(run_path):
        if name.startswith(f"{_PREFIX}{size}-"):
            with contextlib.suppress(FileNotFoundError):  # Another rank was quicker.
                os.rename(os.path.join(run_path, name), new_path)
                return True
    return False


def discard(run_path: str) -> bool:
    """Deletes the files that no rank has claimed, and returns whether there were any."""
    names = [name for name in os.listdir(run_path) if name.startswith(_PREFIX)]
    for name in names:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(os.path.join(run_path, name))
    return bool(names)
