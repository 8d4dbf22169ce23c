"""How many cores are this rank's to use, and how many transfers it should keep going with them."""

import functools
import math
import os
import re

from relight._base.control_groups import ControlGroup, groups_for

# Where torchrun, Open MPI, MPICH and Slurm say how many ranks they have started on this host.
_LOCAL_SIZE_VARIABLES = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
)
# The files that hold a control group's allowed time and its period, by the version of control groups.
_QUOTA_FILES = {1: ("cpu.cfs_quota_us", "cpu.cfs_period_us"), 2: ("cpu.max",)}

_TRANSFERS_PER_CORE = 3  # A thread that waits for a local disk leaves its core to the others.
_WORK_SECONDS = 0.002  # It is about how long a core works on each request.
_FEWEST_TRANSFERS = 4
_MOST_NEAR = 16  # More than this many gain nothing on a store that answers at once.
_MOST_FAR = 32


@functools.cache
def own_cores() -> int:
    """This rank's share of the cores that its job may use on this host. It is at least 1."""
    own = _affinity(0)
    # A launcher that binds each rank to cores of its own has divided them already. Its own affinity is the job's.
    job_cores = len(own | _affinity(os.getppid()))
    job = min([job_cores, *map(_quota_of, groups_for("cpu"))])
    return max(1, min(len(own), math.floor(job / local_ranks())))


def transfers_for(latency: float) -> int:
    """How many reads or writes to keep going, on a store that takes `latency` seconds to begin its answer."""
    waiting_per_core = latency / _WORK_SECONDS
    most = _MOST_NEAR if waiting_per_core < 1 else _MOST_FAR
    return max(_FEWEST_TRANSFERS, min(most, round(own_cores() * (_TRANSFERS_PER_CORE + waiting_per_core))))


def _affinity(pid: int) -> set[int]:
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    try:
        return os.sched_getaffinity(pid)
    except OSError:
        return set()


def local_ranks() -> int:
    """How many ranks the launcher says that this host has."""
    for variable in _LOCAL_SIZE_VARIABLES:
        # Slurm's reads like "8(x3),4", with the fullest hosts first.
        if match := re.match(r"[1-9]\d*", os.environ.get(variable, "")):
            return int(match[0])
    return 1


def _quota_of(group: ControlGroup) -> float:
    """The cores' worth of time that a group may use. No limit is written as "max" or -1, and gives infinity."""
    try:
        texts = [(group.folder / name).read_text() for name in _QUOTA_FILES[group.version]]
        allowed, period = map(int, " ".join(texts).split())
    except (OSError, ValueError):
        return math.inf
    return allowed / period if allowed > 0 else math.inf
