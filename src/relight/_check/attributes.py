"""Looks at what a checkpoint doesn't hold: the attributes of components, and the script's own variables.

It only reads. Of a user's objects it calls nothing, since that might change the run.
"""

import collections
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType
from typing import Any

import numpy as np
import torch
import xxhash
from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from relight._check import fingerprint
from relight._check.protocol import Attribute, Kind
from relight._data.loader import Loader
from relight._state.adapters import generator
from relight._torch.sharding import local_part

# Datasets are among the things met, so the search is bounded in every direction.
_MAX_DEPTH = 16
_MAX_ITEMS = 256
_MAX_ATTRIBUTES = 100_000
_MAX_BYTES = 64 << 20

_SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic)
_CONTAINERS = (list, tuple, collections.deque, dict, set, frozenset)
_LIBRARIES = {"torch", "relight", "accelerate", "torchdata", "datasets", "numpy", "tqdm", "rich"}
_LIBRARIES |= sys.stdlib_module_names
# All that is followed in those libraries' objects. The rest is bookkeeping, which differs harmlessly after a resume.
_LEADS = ("dataset", "datasets", "sampler", "batch_sampler", "generator", "collate_fn")
_BOOKKEEPING = {*vars(nn.Module()), "_opt_called", "_warned_capturable_if_run_uncaptured"}
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def look(state: Mapping[str, Any]) -> dict[str, Attribute]:
    search = _Search()
    search.run(state.items(), in_state=True)
    search.run(_variables(inspect.currentframe()), in_state=False)
    return search.found


def _variables(frame: FrameType | None) -> Iterator[tuple[str, Any]]:
    while frame:
        ours = str(frame.f_globals.get("__name__")).startswith("relight.")
        if not (ours or frame.f_code.co_filename.startswith((*_INSTALLED, "<frozen"))):
            variables = {**frame.f_globals, **frame.f_locals}
            yield from ((name, value) for name, value in variables.items() if not name.startswith("__"))
        frame = frame.f_back


class _Search:
    def __init__(self) -> None:
        self.found: dict[str, Attribute] = {}
        self._seen: dict[int, Any] = {}

    def run(self, roots: Iterable[tuple[str, Any]], in_state: bool) -> None:
        """Breadth first, so that each thing goes by its shortest name."""
        queue = collections.deque((path, value, 0) for path, value in roots)
        while queue and len(self.found) < _MAX_ATTRIBUTES:
            path, value, depth = queue.popleft()
            if not isinstance(value, _SCALARS):
                if id(value) in self._seen or depth > _MAX_DEPTH:
                    continue
                self._seen[id(value)] = value
            try:
                if (kind := _kind(value)) and not (in_state and isinstance(value, nn.Parameter)):
                    digest = "" if in_state and kind == "component" else self._digest(value)
                    self.found.setdefault(path, Attribute(kind, digest, _shown(value), in_state))
                queue.extend((path + suffix, child, depth + 1) for suffix, child in _children(value))
            except Exception:  # the search only explains a verdict, so an object that resists it is passed over
                continue

    def _digest(self, value: Any) -> str:
        if isinstance(value, torch.Tensor):
            part = local_part(value)
            return fingerprint.of_tensor(part) if part.nbytes <= _MAX_BYTES else ""
        if isinstance(value, np.ndarray):
            return xxhash.xxh3_64_hexdigest(value.tobytes()) if value.nbytes <= _MAX_BYTES else ""
        if isinstance(value, nn.Module):  # less what is in the state too, as it is under a wrapper
            value = [self._digest(t) for t in (*value.parameters(), *value.buffers()) if id(t) not in self._seen]
        elif isinstance(value, torch.optim.Optimizer):
            value = fingerprint.of_state({"state": list(value.state.values())})
        elif isinstance(value, LRScheduler | torch.amp.GradScaler | Loader) or generator.matches(value):
            value = fingerprint.of_state({"state": value})
        elif isinstance(value, _CONTAINERS):
            items = value.values() if isinstance(value, dict) else value
            value = len(value), sorted(repr(item) for item in items if isinstance(item, int)) if _is_small(value) else 0
        elif not isinstance(value, _SCALARS):
            return ""
        return xxhash.xxh3_64_hexdigest(repr(value).encode())


def _kind(value: Any) -> Kind | None:
    if type(value) is int:
        return "counter"
    if isinstance(value, (*_SCALARS, *_CONTAINERS, torch.Tensor, np.ndarray)):
        return "value"
    if isinstance(value, nn.Module | torch.optim.Optimizer | LRScheduler | torch.amp.GradScaler):
        return "component"
    if isinstance(value, Loader | DataLoader):
        return "loader" if hasattr(type(value), "state_dict") else "plain loader"
    return "generator" if generator.matches(value) else None


def _children(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, _CONTAINERS):
        if _is_small(value) and not isinstance(value, set | frozenset):
            pairs = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((f"[{key!r}]", item) for key, item in pairs if isinstance(key, str | int))
        return
    if isinstance(value, type | torch.Tensor) or inspect.ismodule(value):
        return
    if isinstance(value, nn.Module):
        own = (*value.named_children(), *value.named_buffers(recurse=False), *value.named_parameters(recurse=False))
        yield from ((f".{name}", child) for name, child in own)
    if isinstance(value, Loader):
        yield from ((f".{name}", getattr(value, name)) for name in _LEADS if hasattr(value, name))
    is_foreign = type(value).__module__.partition(".")[0] in _LIBRARIES and "Namespace" not in type(value).__name__
    for name, child in list(getattr(value, "__dict__", {}).items()):
        if name in _LEADS or not (is_foreign or name in _BOOKKEEPING):
            yield f".{name}", child


def _is_small(container: Any) -> bool:
    return len(container) <= _MAX_ITEMS


def _shown(value: Any) -> str:
    if isinstance(value, _SCALARS):
        return repr(value)[:40]
    return f"{type(value).__name__} of {len(value)}" if isinstance(value, _CONTAINERS) else type(value).__name__
