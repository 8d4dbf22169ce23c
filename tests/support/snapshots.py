"""Jobs that keep snapshots in memory, and what their folders hold."""

import contextlib
import json
from pathlib import Path

import relight
from support.training import new_state, train


class Crash(Exception):
    """Ends a job as a bug in its loop would, so that its snapshots stay."""


@contextlib.contextmanager
def crashing(folder, state, memory, **options):
    """A `Checkpointer` whose `with` ends in an exception. `memory` is a `Memory`, its folder, or None."""
    if isinstance(memory, Path):
        memory = relight.Memory(memory)
    with contextlib.suppress(Crash), relight.Checkpointer(folder, state, memory=memory, **options) as checkpointer:
        yield checkpointer
        raise Crash


def crash_at(step, folder, memory, roll_back=None, **options):
    """Resumes the tiny run, trains it up to `step` and crashes. Returns the report of the resume, and the state."""
    state = new_state()
    with crashing(folder, state, memory, **options) as checkpointer:
        restored = checkpointer.resume(step=roll_back)
        for next_step in range(restored.step + 1, step + 1):
            train(state)
            checkpointer.maybe_save(next_step)
    return restored, state


def steps_in(memory):
    """Those of the snapshots below a Memory folder."""
    return sorted(json.loads(root.read_text())["step"] for root in Path(memory).rglob("checkpoint.json"))


def bytes_in(memory):
    return sum(path.stat().st_size for path in Path(memory).rglob("*") if path.is_file())
