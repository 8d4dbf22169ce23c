"""Looks at what a checkpoint doesn't hold: the attributes of components, and the script's own variables.

`relight check` compares these at the stop and after the resume, to name the likely cause of a difference. The search
only reads, and calls as little of a user's code as it can, since that might change the run.
"""

import collections
import inspect
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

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
_MAX_SHOWN_CHARACTERS = 40

_SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic)
_CONTAINERS = (list, tuple, collections.deque, dict, set, frozenset)

# The objects of these libraries are mostly bookkeeping, which differs harmlessly after a resume.
_LIBRARIES = {"torch", "relight", "accelerate", "torchdata", "datasets", "numpy", "tqdm", "rich"}
_LIBRARIES |= {"lightning", "lightning_fabric", "pytorch_lightning", "torchmetrics"}
_LIBRARIES |= sys.stdlib_module_names
# Only these attributes of theirs are followed, because they lead back to the user's objects.
_LEADS = ("dataset", "datasets", "sampler", "batch_sampler", "generator", "collate_fn")
# Torch keeps this bookkeeping in the user's own modules and optimizers.
_BOOKKEEPING = {*vars(nn.Module()), "_opt_called", "_warned_capturable_if_run_uncaptured"}
# Lightning keeps this in a `LightningModule`.
_BOOKKEEPING |= {"_current_fx_name", "_metric_attributes"}

# Code whose file name starts with one of these is not the script's.
_INSTALLED = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), "<frozen")


def look(state: Mapping[str, Any]) -> dict[str, Attribute]:
    """Returns what can be reached from the components or from the script's variables, by paths like `ema.updates`."""
    search = _Search()
    # The state goes first, so that whatever can be reached from both counts as part of it.
    search.run(state.items(), in_state=True)
    search.run(_script_variables(inspect.currentframe()), in_state=False)
    return search.found


def _script_variables(frame: FrameType | None) -> Iterator[tuple[str, object]]:
    """Yields the local and global variables of each frame of the user's code, from `frame` outwards."""
    while frame is not None:
        is_relight = str(frame.f_globals.get("__name__")).startswith("relight.")
        is_installed = frame.f_code.co_filename.startswith(_INSTALLED)
        if not is_relight and not is_installed:
            variables = {**frame.f_globals, **frame.f_locals}
            for name, value in variables.items():
                if not name.startswith("__"):
                    yield name, value
        frame = frame.f_back


class _Visit(NamedTuple):
    """An object that the search has yet to look at, and how it got there."""

    path: str
    value: object
    depth: int


class _Search:
    """A walk over live objects that looks at each one once, however many roots lead to it.

    Attributes:
        found: What it has found so far, by path.
    """

    def __init__(self) -> None:
        self.found: dict[str, Attribute] = {}
        # The objects are held, so that no other one can get the same id during the search.
        self._seen: dict[int, object] = {}

    def run(self, roots: Iterable[tuple[str, object]], in_state: bool) -> None:
        """Adds what can be reached from `roots`. It goes breadth first, so that each thing gets its shortest path."""
        queue = collections.deque(_Visit(name, value, depth=0) for name, value in roots)
        while queue and len(self.found) < _MAX_ATTRIBUTES:
            path, value, depth = queue.popleft()
            # Python shares one object among equal scalars, so those are noted under every path.
            if not isinstance(value, _SCALARS):
                if id(value) in self._seen or depth > _MAX_DEPTH:
                    continue
                self._seen[id(value)] = value
            try:
                self._note(path, value, in_state)
                for suffix, child in _children(value):
                    queue.append(_Visit(path + suffix, child, depth + 1))
            except Exception:
                # The search only explains a verdict, so an object that resists it is passed over.
                continue

    def _note(self, path: str, value: object, in_state: bool) -> None:
        """Adds `value` to what was found, if it is of a kind that can be compared."""
        kind = _kind(value)
        if kind is None:
            return
        # The parameters and components of the state are compared through its fingerprint already.
        if in_state and isinstance(value, nn.Parameter):
            return
        is_fingerprinted = in_state and kind == "component"
        digest = "" if is_fingerprinted else self._digest(value)
        self.found.setdefault(path, Attribute(kind, digest, _shown(value), in_state, _may_be_batch(value)))

    def _digest(self, value: object) -> str:
        """Returns a digest of `value`, or an empty string if it is too large or of a class that we can't read."""
        if isinstance(value, torch.Tensor):
            part = local_part(value)
            return fingerprint.of_tensor(part) if part.nbytes <= _MAX_BYTES else ""
        if isinstance(value, np.ndarray):
            return xxhash.xxh3_64_hexdigest(value.tobytes()) if value.nbytes <= _MAX_BYTES else ""
        if isinstance(value, nn.Module):
            # Tensors that were met before are left out, or a wrapper would answer for the model in the state.
            tensors = (*value.parameters(), *value.buffers())
            return _digest_of_repr([self._digest(tensor) for tensor in tensors if id(tensor) not in self._seen])
        if isinstance(value, torch.optim.Optimizer):
            return _digest_of_repr(fingerprint.of_state({"state": list(value.state.values())}))
        if isinstance(value, LRScheduler | torch.amp.GradScaler | Loader) or generator.matches(value):
            return _digest_of_repr(fingerprint.of_state({"state": value}))
        if isinstance(value, _CONTAINERS):
            return _digest_of_container(value)
        if isinstance(value, _SCALARS):
            return _digest_of_repr(value)
        return ""


