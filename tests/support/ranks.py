"""Real ranks for tests: processes in a gloo group on loopback, and real `torchrun` commands.

One server imports torch once, and every job's ranks are forked from it. That costs little, and nothing that a
test patches, caches or breaks in a rank reaches the next test.
"""

import contextlib
import dataclasses
import datetime
import multiprocessing
import multiprocessing.connection
import os
import signal
import socket
import subprocess
import sys
import time
import traceback
import warnings
from typing import NamedTuple

import cloudpickle
import psutil
import torch.distributed as dist

from relight import CheckpointWarning
from support.warned import collect_warnings

# Optimizers import `torch._dynamo` on first use, which takes as long as torch itself.
PRELOADED = [
    "pytest",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
    "relight._run.checkpointer",
    "relight._api.restore",
    "relight._api.save",
    "relight.distributed",
]
GRACE = 1.0  # Seconds that the others get to report, once one rank of `run` has failed.


@dataclasses.dataclass(frozen=True)
class Died:
    """A rank that gave no answer. `exitcode` is minus the signal that killed it, or None if it was still running."""

    exitcode: int | None


class _Answer(NamedTuple):
    failed: bool
    value: object  # The result, the exception, or `Died`.
    warned: tuple[str, ...] = ()


class Ranks:
    """Runs `function(*args, **kwargs)` on each of `n` ranks. Closures and lambdas work; all travels by value.

    A `CheckpointWarning` that a rank doesn't catch is issued again in the test once the ranks are done, where it is
    an error unless the test expects it. Raising it in the rank instead would leave the other ranks waiting. The
    warnings of a rank that dies are lost with it.
    """

    def __init__(self):
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(PRELOADED)

    def run(self, n, function, /, *args, time_limit=120, **kwargs):
        """The results by rank. The first failure is raised here, with the rank's traceback."""
        answers = self._gather(n, (function, args, kwargs), time_limit, stop_on_failure=True)
        for rank, (failed, value, _) in answers.items():
            if failed:
                raise AssertionError(f"rank {rank} of {n}: {value}") if isinstance(value, Died) else value
        _warn_again(answers)
        return [answers[rank].value for rank in range(n)]

    def outcomes(self, n, function, /, *args, time_limit=120, **kwargs):
        """Each rank's result, exception (`SystemExit` too) or `Died`. A rank that is done stays in the group."""
        answers = self._gather(n, (function, args, kwargs), time_limit, stop_on_failure=False)
        _warn_again(answers)
        return [answers[rank].value for rank in range(n)]

    def _gather(self, n, call, time_limit, stop_on_failure):
        """Returns each rank's `_Answer` by rank, in order of arrival."""
        job = _dumps(call)
        with contextlib.ExitStack() as stack:
            # As under torchrun, the store outlives any rank.
            store = _loopback_store()
            waiting = {}
            for rank in range(n):
                place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": n, "LOCAL_WORLD_SIZE": n}
                place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store.port}
                environment = {**os.environ, **{name: str(value) for name, value in place.items()}}
                ours, theirs = self._context.Pipe()
                process = self._context.Process(target=_serve, args=(theirs, environment, job))
                process.start()
                theirs.close()
                stack.enter_context(ours)
                stack.callback(_end, process)
                waiting[rank] = (process, ours)
            return _collect(waiting, time.monotonic() + time_limit, stop_on_failure)


def _warn_again(answers):
    for rank, answer in answers.items():
        for message in answer.warned:
            warnings.warn(f"On rank {rank}: {message}", CheckpointWarning, stacklevel=3)


def _collect(waiting, deadline, stop_on_failure):
    answers = {}
    while waiting and (left := deadline - time.monotonic()) > 0:
        multiprocessing.connection.wait(
            [x for process, pipe in waiting.values() for x in (process.sentinel, pipe)], left
        )
        for rank, (process, pipe) in list(waiting.items()):
            if process.is_alive() and not pipe.poll():
                continue
            answers[rank] = _receive(process, pipe)
            del waiting[rank]
            if stop_on_failure and answers[rank].failed:
                deadline = min(deadline, time.monotonic() + GRACE)
    return answers | dict.fromkeys(waiting, _Answer(True, Died(None)))


def _receive(process, pipe):
    with contextlib.suppress(EOFError, ConnectionError):
        if pipe.poll():
            return cloudpickle.loads(pipe.recv_bytes())
    process.join()
    return _Answer(True, Died(process.exitcode))


def _end(process):
    # A rank leads a process group, which has its loader workers too.
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.join()


def _loopback_store():
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    return dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def _dumps(call):
    # Under pytest's importlib mode, no other process can import a test module by its name.
    for name, module in list(sys.modules.items()):
        if name.rpartition(".")[2].startswith(("test_", "conftest")):
            cloudpickle.register_pickle_by_value(module)
    return cloudpickle.dumps(call)


def _serve(pipe, environment, job):
    os.setpgid(0, 0)
    multiprocessing.set_start_method(None, force=True)  # Loader workers start as they would in a script.
    os.environ.clear()
    os.environ.update(environment)
    rank, n = int(environment["RANK"]), int(environment["WORLD_SIZE"])
    warned = collect_warnings()
    try:
        timeout = datetime.timedelta(seconds=120)
        store = dist.TCPStore("127.0.0.1", int(environment["MASTER_PORT"]), timeout=timeout)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=n, timeout=timeout)
        function, args, kwargs = cloudpickle.loads(job)
        # No rank may die on purpose while another is still connecting to it.
        store.set(f"connected/{rank}", "")
        store.wait([f"connected/{other}" for other in range(n)])
        result = function(*args, **kwargs)
        answer = cloudpickle.dumps(_Answer(False, result, tuple(warned)))
    except BaseException as error:
        copy = _portable(error, f"On rank {rank} of {n}:\n{traceback.format_exc()}")
        answer = cloudpickle.dumps(_Answer(True, copy, tuple(warned)))
    sys.stdout.flush()
    sys.stderr.flush()
    pipe.send_bytes(answer)
    # Leaving now would look like a crash to the ranks that are still at work.
    with contextlib.suppress(EOFError):
        pipe.recv_bytes()
    os._exit(0)


def _portable(error, where):
    try:
        copy = cloudpickle.loads(cloudpickle.dumps(error))
    except Exception:
        copy = AssertionError(repr(error))
    copy.add_note(where)
    return copy


def torchrun_command(script, *args, nproc=2, options=()):
    """The words of a `torchrun` command on 127.0.0.1. `options` are torchrun's own, such as `--max-restarts=1`."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1", f"--nproc-per-node={nproc}"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [*launcher, *rendezvous, *options, str(script), *map(str, args)]


def torchrun(script, *args, nproc=2, options=(), check=True, env=None, cwd=None, time_limit=240):
    """Runs it to its end, and returns the `CompletedProcess`, with text output. `env` adds variables."""
    command = torchrun_command(script, *args, nproc=nproc, options=options)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env={**os.environ, **(env or {})}, cwd=cwd, **pipes) as launcher:
        try:
            stdout, stderr = launcher.communicate(timeout=time_limit)
        except BaseException:
            # torchrun's workers have sessions of their own, and would outlive it.
            for worker in psutil.Process(launcher.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    worker.kill()
            launcher.kill()
            raise
    assert not check or launcher.returncode == 0, f"torchrun ended with {launcher.returncode}:\n{stdout}\n{stderr}"
    return subprocess.CompletedProcess(command, launcher.returncode, stdout, stderr)
