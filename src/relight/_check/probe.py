"""Watches a script's `Checkpointer`s, and halts the script where the plan says."""

import contextlib
import fcntl
import functools
import os
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import msgspec
from torch.optim.optimizer import register_optimizer_step_post_hook

from relight._check import VARIABLE, attributes, fingerprint
from relight._check.protocol import Event, Halted, Instructions, Lingering, Opened, Phase, Sighting
from relight._ranks.world import World
from relight._state.component_graph import ComponentGraph
from relight._state.components import components_of
from relight._state.report import Restored


class _Process:
    """What the probes of one process share."""

    def __init__(self, plan: Instructions, rank: int) -> None:
        self.plan, self.rank = plan, rank
        self.probes: dict[tuple[str, tuple[int, ...]], Probe] = {}
        self.last_step: int | None = None
        self.updates = 0
        register_optimizer_step_post_hook(self._count_update)

    def _count_update(self, *_: object) -> None:
        self.updates += 1

    def write(self, event: Event) -> None:
        with open(self.plan.logs / str(self.rank), "ab") as log:
            log.write(msgspec.json.encode(event) + b"\n")

    def halt(self) -> NoReturn:
        """No `finally` of the script's runs, as after a kill. To exit now would bring down ranks that aren't done."""
        self.write(Halted())
        with contextlib.suppress(OSError), open(self.plan.leash) as leash:
            fcntl.flock(leash, fcntl.LOCK_SH)
        os._exit(1)


@functools.cache
def _process(plan: str, rank: int) -> _Process:
    return _Process(msgspec.json.decode(plan, type=Instructions), rank)


def probe_for(directory: str, state: Any, world: World) -> "Probe":
    """A script that opens one folder again and again has one probe for it."""
    ranks = tuple(world.members)
    if ranks == (0,):  # a launcher's processes need not have formed a group
        ranks = (int(os.environ.get("RANK") or 0),)
    process = _process(os.environ[VARIABLE], ranks[world.rank])
    if (directory, ranks) not in process.probes:
        # Not named for its folder, which may differ from rank to rank and from run to run.
        name = f"{ranks[0]}-{ranks[-1]}-{len(ranks)}-{sum(others == ranks for _, others in process.probes)}"
        process.probes[directory, ranks] = Probe(process, name)
        process.write(Opened(name, directory, list(ranks), os.getpgrp()))
    probe = process.probes[directory, ranks]
    probe.state = state
    return probe


class Probe:
    def __init__(self, process: _Process, name: str) -> None:
        self._process, self._name = process, name
        self.directory = process.plan.checkpoints / name
        self.mirror = process.plan.checkpoints / f"{name}-mirror"
        self.state: Any = None
        self._step = 0
        self._in_use = self._has_resumed = False
        self._since_stop = 0  # sightings at or after the stop
        self._updates = process.updates
        self._paths: list[str] | None = None

    def resumed(self, restored: Restored) -> None:
        if not self._in_use:
            self._step, self._in_use, self._has_resumed = restored.step, True, True
            after_stop = self._process.plan.phase is Phase.RESUMED
            self._since_stop = int(after_stop)
            self._record(closely=after_stop, resumed=True, notes=[] if restored.exact else restored.notes)

    def reached(self, step: int, save_durably: Callable[[], None]) -> None:
        """Called wherever the script could save."""
        process, plan = self._process, self._process.plan
        if step == self._step:
            return
        if process.last_step not in (None, step):
            process.halt()
        self._step, self._in_use = step, True
        self._since_stop += step >= plan.stop
        self._record(closely=step >= plan.stop and self._since_stop <= 2)
        probes = process.probes.values()
        if plan.phase is Phase.RESUMED and not any(probe._has_resumed for probe in probes):
            process.halt()
        if plan.phase is Phase.STOPPED and step >= plan.stop:
            process.last_step = step
            save_durably()
        elif step >= plan.end and self._since_stop > 1:
            process.last_step = step
        if process.last_step is not None:
            if all(probe._step == step for probe in probes if probe._in_use):
                process.halt()
            process.write(Lingering())

    def _record(self, closely: bool, **more: Any) -> None:
        state: Mapping[str, Any] = components_of(self.state, changing=False)
        digests = fingerprint.of_state(state)
        paths = None if list(digests) == self._paths else list(digests)
        sighting = Sighting(
            self._name, self._step, paths, b"".join(digests.values()), fingerprint.of_generators(), **more
        )
        if closely:
            sighting.attributes = attributes.look(state)
            sighting.has_gradients = bool(ComponentGraph(state).gradients())
        sighting.updates = self._process.updates - self._updates
        self._paths, self._updates = list(digests), self._process.updates
        self._process.write(sighting)
