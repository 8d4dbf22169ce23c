"""Compares replicas behind training, for a save with `overlap`.

A rank has to know what it writes before its snapshot is taken. So it guesses that the tensors which differed between
the ranks last time differ now, and that the others are equal. The save thread then checks the guess, while the
optimizer's next step is still held back. If this rank turns out to have more to write, those tensors are copied too,
and get files of their own. What it turns out not to have needed is written anyway, and is never read.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

import torch

from relight._base.errors import CheckpointError
from relight._base.memory import allocate
from relight._native import partitioner
from relight._native.agreement import Comparison
from relight._native.arena_keeper import fits_in_memory
from relight._native.file_packer import PackedFile, pack
from relight._native.file_writer import Payload
from relight._native.health import HealthCheck
from relight._native.partitioner import Part
from relight._native.schema import Layout
from relight._native.snapshot import Arena
from relight._state.capture import Captured
from relight._torch import streams
from relight._torch.transfers import Download


class Contents(NamedTuple):
    """What one rank writes, and the layout by which readers will find it."""

    files: list[PackedFile]
    payload: Payload
    health: HealthCheck
    layout: Layout | None


class _Amendment(NamedTuple):
    """The true layout, and the further files that it takes, if any."""

    layout: Layout
    files: list[PackedFile]
    arena: Arena | None
    health: HealthCheck


class _Pending(NamedTuple):
    """What the comparison needs. It holds live tensors, so it is dropped as soon as it has been used."""

    comparison: Comparison
    captured: Captured
    missing_parts: Callable[[Layout], list[Part]]


class LateComparison:
    """The rest of one save's comparison. The training thread makes it, and the thread that writes calls `amend`.

    If the snapshot is written to a second folder, that write calls `amend` again once the first has ended.

    Args:
        devices: Where the captured tensors are.
        missing_parts: Gives the parts that this rank has to write under a layout, and that aren't in its snapshot.
        file_size: About how many bytes a further file may have.
    """

    def __init__(
        self,
        comparison: Comparison,
        captured: Captured,
        devices: Collection[torch.device],
        missing_parts: Callable[[Layout], list[Part]],
        file_size: int,
    ) -> None:
        self._pending: _Pending | None = _Pending(comparison, captured, missing_parts)
        self._amendment: _Amendment | None = None
        self._file_size = file_size
        self._devices = devices
        self._download = Download(devices)  # From here the side streams follow training's work so far.

    def amend(self, guessed: Contents) -> Contents:
        """Returns what really has to be written. The first call compares the tensors, and is collective."""
        pending, self._pending = self._pending, None
        if pending:
            self._amendment = self._compare(pending, guessed)
        if self._amendment is None:
            raise CheckpointError("The ranks could not compare their copies of the state, so nothing was saved.")
        layout, files, arena, health = self._amendment
        if arena is None:
            return guessed._replace(layout=layout)
        return Contents([*guessed.files, *files], _Extended(guessed.payload, arena, files), health, layout)

    def _compare(self, pending: _Pending, guessed: Contents) -> _Amendment:
        comparison, captured, missing_parts = pending
        with streams.on_side_streams(filter(streams.has_streams, self._devices)):
            layout = comparison.finish(captured)
        parts = [] if layout == guessed.layout else missing_parts(layout)
        if not parts:
            return _Amendment(layout, [], None, guessed.health)

        files = pack(captured, parts, (), self._file_size)
        size = Arena.size_for(files)
        if not fits_in_memory(size):
            raise CheckpointError(
                f"{size / 1e6:,.0f} MB of state has begun to differ between the ranks, and there is no memory left "
                "for a copy of it, so nothing was saved. Save again: the next save expects the difference."
            )
        tensors: list[torch.Tensor] = [partitioner.data_of(captured, part) for part in parts]
        arena = Arena([allocate(size)], self._devices)
        self._download.copy(arena.views(files, tensors), tensors, lambda _: None)
        return _Amendment(layout, files, arena, guessed.health.extended(captured, parts, files))


class _Extended:
    """A `Payload` with some more files, which are in an arena of their own."""

    def __init__(self, first: Payload, arena: Arena, files: Collection[PackedFile]) -> None:
        self._first = first
        self._arena = arena
        self._files = set(files)
        self.window = first.window
        self.threads = first.threads

    def read(self, file: PackedFile, start: int, stop: int, thread: int) -> memoryview:
        if file in self._files:
            return self._arena.read(file, start, stop, thread)
        return self._first.read(file, start, stop, thread)

    def finish(self) -> None:
        self._first.finish()
