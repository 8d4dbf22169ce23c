"""The CPU generators that data code draws from: reading, seeding and borrowing them."""

import json
import random
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import xxhash

GENERATOR_TYPES = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)

_TWISTER = struct.Struct("<625I?d")
_MASK = 2**32 - 1


def derive(*parts: int | str) -> int:
    """A 64-bit seed that is the same in every process, and unrelated to that of any other `parts`."""
    return xxhash.xxh3_64_intdigest("/".join(map(str, parts)).encode())


def seed_sample(key: int, position: int) -> None:
    """Seeds the global generators. This runs for every sample, so it takes the cheapest call of each library."""
    # Torch keeps 32 bits of a seed. An odd multiplier permutes them, so no two positions share one.
    seed = ((key >> 32 | 1) * position + key) & _MASK
    torch.default_generator.manual_seed(seed)
    random.seed(key + (position << 64))
    # From one seed, NumPy and torch would draw the same bits.
    np.random.seed(seed ^ 0x9E3779B9)


class Generators:
    """The global generators of torch, `random` and NumPy, and some that a loader or sampler owns."""

    def __init__(self, own: Iterable[Any] = ()) -> None:
        self.own = list(own)

    def _all(self) -> list[Any]:
        return [torch.default_generator, random, np.random, *self.own]

    def get(self) -> list[bytes]:
        return [read_state(generator) for generator in self._all()]

    def set(self, states: Sequence[bytes]) -> None:
        for generator, state in zip(self._all(), states, strict=True):
            write_state(generator, state)

    def seed(self, key: int) -> None:
        seed_sample(key, 0)
        for number, generator in enumerate(self.own):
            _seed(generator, derive(key, number))

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Whatever is drawn or seeded inside leaves no trace."""
        states = self.get()
        try:
            yield
        finally:
            self.set(states)


GLOBAL = Generators()


def read_state(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if hasattr(generator, "getstate"):
        _, words, gauss = generator.getstate()
        return _TWISTER.pack(*words, gauss is not None, gauss or 0.0)
    modern = isinstance(generator, np.random.Generator)
    state = generator.bit_generator.state if modern else generator.get_state(legacy=False)
    # The twister's 624 words would be slow as text.
    words = state["state"].pop("key").tobytes() if state["bit_generator"] == "MT19937" else b""
    return json.dumps(state, default=np.ndarray.tolist).encode() + b"\n" + words


def write_state(generator: Any, stored: bytes) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(stored), dtype=torch.uint8))
    elif hasattr(generator, "setstate"):
        fields = _TWISTER.unpack(stored)
        generator.setstate((3, fields[:-2], fields[-1] if fields[-2] else None))
    else:
        text, _, words = stored.partition(b"\n")
        state = json.loads(text)
        if words:
            state["state"]["key"] = np.frombuffer(words, dtype=np.uint32).tolist()
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        else:
            generator.set_state(state)


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed & _MASK)
