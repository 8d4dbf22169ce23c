"""Compares replicas behind training, for a save with `overlap`.

A rank has to know what it writes before its snapshot is taken. So it guesses that the tensors which differed between
the ranks last time differ now, and that the others are equal. The save thread then checks the guess, while the
optimizer's next step is still held back. If this rank turns out to have more to write, those tensors are copied too,
and get files of their own. What it turns out not to have needed is written anyway, and is never read.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from relight._base.available_memory import available_memory
from relight._base.memory import allocate
from relight._native import partitioner
from relight._native.agreement import Comparison
from relight._native.file_packer import PackedFile, pack
from relight._native.file_writer import Payload
from relight._native.health import HealthCheck
from relight._native.partitioner import Part
from relight._native.schema import Layout
from relight._native.snapshot import Arena
from relight._state.capture import Captured
from relight._torch import streams
from relight._torch.transfers import Download

_ALWAYS_FITS = 16 << 20  # bytes


class Contents(NamedTuple):
    """What one rank writes, and the layout by which readers will find it."""

    files: list[PackedFile]
    payload: Payload
    health: HealthCheck
    layout: Layout | None


def can_afford(comparison: Comparison) -> bool:
    """Whether there would be the memory for a copy of all that is compared late, should all of it differ."""
    return comparison.size <= _ALWAYS_FITS or comparison.size <= available_memory()


class LateComparison:
    """The rest of one save's comparison. The training thread makes it, and the thread that writes calls `amend` once.

    Args:
        planned: What this rank writes if the guess is right.
        same_folder: The ranks that write into the same folder as `rank`.
        file_size: About how many bytes a further file may have.
    """

    def __init__(
        self,
        comparison: Comparison,
        captured: Captured,
        planned: Sequence[Part],
        rank: int,
        same_folder: Collection[int],
        file_size: int,
    ) -> None:
        self._comparison = comparison
        self._captured = captured
        self._planned = planned
        self._rank = rank
        self._same_folder = same_folder
        self._file_size = file_size
        self._download = Download(comparison.devices)  # From here the side streams follow training's work so far.

    def amend(self, guessed: Contents) -> Contents:
        """Collective. Compares the tensors, and returns what really has to be written."""
        captured = self._captured
        with streams.on_side_streams(filter(streams.has_streams, self._comparison.devices)):
            layout = self._comparison.finish()
        if layout == guessed.layout:
            return guessed
        needed = partitioner.own_parts(captured, layout, self._rank, self._same_folder)
        planned = set(self._planned)
        parts = [part for part in needed if part not in planned]
        if not parts:
            return guessed._replace(layout=layout)

        files = pack(captured, parts, (), self._file_size)
        tensors: list[torch.Tensor] = [partitioner.data_of(captured, part) for part in parts]
        arena = Arena([allocate(Arena.size_for(files))], self._comparison.devices)
        self._download.copy(arena.views(files, tensors), tensors, lambda _: None)
        payload = _Extended(guessed.payload, arena, files)
        return Contents([*guessed.files, *files], payload, guessed.health.extended(captured, parts, files), layout)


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
