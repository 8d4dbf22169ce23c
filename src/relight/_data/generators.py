"""The CPU generators that data code draws from: reading, seeding and borrowing them."""

import json
import random
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch
import xxhash

from relight._torch.generator_checks import require_sound

GENERATOR_TYPES = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)

# The modules `random` and `np.random` stand for their global generators, whose methods they have as functions.
AnyGenerator = torch.Generator | random.Random | np.random.RandomState | np.random.Generator | ModuleType

# Python's state: the 625 words of its Mersenne Twister, whether `gauss` has a value in store, and that value.
_PYTHON_STATE = struct.Struct("<625I?d")
_PYTHON_STATE_VERSION = 3
_LOW_32_BITS = 2**32 - 1


def derive_seed(*ingredients: int | str) -> int:
    """Returns a 64-bit seed that is the same in every process, and unrelated to that of any other `ingredients`."""
    return xxhash.xxh3_64_intdigest("/".join(map(str, ingredients)).encode())


def seed_sample(seed: int, position: int) -> None:
    """Seeds the global generators for the sample at `position` of a pass whose seed is `seed`.

    This runs for every sample, so it uses arithmetic in place of a hash, and the cheapest call of each library.
    """
    # Torch keeps 32 bits of a seed. An odd multiplier permutes them, so no two positions get the same ones.
    odd_multiplier = (seed >> 32) | 1
    short_seed = (odd_multiplier * position + seed) & _LOW_32_BITS
    torch.default_generator.manual_seed(short_seed)
    random.seed(seed + (position << 64))
    # NumPy and torch use the same algorithm, so from one seed they would draw the same bits.
    np.random.seed(short_seed ^ 0x9E3779B9)


class Generators:
    """The global generators of torch, `random` and NumPy, taken together with some that a loader or sampler owns.

    Attributes:
        own: The generators besides the global ones.
    """

    def __init__(self, own: Iterable[AnyGenerator] = ()) -> None:
        self.own = list(own)

    def _all(self) -> list[AnyGenerator]:
        return [torch.default_generator, random, np.random, *self.own]

    def get(self) -> list[bytes]:
        """Returns the state of each generator, the global ones first."""
        return [read_state(generator) for generator in self._all()]

    def set(self, states: Sequence[bytes]) -> None:
        """Puts back the states that `get` returned."""
        for generator, state in zip(self._all(), states, strict=True):
            write_state(generator, state)

    def check(self, states: Sequence[bytes]) -> None:
        """Raises `ValueError` unless `set` can take these states, which come from a checkpoint."""
        for generator, state in zip(self._all(), states, strict=True):
            check_state(generator, state)

    def seed(self, seed: int) -> None:
        """Seeds every generator from `seed`, each with a stream of its own."""
        seed_sample(seed, 0)
        for number, generator in enumerate(self.own):
            _seed(generator, derive_seed(seed, number))

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Puts the generators back after the block, so that whatever is drawn or seeded inside leaves no trace."""
        states = self.get()
        try:
            yield
        finally:
            self.set(states)


GLOBAL = Generators()


def read_state(generator: AnyGenerator) -> bytes:
    """Returns a generator's state as bytes, which are quick to compare, to send from a worker and to store."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if hasattr(generator, "getstate"):
        _version, words, gauss = generator.getstate()
        return _PYTHON_STATE.pack(*words, gauss is not None, gauss or 0.0)
    return _read_numpy_state(generator)


def write_state(generator: AnyGenerator, stored: bytes) -> None:
    """Gives a generator the state that `read_state` returned for one of its kind."""
    state = _library_state(generator, stored)
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(state)


def check_state(generator: AnyGenerator, stored: bytes) -> None:
    """Raises `ValueError` unless a state from a checkpoint is valid for `generator`."""
    require_sound(generator, _library_state(generator, stored))


def _library_state(generator: AnyGenerator, stored: bytes) -> Any:
    """Turns what `read_state` returned back into the form that the generator's library takes."""
    if isinstance(generator, torch.Generator):
        return torch.frombuffer(bytearray(stored), dtype=torch.uint8)
    if hasattr(generator, "setstate"):
        fields = _PYTHON_STATE.unpack(stored)
        words = fields[:-2]
        has_gauss, gauss = fields[-2:]
        return _PYTHON_STATE_VERSION, words, gauss if has_gauss else None
    text, _, key = stored.partition(b"\n")
    state = json.loads(text)
    if key:
        state["state"]["key"] = np.frombuffer(key, dtype=np.uint32).tolist()
    return state


def _read_numpy_state(generator: np.random.RandomState | np.random.Generator | ModuleType) -> bytes:
    """Returns a line of JSON, followed by the raw words if the generator is a Mersenne Twister."""
    state: Any
    if isinstance(generator, np.random.Generator):
        state = generator.bit_generator.state
    else:
        state = generator.get_state(legacy=False)
    words = b""
    if state["bit_generator"] == "MT19937":
        # Its 624 words would be slow to write as text.
        words = state["state"].pop("key").tobytes()
    return json.dumps(state, default=np.ndarray.tolist).encode() + b"\n" + words


def _seed(generator: AnyGenerator, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        # It has no method for seeding, so it takes the state of a new one of its kind.
        seeded = type(generator.bit_generator)(seed)
        generator.bit_generator.state = seeded.state
    else:
        generator.seed(seed & _LOW_32_BITS)
