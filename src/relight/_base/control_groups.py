"""Finds Linux's control groups, through which a container or a Slurm job limits this process's cores and memory."""

import contextlib
from pathlib import Path
from typing import NamedTuple

_MEMBERSHIPS = Path("/proc/self/cgroup")
_MOUNT = Path("/sys/fs/cgroup")


class ControlGroup(NamedTuple):
    """The folder with one group's files, and the version of control groups, 1 or 2, which decides their names."""

    folder: Path
    version: int


def groups_for(controller: str) -> list[ControlGroup]:
    """Returns the groups that may limit this process's "cpu" or "memory": those it is in, and all above them."""
    groups = []
    with contextlib.suppress(OSError):
        for line in _MEMBERSHIPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                if not controllers:
                    groups.append(ControlGroup(_MOUNT / group, version=2))
                elif controller in controllers.split(","):
                    groups.append(ControlGroup(_MOUNT / controller / group, version=1))
    return groups
