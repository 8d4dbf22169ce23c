"""Tells whether another process on this host is still running.

A process id alone can't, since ids are reused and other hosts have the same ones. So a process is known by its
*identity*: its id, its start time, and the id of the host's boot. These come from /proc, so only Linux has them.
"""

import os
from pathlib import Path

# The positions of two fields of /proc/<pid>/stat, counted from the first one after the command's name.
_STATE = 0
_START_TIME = 19


def start_time(pid: int) -> str:
    """Returns when a process started, in clock ticks. A zombie gives "dead", and one that can't be seen "unknown"."""
    try:
        stat = Path(f"/proc/{pid}/stat").read_text(errors="replace")
    except OSError:
        return "unknown"
    # The command's name is in parentheses, and may itself hold spaces and parentheses.
    fields = stat.rpartition(")")[2].split()
    if fields[_STATE] == "Z":
        return "dead"
    return fields[_START_TIME]


def identity(pid: int | None = None) -> str:
    """Returns a string without spaces that names one process, by default this one, among all on any host.

    It is empty for a process that has ended or can't be seen.
    """
    pid = pid or os.getpid()
    try:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return ""
    started = start_time(pid)
    if not started.isdigit():
        return ""
    return f"{pid}:{started}:{boot_id}"


def is_running_here(claimed: str) -> bool:
    """Whether the process with the identity `claimed` is running on this host."""
    if not claimed:
        return False
    pid = int(claimed.partition(":")[0])
    return identity(pid) == claimed


def has_ended(claimed: str) -> bool:
    """Whether a process that was once seen running here, with the identity `claimed`, has ended since."""
    # A process that is out of file descriptors can't read /proc at all, and that must not look like the other's end.
    # So this one also has to be able to see itself.
    return not is_running_here(claimed) and bool(identity())
