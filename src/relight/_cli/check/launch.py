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
from typing import BinaryIO

import msgspec
import psutil

from relight._check import VARIABLE
from relight._check.protocol import Event, Instructions
from relight._cli.check.trace import Trace

_POLL_SECONDS = 0.05
_PATIENCE_SECONDS = 3.0  # how long some ranks may go on after others have halted
_DEATH_SECONDS = 5.0  # how long killed processes get to disappear
_TAIL_BYTES = 16 << 10
_DECODER: "msgspec.json.Decoder[Event]" = msgspec.json.Decoder(Event)


def launch(command: Sequence[str], instructions: Instructions, watch: Callable[[Trace], None]) -> Trace:
    """Runs the script until it has halted or ended, kills what is left of it, and returns what it reported.

    `watch` is called many times a second with the trace so far.
    """
    shutil.rmtree(instructions.logs, ignore_errors=True)
    instructions.logs.mkdir()
    trace = Trace()
    with open(instructions.leash, "w") as leash, open(Path(instructions.folder, "output"), "w+b") as output:
        # The system frees this lock even if we are killed, which tells halted processes to end themselves.
        fcntl.flock(leash, fcntl.LOCK_EX)
        process = _start(command, instructions, output)
        try:
            _follow(process, instructions.logs, trace, watch)
        finally:
            _kill(process, (track.opened.process_group for track in trace.tracks.values()))
        size = output.seek(0, os.SEEK_END)
        output.seek(max(0, size - _TAIL_BYTES))
        trace.output = output.read().decode(errors="replace")
    return trace


def _start(command: Sequence[str], instructions: Instructions, output: BinaryIO) -> "subprocess.Popen[bytes]":
    environment = os.environ | {VARIABLE: msgspec.json.encode(instructions).decode(), "PYTHONUNBUFFERED": "1"}
    try:
        return subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
    except OSError as error:
        example = "Give the whole command, as in: relight check -- python train.py"
        raise ValueError(f"Can't run {command[0]}: {error.strerror}. {example}") from None


def _follow(process: "subprocess.Popen[bytes]", logs: Path, trace: Trace, watch: Callable[[Trace], None]) -> None:
    """Adds the script's events to `trace` until it ends, halts on every rank, or seems stuck."""
    offsets: dict[Path, int] = {}
    stuck_for = 0.0
    while trace.exit_code is None and not trace.is_complete and stuck_for < _PATIENCE_SECONDS:
        time.sleep(_POLL_SECONDS)
        if trace.may_be_stuck:
            stuck_for += _POLL_SECONDS
        else:
            stuck_for = 0.0
        # The logs are read after the poll, so that they are complete if the script has ended.
        trace.exit_code = process.poll()
        _read_logs(logs, offsets, trace)
        watch(trace)


def _read_logs(folder: Path, offsets: dict[Path, int], trace: Trace) -> None:
    """Adds the events that each rank has logged beyond its offset, and moves the offsets on."""
    for path in folder.iterdir():
        rank = int(path.name)
        with open(path, "rb") as log:
            log.seek(offsets.setdefault(path, 0))
            for line in log:
                if not line.endswith(b"\n"):  # The rank is still writing it.
                    break
                offsets[path] += len(line)
                trace.add(rank, _DECODER.decode(line))


def _kill(process: "subprocess.Popen[bytes]", groups: Iterable[int]) -> None:
    """Kills the script and every process that it has started.

    Its descendants go first, since torchrun gives each rank a session of its own. Then the process groups go, which
    catches the processes that have lost their parent.
    """
    members = _process_tree(process)
    leftover_folders: set[Path] = set()
    for member in members:
        with contextlib.suppress(psutil.Error):
            # The resource tracker frees the others' shared memory once they are gone, and then ends by itself.
            is_tracker = any("multiprocessing.resource_tracker" in word for word in member.cmdline())
            if not is_tracker:
                try:
                    leftover_folders |= _socket_folders(member)
                finally:
                    member.kill()
    deadline = time.monotonic() + _DEATH_SECONDS
    while any(map(_is_running, members)) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS / 5)
    for group in {process.pid, *groups} - {os.getpgrp()}:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signal.SIGKILL)
    process.wait()
    for folder in leftover_folders:
        shutil.rmtree(folder, ignore_errors=True)


def _process_tree(process: "subprocess.Popen[bytes]") -> list[psutil.Process]:
    """Returns the process and its descendants, or nothing if it has ended."""
    if process.poll() is not None:
        return []
    try:
        root = psutil.Process(process.pid)
        return [root, *root.children(recursive=True)]
    except psutil.Error:
        return []


def _socket_folders(process: psutil.Process) -> set[Path]:
    """Finds the temporary folders that multiprocessing makes for a loader's worker and removes only at a clean exit."""
    addresses = (Path(socket.laddr) for socket in process.net_connections("unix") if isinstance(socket.laddr, str))
    return {address.parent for address in addresses if address.parent.name.startswith("pymp-")}


def _is_running(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False