def _digest_of_repr(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(value).encode())


def _digest_of_container(container: Collection[object]) -> str:
    """Returns a digest of its length and, if it is small, of the integers in it in any order."""
    integers = []
    if _is_small(container):
        items = container.values() if isinstance(container, dict) else container
        integers = sorted(repr(item) for item in items if isinstance(item, int))
    return _digest_of_repr((len(container), integers))


def _kind(value: object) -> Kind | None:
    """Returns None for an object that is only searched, and isn't compared itself."""
    if type(value) is int:
        return "counter"
    if isinstance(value, (*_SCALARS, *_CONTAINERS, torch.Tensor, np.ndarray)):
        return "value"
    if isinstance(value, nn.Module | torch.optim.Optimizer | LRScheduler | torch.amp.GradScaler):
        return "component"
    if isinstance(value, Loader | DataLoader):
        return "loader" if hasattr(type(value), "state_dict") else "plain loader"
    if generator.matches(value):
        return "generator"
    return None


def _may_be_batch(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.ndim > 0 and not value.requires_grad
    return isinstance(value, np.ndarray) and value.ndim > 0


def _children(value: object) -> Iterator[tuple[str, object]]:
    """Yields what the search follows from `value`, each with what it adds to the path, such as `.name` or `[0]`."""
    if isinstance(value, _CONTAINERS):
        for key, item in _items(value):
            yield f"[{key!r}]", item
        return
    is_dead_end = isinstance(value, type | torch.Tensor) or inspect.ismodule(value)
    if not is_dead_end:
        for name, child in _attributes(value):
            yield f".{name}", child


def _items(container: Collection[object]) -> Iterator[tuple[str | int, object]]:
    """Yields the items of a small container that have a key or index which is the same in every run."""
    if not _is_small(container) or isinstance(container, set | frozenset):
        return
    pairs = container.items() if isinstance(container, dict) else enumerate(container)
    for key, item in pairs:
        if isinstance(key, str | int):
            yield key, item


def _attributes(value: object) -> Iterator[tuple[str, object]]:
    """Yields the attributes of an object that are the user's, or may lead to something of the user's."""
    if isinstance(value, nn.Module):
        yield from value.named_children()
        yield from value.named_buffers(recurse=False)
        yield from value.named_parameters(recurse=False)
    if isinstance(value, Loader):
        # Our loaders forward these, so they aren't in `__dict__`.
        for name in _LEADS:
            if hasattr(value, name):
                yield name, getattr(value, name)
    is_users = not _belongs_to_library(value)
    for name, child in list(getattr(value, "__dict__", {}).items()):
        if name in _LEADS or (is_users and name not in _BOOKKEEPING):
            yield name, child


def _belongs_to_library(value: object) -> bool:
    package = type(value).__module__.partition(".")[0]
    # The class of a namespace is a library's, but all that it holds is the script's.
    return package in _LIBRARIES and "Namespace" not in type(value).__name__


def _is_small(container: Collection[object]) -> bool:
    return len(container) <= _MAX_ITEMS


def _shown(value: object) -> str:
    """Returns a few words by which the user can recognize `value`."""
    if isinstance(value, _SCALARS):
        return repr(value)[:_MAX_SHOWN_CHARACTERS]
    if isinstance(value, _CONTAINERS):
        return f"{type(value).__name__} of {len(value)}"
    return type(value).__name__
