"""Captures and sets the global generators: those of `random`, NumPy, torch, and each accelerator that is in use.

Their *states* are a dict of plain data, by the names in `_generators`. That dict is stored in checkpoints, so its keys
must not change. The `_pack` functions turn a library's own form of a state into ours, and `_unpack` turns it back.
"""

import random
import struct
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from relight._torch import xla
from relight._torch.generator_checks import require_sound
from relight._torch.xla import generator_at


def capture() -> dict[str, Any]:
    """Returns the state of every generator in use. It draws nothing and wakes no device."""
    return {name: generator.get() for name, generator in _generators().items() if generator.in_use()}


def restore(states: Mapping[str, Any]) -> list[str]:
    """Sets every generator that it can, and returns a note for each of the others, which stay as they are."""
    notes = []
    known = _generators()
    for name, state in states.items():
        if name not in known:
            notes.append(f"The {name} generator was not restored: this process doesn't know of it.")
            continue
        try:
            notes += known[name].set(state) or []
        except Exception as error:  # Each library has its own errors, and the other generators can still be set.
            notes.append(f"The {name} generator was not restored: {str(error) or repr(error)}")
    for name, generator in known.items():
        if name not in states and generator.in_use():
            notes.append(f"The {name} generator is in use, but no state was stored for it.")
    return notes


def has_hidden_generator(layer: torch.nn.RNNBase) -> bool:
    """Whether cuDNN, or another vendor's library like it, draws the layer's dropout from a state of its own."""
    weights = list(layer.parameters())
    is_trained = layer.training or any(weight.requires_grad for weight in weights)
    if not (layer.dropout and layer.num_layers > 1 and is_trained and torch.backends.cudnn.enabled):
        return False
    return any(weight.device.type in ("cuda", _added_kind()) for weight in weights)


def seed(value: int) -> None:
    """Seeds every generator. A GPU that is asleep takes the seed when it wakes; XLA can't, and is started."""
    random.seed(value)
    np.random.seed(value % 2**32)
    torch.manual_seed(value)
    if xla.is_imported():
        xla.set_generator(xla.generator_at(value))


def derive(states: Mapping[str, Any], rank: int) -> None:
    """Seeds every generator from `states` and `rank`, for a resume on another world size.

    The same checkpoint always gives a rank the same stream, and no other rank has that stream.
    """
    host_states = [states.get(name) for name in ("python", "numpy", "torch")]
    digest = xxhash.xxh32_intdigest(repr(host_states).encode())
    # The rank is added, not hashed in: torch keeps only 32 bits of a seed, and no two ranks may collide in them.
    seed(digest + rank)


def from_library_states(
    *,
    python: Sequence[Any] | None = None,
    numpy: Sequence[Any] | Mapping[str, Any] | None = None,
    torch: torch.Tensor | None = None,
    cuda: Sequence[torch.Tensor] | torch.Tensor | None = None,
    xpu: Sequence[torch.Tensor] | torch.Tensor | None = None,
    mps: torch.Tensor | None = None,
    xla: int | None = None,
) -> dict[str, Any]:
    """Returns what `capture` would have, given the states in the libraries' own forms, as other tools store them.

    Each argument is what that library's getter returns, such as `random.getstate()` or
    `torch.cuda.get_rng_state_all()`. For `xla` it is the seed.
    """
    given: dict[str, tuple[Any, Callable[[Any], Any]]] = {
        "python": (python, _pack_python),
        "numpy": (numpy, _pack_numpy),
        "torch": (torch, _to_bytes),
        "cuda": (cuda, _pack_devices),
        "xpu": (xpu, _pack_devices),
        "mps": (mps, _to_bytes),
        "xla": (xla, generator_at),
    }
    return {name: pack(state) for name, (state, pack) in given.items() if state is not None}


def to_library_states(states: Mapping[str, Any]) -> dict[str, Any]:
    """Returns captured states in the libraries' own forms, by the names of the arguments of `from_library_states`."""
    unpackers: dict[str, Callable[[Any], Any]] = {
        "python": _unpack_python,
        "numpy": _unpack_numpy,
        "torch": _to_tensor,
        "cuda": _unpack_devices,
        "xpu": _unpack_devices,
        "mps": _to_tensor,
        "xla": lambda state: state["seed"],
    }
    return {name: unpack(states[name]) for name, unpack in unpackers.items() if name in states}


