"""Watches a script's `Checkpointer`s, and halts the script where the instructions of `relight check` say."""

import contextlib
import fcntl
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import msgspec
from torch.optim.optimizer import register_optimizer_step_post_hook

from relight._check import VARIABLE, attributes, fingerprint
from relight._check.protocol import Event, Halted, Instructions, Lingering, Opened, Phase, Sighting
from relight._ranks.world import World
from relight._state.component_graph import ComponentGraph
from relight._state.components import components_of
from relight._state.report import Restored

# Attributes are searched in this many sightings: the one at the stop, and the one after it.
_CLOSE_SIGHTINGS = 2


def probe_for(directory: str, state: Any, world: World) -> "Probe":
    """Returns the probe for a new `Checkpointer`. A script that opens one folder again and again gets the same one."""
    ranks = tuple(world.members)
    if ranks == (0,):
        # A launcher's processes need not have formed a group, and each still needs a log of its own.
        ranks = (int(os.environ.get("RANK") or 0),)
    process = _process(os.environ[VARIABLE], ranks[world.rank])
    probe = process.probe_for(_ProbeKey(directory, ranks))
    probe.watch(state)
    return probe


class _ProbeKey(NamedTuple):
    """What tells the `Checkpointer`s of one process apart."""

    directory: str
    ranks: tuple[int, ...]


class _Process:
    """What the probes of one process share: the instructions, this rank's log, and the decision to halt.

    Attributes:
        instructions: What the command asks of this run.
        probes: The probe of each `Checkpointer`.
        last_step: The step at which the process halts, once a probe has come to it.
        updates: The number of steps that the process's optimizers have taken.
    """

    def __init__(self, instructions: Instructions, rank: int) -> None:
        self.instructions = instructions
        self.probes: dict[_ProbeKey, Probe] = {}
        self.last_step: int | None = None
        self.updates = 0
        self._rank = rank
        register_optimizer_step_post_hook(self._count_update)

    def _count_update(self, *_: object) -> None:
        self.updates += 1

    def probe_for(self, key: _ProbeKey) -> "Probe":
        """Returns the probe for `key`. If it is new, the command is told of it."""
        if key not in self.probes:
            name = self._next_name(key.ranks)
            self.probes[key] = Probe(self, name)
            self.write(Opened(name, key.directory, list(key.ranks), os.getpgrp()))
        return self.probes[key]

    def _next_name(self, ranks: tuple[int, ...]) -> str:
        """Names a probe by its ranks and its turn. Its folder won't do, as that may differ between ranks and runs."""
        earlier = [key for key in self.probes if key.ranks == ranks]
        return f"{ranks[0]}-{ranks[-1]}-{len(ranks)}-{len(earlier)}"

    def write(self, event: Event) -> None:
        with open(self.instructions.logs / str(self._rank), "ab") as log:
            log.write(msgspec.json.encode(event) + b"\n")

    def end_at(self, step: int) -> None:
        """Makes `step` the last one. Other probes may still come to it, but none goes past it."""
        self.last_step = step

    def halt(self) -> NoReturn:
        """Waits to be killed by the command, so that no `finally` of the script's runs, just as in a real kill.

        To exit at once would bring down the ranks that aren't done yet. It only exits if the command is gone.
        """
        self.write(Halted())
        with contextlib.suppress(OSError), open(self.instructions.leash) as leash:
            fcntl.flock(leash, fcntl.LOCK_SH)
        os._exit(1)


@functools.cache
def _process(instructions_json: str, rank: int) -> _Process:
    return _Process(msgspec.json.decode(instructions_json, type=Instructions), rank)


class Probe:
    """Logs the state of one `Checkpointer` at each step that it is called with. Only the training thread calls it.

    Attributes:
        directory: The temporary folder that the `Checkpointer` must use in place of the script's.
        mirror: The folder that it must use in place of the script's mirror, if the script has one.
    """

    def __init__(self, process: _Process, name: str) -> None:
        self.directory = process.instructions.checkpoints / name
        self.mirror = process.instructions.checkpoints / f"{name}-mirror"
        self._process = process
        self._name = name
        self._state: Any = None
        self._step = 0
        # Whether the script has resumed or stepped with this `Checkpointer`, and not only made it.
        self._in_use = False
        self._has_resumed = False
        self._sightings_since_stop = 0
        # How things stood at the last sighting.
        self._last_updates = process.updates
        self._last_paths: list[str] | None = None

    def watch(self, state: Any) -> None:
        """Takes the state, as the script gave it to the `Checkpointer`, that later sightings are of."""
        self._state = state

    def resumed(self, restored: Restored) -> None:
        """Logs the state as `resume()` returns, unless the script has used this folder before in this run."""
        if self._in_use:
            return
        self._step = restored.step
        self._in_use = True
        self._has_resumed = True
        is_at_stop = self._process.instructions.phase is Phase.RESUMED
        if is_at_stop:
            self._sightings_since_stop = 1
        notes = [] if restored.exact else restored.notes
        self._record(closely=is_at_stop, resumed=True, notes=notes)

    def reached(self, step: int, save_durably: Callable[[], None]) -> None:
        """Logs the state at a step where the script could save. If the run has done its part, this never returns.

        Args:
            step: The step. A second call for the same one does nothing.
            save_durably: Saves this step and waits for the commit. It is called at the stop of the stopped run.
        """
        process = self._process
        if step == self._step:
            return
        is_past_last_step = process.last_step is not None and step != process.last_step
        if is_past_last_step:
            process.halt()
        self._step = step
        self._in_use = True

        has_reached_stop = step >= process.instructions.stop
        if has_reached_stop:
            self._sightings_since_stop += 1
        self._record(closely=has_reached_stop and self._sightings_since_stop <= _CLOSE_SIGHTINGS)

        if self._script_skipped_resume():
            process.halt()
        # A run ends no sooner than one sighting after the stop, or there would be nothing to compare.
        has_reached_end = step >= process.instructions.end and self._sightings_since_stop > 1
        if process.instructions.phase is Phase.STOPPED and has_reached_stop:
            process.end_at(step)
            save_durably()
        elif has_reached_end:
            process.end_at(step)
        if process.last_step is not None:
            self._halt_or_linger()

    def _script_skipped_resume(self) -> bool:
        """Whether this run should have resumed, but takes steps without any call of `resume()`."""
        if self._process.instructions.phase is not Phase.RESUMED:
            return False
        return not any(probe._has_resumed for probe in self._process.probes.values())

    def _halt_or_linger(self) -> None:
        """Halts at the last step, unless another `Checkpointer` in use has yet to come to it."""
        in_use = [probe for probe in self._process.probes.values() if probe._in_use]
        if all(probe._step == self._step for probe in in_use):
            self._process.halt()
        self._process.write(Lingering())

    def _record(self, *, closely: bool, resumed: bool = False, notes: Sequence[str] = ()) -> None:
        """Writes a sighting of the current step. `closely` adds the attributes, which are slow to search."""
        state = components_of(self._state, changing=False)
        digests = fingerprint.of_state(state)
        paths = list(digests)
        sighting = Sighting(
            name=self._name,
            step=self._step,
            paths=None if paths == self._last_paths else paths,
            digests=b"".join(digests.values()),
            generators=fingerprint.of_generators(),
            resumed=resumed,
            notes=list(notes),
        )
        if closely:
            sighting.attributes = attributes.look(state)
            sighting.has_gradients = bool(ComponentGraph(state).gradients())
        sighting.updates = self._process.updates - self._last_updates
        self._last_paths = paths
        self._last_updates = self._process.updates
        self._process.write(sighting)
