"""Finds parameters that are NaN or infinite, in the blocks of a save as they pass to the writer.

A float is non-finite when all of its exponent's bits are set. Read as an integer, it is then at least as large as
infinity is, so two maxima decide for a whole range, and bfloat16 needs no conversion.
"""

import bisect
import copy
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch

from relight._native.file_packer import PackedFile
from relight._native.partitioner import Part
from relight._state.capture import Captured
from relight._state.component_graph import address_of


class _Bits(NamedTuple):
    """How the non-finite values of a dtype look, less their sign."""

    width: int  # in bytes
    smallest_non_finite: int
    smallest_nan: int


_FLOAT16 = _Bits(2, 0x7C00, 0x7C01)
_FLOAT32 = _Bits(4, 0x7F800000, 0x7F800001)
_FLOAT64 = _Bits(8, 0x7FF << 52, (0x7FF << 52) + 1)
_BITS = {
    "float8_e4m3fn": _Bits(1, 0x7F, 0x7F),
    "float8_e5m2": _Bits(1, 0x7C, 0x7D),
    "bfloat16": _Bits(2, 0x7F80, 0x7F81),
    "float16": _FLOAT16,
    "float32": _FLOAT32,
    "float64": _FLOAT64,
    "complex32": _FLOAT16,
    "complex64": _FLOAT32,
    "complex128": _FLOAT64,
}


class _Range(NamedTuple):
    """Bytes of a file in which no element's magnitude may reach `limit`."""

    start: int
    stop: int
    width: int
    limit: int
    name: str


class HealthCheck:
    """Knows where the parameters lie in a rank's files. It never changes, so any thread may use it.

    Buffers and optimizer state are left alone: a mask may hold -inf, and a gradient scaler overflows by design. A
    frozen parameter may be a mask too, so only NaN counts there.
    """

    def __init__(self, captured: Captured, parts: Sequence[Part], files: Sequence[PackedFile]) -> None:
        self._is_trained = _parameters_among(captured)
        self._tensors: dict[PackedFile, list[_Range]] = {}
        self._runs: dict[PackedFile, list[_Range]] = {}
        self._add(captured, parts, files)

    def extended(self, captured: Captured, parts: Sequence[Part], files: Sequence[PackedFile]) -> Self:
        """A check that also knows some more files of the same save. Unlike a new one, it looks at no live module."""
        extended = copy.copy(self)
        extended._tensors = dict(self._tensors)
        extended._runs = dict(self._runs)
        extended._add(captured, parts, files)
        return extended

    def _add(self, captured: Captured, parts: Sequence[Part], files: Sequence[PackedFile]) -> None:
        is_trained = self._is_trained
        for file in files:
            ranges = []
            for slot in file.slots:
                item = parts[slot.part].item
                bits = _BITS.get(slot.dtype)
                if bits and slot.size and item in is_trained:
                    _, name, *_ = captured.leaves[item]
                    limit = bits.smallest_non_finite if is_trained[item] else bits.smallest_nan
                    ranges.append(_Range(slot.position, slot.position + slot.size, bits.width, limit, name))
            self._tensors[file] = ranges
            self._runs[file] = _join(ranges)

    def non_finite_in(self, file: PackedFile, start: int, data: memoryview) -> list[str]:
        """The names of the parameters that have a non-finite value in these bytes of `file`."""
        if not _faulty(self._runs[file], start, data):  # Thousands of small tensors make only a few runs.
            return []
        return [each.name for each in _faulty(self._tensors[file], start, data)]


def _parameters_among(captured: Captured) -> dict[int, bool]:
    """For each captured tensor that is a parameter, by its position, whether it is being trained."""
    by_name = {}
    by_address = {}
    for (path, key), parameter in captured.graph.parameters():
        if torch.nn.parameter.is_lazy(parameter):
            continue
        by_name[f"{path}/{key}" if key else path] = parameter.requires_grad
        by_address[address_of(parameter)] = parameter.requires_grad
    for path, segments in captured.graph.segments.values():  # FSDP1 hides its parameters in flat ones.
        for segment in segments:
            by_name |= {f"{path}/{key}": True for key in segment.keys if f"{path}/{key}" not in by_name}
    by_address.pop(0, None)

    found = {}
    for item, ((_, name, *_), data) in enumerate(zip(captured.leaves, captured.data, strict=True)):
        is_trained = by_name.get(name)
        if is_trained is None and isinstance(data, torch.Tensor):  # A tied tensor is stored under its first name.
            is_trained = by_address.get(address_of(data))
        if is_trained is not None:
            found[item] = is_trained
    return found


def _join(ranges: list[_Range]) -> list[_Range]:
    runs: list[_Range] = []
    for each in ranges:
        if runs and (runs[-1].stop, runs[-1].width, runs[-1].limit) == (each.start, each.width, each.limit):
            runs[-1] = runs[-1]._replace(stop=each.stop)
        else:
            runs.append(each)
    return runs


def _faulty(ranges: list[_Range], start: int, data: memoryview) -> list[_Range]:
    first = bisect.bisect_right(ranges, start, key=lambda each: each.stop)
    end = bisect.bisect_left(ranges, start + len(data), key=lambda each: each.start)
    return [each for each in ranges[first:end] if _reaches(data[max(each.start - start, 0) : each.stop - start], each)]


def _reaches(data: memoryview, bounds: _Range) -> bool:
    largest_positive = int(np.frombuffer(data, f"<i{bounds.width}").max())
    largest_negative = int(np.frombuffer(data, f"<u{bounds.width}").max()) - (1 << 8 * bounds.width - 1)
    return max(largest_positive, largest_negative) >= bounds.limit
