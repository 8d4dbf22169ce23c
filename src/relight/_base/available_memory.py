"""How much more memory this process can touch before the system kills it. Mapping more than that still succeeds."""

import contextlib
from typing import NamedTuple

import psutil

from relight._base.control_groups import ControlGroup, groups_for


class _Names(NamedTuple):
    """What one version of Linux's control groups calls a group's figures."""

    limit: str
    usage: str
    cache_prefix: str


_NAMES_BY_VERSION = {
    1: _Names("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    2: _Names("memory.max", "memory.current", ""),
}


def available_memory() -> int:
    """The bytes that the host has free, or fewer where a container or a Slurm job has a limit of its own."""
    available = int(psutil.virtual_memory().available)
    for group in groups_for("memory"):
        with contextlib.suppress(OSError, ValueError, KeyError):  # Most groups have no limit, which reads as "max".
            available = min(available, _room_in(group))
    return available


def _room_in(group: ControlGroup) -> int:
    names = _NAMES_BY_VERSION[group.version]
    limit = int((group.folder / names.limit).read_text())
    usage = int((group.folder / names.usage).read_text())
    figures = dict(line.split() for line in (group.folder / "memory.stat").read_text().splitlines())
    # Cached files count as usage, but make way when memory is needed.
    cache = sum(int(figures[names.cache_prefix + name]) for name in ("active_file", "inactive_file"))
    return limit - usage + cache
