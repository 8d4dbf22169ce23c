"""What a checkpoint says about its run: step, epoch, metrics, config and history."""

import numbers
import operator
import platform
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec
import numpy as np
import torch

from relight._api.adapter_table import ADAPTERS
from relight._api.plain_config import plain, without_nodes
from relight._base import VERSION, tree_codec
from relight._data import prepared_loader
from relight._state.capture import DECODERS, Captured, TensorEncoder
from relight._state.component_graph import ComponentGraph, contents
from relight._torch import optimizers
from relight._torch.wrappers import torch_bases, unwrap


def count(value: Any, name: str) -> int:
    """Checks a step, an epoch or a rank that the user gave as the argument `name`, and returns it as an `int`."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not 0 <= operator.index(value) < 1 << 62:
        raise ValueError(f"{name} must be 0 or more, and below 2**62, not {value}")
    return operator.index(value)


def optional_count(value: Any, name: str) -> int | None:
    return None if value is None else count(value, name)


def component_names(only: Iterable[str] | None, state: Mapping[str, Any]) -> list[str] | None:
    """Checks the user's `only`, which may be one name or several."""
    if only is None:
        return None
    names = [only] if isinstance(only, str) else list(only)
    if not names or not all(name in state for name in names):
        raise ValueError(f"only= must name some of the components {list(state)}, not {names}")
    return names


def epoch_of(state: Mapping[str, Any], given: int | None) -> int | None:
    """The epoch that the user gave, or else that of the state's loader, if it has exactly one."""
    if given is not None:
        return count(given, "epoch")
    loaders = prepared_loader.loaders_in(state)
    return loaders[0]._epoch_to_resume_in() if len(loaders) == 1 else None


def metrics_of(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    """Checks the user's metrics, and returns them as Python numbers."""
    if not isinstance(metrics, Mapping | None):
        raise TypeError(f"metrics must be a dict of numbers, not {type(metrics).__name__}")
    checked = {}
    for name, value in (metrics or {}).items():
        if isinstance(value, torch.Tensor | np.ndarray | np.generic) and value.shape in ((), (1,)):
            value = value.item()
        if not isinstance(name, str) or not isinstance(value, numbers.Real):
            raise TypeError(
                f"metrics must map names to numbers or 0-d tensors, but {name!r} is {tree_codec.describe(value)}"
            )
        if isinstance(value, int) and abs(value) < 1 << 63:
            checked[name] = int(value)
        else:
            checked[name] = float(value)
    return checked


def config_of(config: Any) -> Any:
    """The config as dicts, lists and plain values."""
    encoded = encode_config(plain(config))
    # This is the config as a reader will find it, so that the two can be compared.
    stored = without_nodes(tree_codec.decode(msgspec.json.decode(encoded), DECODERS))
    if not isinstance(stored, dict | None):
        raise TypeError(
            "config must be a dict, or an object with named fields such as a Namespace, a dataclass or a pydantic "
            f"model, not {type(config).__name__}"
        )
    return stored


def encode_config(config: Any) -> bytes:
    """The JSON of a config, for the root, which can hold no tensors."""
    captured = Captured(ComponentGraph({}))
    encoded = TensorEncoder(captured, ADAPTERS).encode(config, "config")
    if captured.leaves:
        _, path, *_ = captured.leaves[0]
        tree_codec.refuse(path, "a tensor inside an object", "Put it in the state instead.")
    return msgspec.json.encode(encoded)


def config_differences(stored: Any, live: Any, path: str = "config") -> Iterator[str]:
    """A sentence for each setting that differs. Encodings are compared too, so that NaN equals NaN."""
    return _differences(without_nodes(stored), live, path)


def _differences(stored: Any, live: Any, path: str) -> Iterator[str]:
    if isinstance(stored, dict) and isinstance(live, dict):
        # The first release stored only some of a transformers config, and the rest can't be said to have changed.
        is_incomplete = "transformers_version" in stored and "model_type" in live.keys() - stored.keys()
        for key in stored | live:
            if key in stored and key in live:
                yield from _differences(stored[key], live[key], f"{path}/{key}")
            elif key in stored:
                yield f"{path}/{key}: stored {stored[key]!r}, and now absent"
            elif not is_incomplete:
                yield f"{path}/{key}: not stored, and now {live[key]!r}"
    elif stored != live and encode_config(stored) != encode_config(live):
        yield f"{path}: stored {stored!r}, now {live!r}"


def history_entry(state: Mapping[str, Any], step: int, world_size: int) -> dict[str, Any]:
    """The record of one start of a run. Its class names serve exporters whose tools check them."""
    classes: dict[str, dict[str, str]] = {"optimizers": {}, "schedulers": {}, "criteria": {}}
    for name, component in state.items():
        for path, value in contents(component, name):
            if isinstance(value, torch.optim.Optimizer):
                classes["optimizers"][path] = type(optimizers.local(optimizers.unwrap(value))).__qualname__
            elif hasattr(value, "state_dict"):
                cls = type(unwrap(value))
                words = f"{name} {cls.__name__}".lower()
                if "LRScheduler" in torch_bases(cls) or "scheduler" in words:
                    classes["schedulers"][path] = cls.__qualname__
                elif "_Loss" in torch_bases(cls) or "criterion" in words or "loss" in name.lower():
                    classes["criteria"][path] = cls.__qualname__
    versions = {"relight": VERSION, "torch": str(torch.__version__), "python": platform.python_version()}
    return {"step": step, "time": time.time(), "world_size": world_size, "versions": versions, **classes}
