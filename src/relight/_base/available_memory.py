"""How much more memory this process can touch before the system kills it. Mapping more than that still succeeds."""

import contextlib
from pathlib import Path
from typing import NamedTuple

import psutil


class _Controller(NamedTuple):
    """Where one version of Linux's control groups keeps a group's figures."""

    mount: str
    limit: str
    usage: str
    cache_prefix: str


_V2 = _Controller("/sys/fs/cgroup", "memory.max", "memory.current", "")
_V1 = _Controller("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


def available_memory() -> int:
    """The bytes that the host has free, or fewer where a container or a Slurm job has a limit of its own."""
    available = int(psutil.virtual_memory().available)
    for controller, group in _groups():
        with contextlib.suppress(OSError, ValueError, KeyError):  # Most groups have no limit, which reads as "max".
            available = min(available, _room_in(controller, group))
    return available


def _groups() -> list[tuple[_Controller, Path]]:
    """The control groups that this process is in, and those above them."""
    groups = []
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, names, path = line.split(":", 2)
            if names == "" or "memory" in names.split(","):
                controller = _V1 if names else _V2
                own = Path(path.lstrip("/"))
                groups += [(controller, Path(controller.mount, group)) for group in (own, *own.parents)]
    return groups


def _room_in(controller: _Controller, group: Path) -> int:
    limit = int((group / controller.limit).read_text())
    usage = int((group / controller.usage).read_text())
    figures = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    # Cached files count as usage, but make way when memory is needed.
    cache = sum(int(figures[controller.cache_prefix + name]) for name in ("active_file", "inactive_file"))
    return limit - usage + cache
