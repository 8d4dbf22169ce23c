"""Runs the user's command once, and leaves none of its processes behind."""

import contextlib
import fcntl
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import msgspec
import psutil

from relight._check import VARIABLE
from relight._check.protocol import Event, Instructions
from relight._cli.check.trace import Trace

_POLL_SECONDS = 0.05
_PATIENCE_SECONDS = 3.0
_TAIL_BYTES = 16 << 10
_DECODER: "msgspec.json.Decoder[Event]" = msgspec.json.Decoder(Event)


def launch(command: Sequence[str], plan: Instructions, watch: Callable[[Trace], None]) -> Trace:
    """Returns when the script has halted or ended. `watch` is called as it goes."""
    shutil.rmtree(plan.logs, ignore_errors=True)
    plan.logs.mkdir()
    environment = os.environ | {VARIABLE: msgspec.json.encode(plan).decode(), "PYTHONUNBUFFERED": "1"}
    trace = Trace()
    offsets: dict[Path, int] = {}
    with open(plan.leash, "w") as leash, open(Path(plan.folder, "output"), "w+b") as output:
        fcntl.flock(leash, fcntl.LOCK_EX)
        try:
            process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )
        except OSError as error:
            example = "Give the whole command, as in: relight check -- python train.py"
            raise ValueError(f"Can't run {command[0]}: {error.strerror}. {example}") from None
        try:
            stuck_for = 0.0
            while trace.exit_code is None and not trace.is_complete and stuck_for < _PATIENCE_SECONDS:
                time.sleep(_POLL_SECONDS)
                stuck_for = stuck_for + _POLL_SECONDS if trace.may_be_stuck else 0.0
                trace.exit_code = process.poll()
                _read_logs(plan.logs, offsets, trace)
                watch(trace)
        finally:
            _kill(process, (track.opened.process_group for track in trace.tracks.values()))
        output.seek(max(0, output.seek(0, os.SEEK_END) - _TAIL_BYTES))
        trace.output = output.read().decode(errors="replace")
    return trace


def _read_logs(folder: Path, offsets: dict[Path, int], trace: Trace) -> None:
    for path in folder.iterdir():
        with open(path, "rb") as log:
            log.seek(offsets.setdefault(path, 0))
            for line in log:
                if not line.endswith(b"\n"):
                    break
                offsets[path] += len(line)
                trace.add(int(path.name), _DECODER.decode(line))


def _kill(process: "subprocess.Popen[bytes]", groups: Iterable[int]) -> None:
    """Descendants, since torchrun gives each rank a session of its own; then groups, for what has lost its parent."""
    family = []
    if process.poll() is None:
        with contextlib.suppress(psutil.Error):
            family = [root := psutil.Process(process.pid), *root.children(recursive=True)]
    litter: set[Path] = set()
    for member in family:
        with contextlib.suppress(psutil.Error):
            # This one frees the others' shared memory once they are gone, and then ends.
            if not any("multiprocessing.resource_tracker" in word for word in member.cmdline()):
                try:
                    litter |= _socket_folders(member)
                finally:
                    member.kill()
    deadline = time.monotonic() + 5
    while any(map(_is_running, family)) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS / 5)
    for group in {process.pid, *groups} - {os.getpgrp()}:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signal.SIGKILL)
    process.wait()
    for folder in litter:
        shutil.rmtree(folder, ignore_errors=True)


def _socket_folders(process: psutil.Process) -> set[Path]:
    """The temporary folder that multiprocessing makes for a loader's worker, and removes only at a clean exit."""
    addresses = (Path(socket.laddr) for socket in process.net_connections("unix") if isinstance(socket.laddr, str))
    return {address.parent for address in addresses if address.parent.name.startswith("pymp-")}


def _is_running(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False
