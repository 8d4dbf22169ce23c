"""Finds the runs that have snapshots in a `Memory` folder, and frees what dead ones have left.

A run whose job has died may be about to restart. So its snapshots go only when the run has been deleted, when they
are old, or when their room is needed. Those of a live job, and those of other users, never go.
"""

import contextlib
import fcntl
import logging
import os
import shutil
import time
from typing import NamedTuple

from relight._base.errors import StorageError
from relight._run.memory import marker
from relight._run.memory.private_folder import is_own_folder
from relight._storage import LOCK
from relight._storage.local import LocalFolder

logger = logging.getLogger("relight")

OWNER = "run.txt"  # In a run's folder in memory, this file has the location of the run.
_OLD = 7 * 86400.0  # seconds


class Tenant(NamedTuple):
    """One run's folder in memory."""

    changed: float
    path: str
    run: str


def tenants(memory: str) -> list[Tenant]:
    """This user's runs in the folder `memory`, the one that has been left alone longest first."""
    try:
        names = os.listdir(memory)
    except OSError:
        return []
    found = []
    for name in names:
        path = os.path.join(memory, name)
        if marker.is_name(name) and is_own_folder(path):
            with contextlib.suppress(OSError), open(os.path.join(path, OWNER), "rb") as file:
                found.append(Tenant(os.stat(path).st_mtime, path, os.fsdecode(file.read())))
    return sorted(found)


def free_unwanted(own_path: str, own_run: str) -> None:
    """Frees the snapshots beside `own_path` that no run will resume from."""
    for tenant in _neighbours(own_path):
        is_old = time.time() - tenant.changed > _OLD
        if is_old or tenant.run == own_run or _is_disowned(tenant):
            _free_unless_live(tenant)


def free_one(own_path: str) -> bool:
    """Makes room at the cost of the run that has been dead longest. Returns whether there was one."""
    return any(map(_free_unless_live, _neighbours(own_path)))


def delete(path: str) -> None:
    """Deletes a run's folder in memory, whose lock the caller has. The next job frees what a kill leaves of it."""
    # Under another name, no rank that is still at work can add to it, and no run owns it.
    doomed = os.path.join(os.path.dirname(path), marker.new_name())
    os.rename(path, doomed)
    for entry in list(os.scandir(doomed)):
        if entry.is_dir(follow_symlinks=False):
            shutil.rmtree(entry.path)
        elif entry.name not in (OWNER, LOCK):
            os.unlink(entry.path)
    shutil.rmtree(doomed)


def _neighbours(own_path: str) -> list[Tenant]:
    return [tenant for tenant in tenants(os.path.dirname(own_path)) if tenant.path != own_path]


def _is_disowned(tenant: Tenant) -> bool:
    if not os.path.isabs(tenant.run):  # It is in a bucket, for which this job may have no credentials.
        return False
    try:
        found = marker.read(LocalFolder(tenant.run))
    except StorageError:
        return False
    return found is None or found.name != os.path.basename(tenant.path)


def _free_unless_live(tenant: Tenant) -> bool:
    try:
        fd = os.open(os.path.join(tenant.path, LOCK), os.O_RDONLY | os.O_CREAT, 0o600)
    except OSError:
        return False
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        delete(tenant.path)
    except OSError:
        return False
    finally:
        os.close(fd)
    logger.info("Freed the snapshots in %s, which a job of %s had left", tenant.path, tenant.run)
    return True
