"""Hidden folders in which output is written before it is renamed, and the clearing of those that killed writers left.

A staging folder's name says which destination it is for and which process made it, so that no lock is needed.
"""

import contextlib
import os
import re
import secrets
import shutil
import time
import zlib
from collections.abc import Iterator

from relight._base import processes
from relight._storage.durable_renames import REPLACED
from relight._storage.interface import PENDING
from relight._storage.local import LocalFolder

# A process on another host can't be asked whether it lives. It is taken for dead after so long without a write.
_IDLE_SECONDS = 600


@contextlib.contextmanager
def created(inside: LocalFolder, destination: str) -> Iterator[LocalFolder]:
    """Yields a new staging folder for the entry of `inside` that is named `destination`, and deletes it afterwards."""
    staging = inside.child(_new_name(destination))
    try:
        staging.create()
        yield staging
    finally:
        shutil.rmtree(staging.path, ignore_errors=True)


def sweep(inside: LocalFolder, destination: str) -> None:
    """Deletes the staging folders that dead processes made for `destination`. Failing to is no error."""
    pattern = re.compile(rf"\.{_tag(destination)}\.(\d+_\d+_[0-9a-f-]+|)\.[0-9a-f]+{re.escape(PENDING)}({REPLACED})?")
    try:
        names = os.listdir(inside.path)
    except OSError:
        return
    for match in filter(None, map(pattern.fullmatch, names)):
        owner, is_replaced = match.groups()
        path = inside.child(match.string).path
        # A kill in the middle of an exchange leaves the only copy of the old content under this name.
        is_only_copy = is_replaced and destination not in names
        with contextlib.suppress(OSError):
            if not is_only_copy and _is_abandoned(path, owner.replace("_", ":")):
                # If its writer lives after all, it finds the whole folder gone and can't publish a part of it.
                claimed = inside.child(_new_name(destination)).path
                os.rename(path, claimed)
                shutil.rmtree(claimed)


def _new_name(destination: str) -> str:
    owner = processes.identity().replace(":", "_")  # Some file systems allow no colon in a name.
    return f".{_tag(destination)}.{owner}.{secrets.token_hex(6)}{PENDING}"


def _tag(destination: str) -> str:
    """Stands for the destination's name, which may be too long to be a part of another."""
    return f"{zlib.crc32(os.fsencode(destination)):08x}"


def _is_abandoned(path: str, owner: str) -> bool:
    if os.path.islink(path):
        return False
    boot_id = owner.rpartition(":")[2]
    if boot_id and processes.identity().endswith(boot_id):
        return processes.has_ended(owner)
    with os.scandir(path) as files:
        last_write = max([os.stat(path).st_mtime, *(file.stat().st_mtime for file in files)])
    return time.time() - last_write > _IDLE_SECONDS
