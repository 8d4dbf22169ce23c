"""Finds the snapshots in this node's memory, for `relight ls` and `relight convert`. Nothing here imports torch."""

import contextlib
import os

from relight._base.errors import StorageError
from relight._base.text import shorten
from relight._cli import listing, terminal
from relight._cli.listing import Listed
from relight._native import commits, parts, schema
from relight._native.commits import Commit
from relight._run.memory import leftovers, marker
from relight._run.memory.private_folder import is_own_folder
from relight._storage import Folder, locate
from relight._storage.local import LocalFolder


def with_snapshots(path: str) -> list[Listed]:
    """Like `listing.checkpoints_at`, with a run's snapshots after its checkpoints. It takes a Memory folder too."""
    folder = locate(path)
    if tenants := _tenants_of(folder):
        return [item for tenant in tenants for item in _snapshots_in(LocalFolder(tenant.path))]
    if marker.is_name(folder.name):
        return _snapshots_in(folder)
    listed = listing.checkpoints_at(path)
    snapshots = _of_run(folder)
    if _newer_snapshot(listed, snapshots):
        for item in listed:
            item.newest = False
    else:
        for item in snapshots:
            item.newest = False
    return listed + snapshots


def source_for(path: str) -> str:
    """What to convert for `path`. That is a snapshot if `path` is a Memory folder, or a run that has nothing else."""
    folder = locate(path)
    if tenants := _tenants_of(folder):
        if len(tenants) > 1:
            runs = shorten([tenant.run for tenant in tenants], 3)
            raise ValueError(f"{path} has the snapshots of several runs: {runs}. Name one that `relight ls` shows.")
        return tenants[0].path
    if snapshots := _of_run(folder):
        durable = listing.checkpoints_at(path)
        if newer := _newer_snapshot(durable, snapshots):
            if not durable:
                return newer.path
            terminal.complain("warning", f"Step {newer.step} is newer, and only in memory. It is at {newer.path}.")
    return path


def _tenants_of(folder: Folder) -> list[leftovers.Tenant]:
    if not isinstance(folder, LocalFolder):
        return []
    tenants = leftovers.tenants(folder.path)
    if any(tenant.run == os.path.realpath(folder.path) for tenant in tenants):  # A run is its own Memory folder.
        return []
    return tenants


def _of_run(run: Folder) -> list[Listed]:
    """The snapshots that a resume of the run would be offered here."""
    found = None
    with contextlib.suppress(StorageError):  # The path may be a file, or anything else that isn't a run.
        found = marker.read(run)
    if found is None or not is_own_folder(found.path):
        return []
    scan = parts.scan(run)
    whole = [marker.Durable.of(commit) for commit in scan.commits if not commit.root.partial]
    if not marker.is_in_force(found, whole, [schema.step_of(each.folder.name) for each in scan.unreadable]):
        return []
    return _snapshots_in(LocalFolder(found.path), found)


def _snapshots_in(folder: Folder, vouching: marker.Marker | None = None) -> list[Listed]:
    scan = commits.scan(folder)
    if vouching:
        scan = commits.Scan.of(marker.vouched_for(vouching, scan.commits), scan.unreadable, [], [])
    listed = listing.of_run(folder, scan)
    for item in listed:
        item.in_memory = True
    return listed


def _newer_snapshot(durable: list[Listed], snapshots: list[Listed]) -> Listed | None:
    newest = max((item for item in durable + snapshots if item.newest), key=_sequence, default=None)
    return newest if newest and newest.in_memory else None


def _sequence(item: Listed) -> int:
    return item.found.root.sequence if isinstance(item.found, Commit) else 0