def _to_bytes(state: torch.Tensor) -> bytes:
    return state.numpy().tobytes()


def _to_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def _set_torch(state: bytes) -> None:
    unpacked = _to_tensor(state)
    require_sound(torch.default_generator, unpacked)
    torch.set_rng_state(unpacked)


def _pack_python(state: Sequence[Any]) -> dict[str, Any]:
    version, words, gauss = state
    return {"version": version, "words": struct.pack(f"<{len(words)}I", *words), "gauss": gauss}


def _unpack_python(state: Mapping[str, Any]) -> tuple[Any, ...]:
    word_count = len(state["words"]) // 4
    words = struct.unpack(f"<{word_count}I", state["words"])
    return state["version"], words, state["gauss"]


def _set_python(state: Mapping[str, Any]) -> None:
    unpacked = _unpack_python(state)
    require_sound(random, unpacked)
    random.setstate(unpacked)


def _pack_numpy(state: Sequence[Any] | Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(state, Mapping):  # It is the older tuple, which `np.random.get_state()` gives by default.
        name, key, position, has_gauss, gauss = state
        state = {"bit_generator": name, "state": {"key": key, "pos": position}, "has_gauss": has_gauss, "gauss": gauss}
    packed: dict[str, Any] = _without_arrays(state)
    return packed


def _without_arrays(value: Any) -> Any:
    """Replaces the arrays in a NumPy generator's state with plain data.

    The Mersenne Twister's 624 words become bytes. Other bit generators have short arrays, and accept them as lists.
    """
    if isinstance(value, Mapping):
        return {key: _without_arrays(item) for key, item in value.items()}
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype == np.uint32:
        return value.astype("<u4", copy=False).tobytes()
    return value.tolist()


def _unpack_numpy(state: Mapping[str, Any]) -> Any:
    # NumPy reads the words one at a time, which is far quicker from a list than from an array.
    inner = {
        key: np.frombuffer(item, "<u4").tolist() if isinstance(item, bytes) else item
        for key, item in state["state"].items()
    }
    return {**state, "state": inner}


def _set_numpy(state: Mapping[str, Any]) -> None:
    unpacked = _unpack_numpy(state)
    require_sound(np.random, unpacked)
    np.random.set_state(unpacked)


def _pack_devices(states: Sequence[torch.Tensor] | torch.Tensor) -> dict[str, Any]:
    """Packs the state of one GPU, or a list with that of each. The result says which device was current, if known."""
    if isinstance(states, torch.Tensor):
        return {"current": 0, "devices": {0: _to_bytes(states)}}
    # A list has every visible device, and doesn't say which one the process used.
    return {"current": None, "devices": {index: _to_bytes(state) for index, state in enumerate(states)}}


def _unpack_devices(state: Mapping[str, Any]) -> list[torch.Tensor]:
    """Returns the GPUs' states as a list. That can have no gaps, so an unused device gets the state of a used one."""
    devices = state["devices"]
    spare = next(iter(devices.values()), b"")
    count = max(devices, default=-1) + 1
    return [_to_tensor(devices.get(index, spare)) for index in range(count)]


def pair_devices(stored: Sequence[int], was_current: int | None, live: Sequence[int], current: int) -> dict[int, int]:
    """Chooses the device that takes each stored device's generator, since a restarted rank may get other indexes.

    Args:
        stored: The indexes of the devices whose generators were stored.
        was_current: The device that was current then, or None if that isn't known.
        live: The indexes of the devices that this process uses.
        current: The device that is current now.

    Returns:
        The live index for each stored one.
    """
    if was_current is None:
        return {index: index for index in stored}
    if len(stored) == len(live):
        return dict(zip(_current_first(stored, was_current), _current_first(live, current), strict=True))
    # The devices can't be paired off, so only the two current ones trade places.
    swap = {was_current: current, current: was_current}
    return {index: swap.get(index, index) for index in stored}


def _current_first(indexes: Sequence[int], current: int) -> list[int]:
    return sorted(indexes, key=lambda index: (index != current, index))


def _devices_in_use(kind: str) -> list[int]:
    """Returns the indexes of the devices of a kind, such as "cuda", that this process has used, without waking any."""
    module = getattr(torch, kind)
    if not module.is_initialized():
        return []
    # A rank often sees every device of its host, and uses one.
    indexes = range(module.device_count())
    if kind == "cuda":
        return [index for index in indexes if torch._C._cuda_hasPrimaryContext(index)]  # type: ignore[attr-defined]
    return [index for index in indexes if module.memory_reserved(index)]


def _get_devices(kind: str) -> dict[str, Any]:
    module = getattr(torch, kind)
    devices = {index: _to_bytes(module.get_rng_state(index)) for index in _devices_in_use(kind)}
    return {"current": module.current_device(), "devices": devices}


def _set_devices(kind: str, state: Mapping[str, Any]) -> list[str]:
    """Sets the generators of the devices of a kind, and returns a note for each that it can't."""
    module = getattr(torch, kind)
    if not module.is_available():
        raise RuntimeError(f"this process has no {kind} device.")
    # Before `init`, torch only queues a new state: an error would come later, and an earlier `manual_seed` would win.
    module.init()
    live = _devices_in_use(kind)
    pairs = pair_devices(list(state["devices"]), state["current"], live, module.current_device())
    notes = []
    for stored, index in pairs.items():
        if index < module.device_count():
            module.set_rng_state(_to_tensor(state["devices"][stored]), index)
        else:
            notes.append(f"The {kind}:{stored} generator was not restored: this process has no such device.")
    for index in live:
        if index not in pairs.values():
            notes.append(f"The {kind}:{index} generator is in use, but no state was stored for it.")
    return notes


def _mps_in_use() -> bool:
    return sys.platform == "darwin" and torch.backends.mps.is_available() and torch.mps.current_allocated_memory() > 0


def _set_mps(state: bytes) -> None:
    if not torch.backends.mps.is_available():
        raise RuntimeError("this process has no mps device.")
    torch.mps.set_rng_state(_to_tensor(state))


class _Generator(NamedTuple):
    """How to reach one library's global generator.

    Attributes:
        get: Returns its state as plain data.
        set: Takes such a state. It raises if it can't, and may return notes if it succeeds only in part.
        in_use: Tells whether the process uses this generator, without waking its device.
    """

    get: Callable[[], Any]
    set: Callable[[Any], list[str] | None]
    in_use: Callable[[], bool] = lambda: True


def _one_for_each_device(kind: str) -> _Generator:
    return _Generator(
        get=lambda: _get_devices(kind),
        set=lambda state: _set_devices(kind, state),
        in_use=lambda: bool(_devices_in_use(kind)),
    )


def _added_kind() -> str:
    """The name of the kind of device that a package such as `torch_npu` may have added to torch."""
    return torch._C._get_privateuse1_backend_name()


def _generators() -> dict[str, _Generator]:
    kind = _added_kind()
    module = getattr(torch, kind, None)
    if all(hasattr(module, name) for name in ("init", "get_rng_state", "set_rng_state", "memory_reserved")):
        return _BUILT_IN | {kind: _one_for_each_device(kind)}
    return _BUILT_IN


_BUILT_IN = {
    "python": _Generator(get=lambda: _pack_python(random.getstate()), set=_set_python),
    "numpy": _Generator(get=lambda: _pack_numpy(np.random.get_state(legacy=False)), set=_set_numpy),
    "torch": _Generator(get=lambda: _to_bytes(torch.get_rng_state()), set=_set_torch),
    "cuda": _one_for_each_device("cuda"),
    "xpu": _one_for_each_device("xpu"),
    "mps": _Generator(get=lambda: _to_bytes(torch.mps.get_rng_state()), set=_set_mps, in_use=_mps_in_use),
    "xla": _Generator(get=xla.get_generator, set=xla.set_generator, in_use=xla.in_use),
}
