"""Checks a generator's stored state before a live generator gets it.

NumPy and torch trust the positions in a state. One that is out of range makes a later draw read outside the
generator's memory, which gives wrong numbers or crashes the process.
"""

import copy
import random
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

_TWISTER_WORDS = 624
_PHILOX_WORDS = 4
# The state of torch's CPU generator opens with its seed, the words left, whether it is seeded, and the next word.
_TORCH_HEADER = struct.Struct("=QiiQ")


def require_sound(generator: Any, state: Any) -> None:
    """Raises `ValueError` unless `generator` can take `state`, which is in its library's own form. Changes nothing.

    The modules `random` and `np.random` stand for their global generators.
    """
    try:
        if isinstance(generator, torch.Generator):
            _check_torch(generator.device, state)
        elif generator is random or isinstance(generator, random.Random):
            _check_python(generator, state)
        else:
            _check_numpy(generator, state)
    except Exception as error:  # Each library has its own errors.
        raise ValueError(f"its state is not valid ({error})") from None


def _check_torch(device: torch.device, state: torch.Tensor) -> None:
    torch.Generator(device).set_state(state)
    if device.type != "cpu":
        # An accelerator's state is a seed and a counter, of which any will do.
        return
    data = state.numpy().tobytes()
    _seed, left, _seeded, position = _TORCH_HEADER.unpack_from(data)
    # Torch reads `left - 1` words from the position on before it makes new ones.
    _require_within("position", position, _TWISTER_WORDS + 1 - left)
    words = np.frombuffer(data, np.uint64, _TWISTER_WORDS, offset=_TORCH_HEADER.size)
    _require_live_twister(words.astype(np.uint32))


def _check_python(generator: Any, state: Any) -> None:
    has_own_form = generator is not random and type(generator).setstate is not random.Random.setstate
    if has_own_form:
        return
    random.Random().setstate(state)
    _version, words, gauss = state
    if not isinstance(gauss, float | None):
        raise ValueError(f"the normal value in store is {gauss!r}")
    _require_live_twister(words[:_TWISTER_WORDS])


def _check_numpy(generator: Any, state: Mapping[str, Any]) -> None:
    if generator is np.random:
        generator = np.random.RandomState(np.random.get_bit_generator())
    spare = copy.deepcopy(getattr(generator, "bit_generator", generator))
    if isinstance(spare, np.random.RandomState):
        spare.set_state(state)  # type: ignore[arg-type]
    else:
        spare.state = state
    if state["bit_generator"] == "MT19937":
        _require_within("position", state["state"]["pos"], _TWISTER_WORDS)
        _require_live_twister(state["state"]["key"])
    elif state["bit_generator"] == "Philox":
        _require_within("position", state["buffer_pos"], _PHILOX_WORDS)
    elif state["bit_generator"] in ("PCG64", "PCG64DXSM") and state["state"]["inc"] % 2 == 0:
        # NumPy makes only odd ones, and with 0 the generator can give one value for ever.
        raise ValueError("the increment is even")


def _require_within(name: str, value: int, highest: int) -> None:
    if not 0 <= value <= highest:
        raise ValueError(f"the {name} is {value}, and must be from 0 to {highest}")


def _require_live_twister(words: Any) -> None:
    # Only the top bit of the first word is state. With no bit set, a draw that rejects zeros would never return.
    if int(words[0]) >> 31 == 0 and not any(words[1:]):
        raise ValueError("all its words are zero")
