"""Walks the live state and a stored tree together. It changes nothing: it gives thunks, to be run after the reads."""

import argparse
import collections
import dataclasses
import typing
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from relight._base.tree import Node, Opaque, PerRank, children, differences, empty_like, walk
from relight._source.source import Source
from relight._source.stored_tensors import StoredTensor
from relight._state import values
from relight._state.adapter_interface import Adapter, AdapterTable
from relight._state.component_graph import ComponentGraph, address_of, contents
from relight._state.live_classes import LiveClasses
from relight._state.renames import Names
from relight._state.report import Thunk, given, summary
from relight._state.restore_options import Device, RestoreOptions
from relight._state.tensor_targets import TensorTargets
from relight._torch import tensors
from relight._torch.sharding import Sharded, as_sharded

ABSENT: Any = object()
_SCALARS = frozenset({int, float, str, bool, bytes, type(None)})
_SEQUENCES = (list, tuple, collections.deque, set, frozenset)


class _Mode(NamedTuple):
    # Plain data in `state` is changed where it is. A state dict is only a model for the one that is handed back.
    is_live: bool
    in_place: bool = True  # whether tensors that fit are read into
    # A user's `load_state_dict` may clear its tensors before it copies, so it gets others while there is room.
    apart: bool = False
    device: Device | None = None


class RestorePlanner(TensorTargets):
    def __init__(
        self,
        source: Source,
        state: Mapping[str, Any],
        adapters: AdapterTable,
        graph: ComponentGraph,
        options: RestoreOptions,
        rank: int | None,
    ) -> None:
        super().__init__(source, options.device, options.strict)
        self.options, self.rank = options, rank
        self.names = Names(options.rename)
        self.graph = graph
        self._adapters = adapters
        self.buckets: list[tuple[str, Any, Any]] = []
        self.generators: dict[str, Any] | None = None
        self.first_ranks_buffers: list[str] = []
        self.has_loose_tensors = False  # live ones that aren't a module's or an optimizer's
        self._classes = LiveClasses(state.values())
        self._visited: dict[int, Any] = {}
        self._loaded: dict[int, tuple[Any, Any, str]] = {}  # each stateful object, what it takes, and from where

    def find(self, path: str, default: Any = ABSENT) -> Any:
        """The stored value at a path."""
        names = [name for name in self.source.components if path == name or path.startswith(name + "/")]
        if not names:
            return default
        name = max(names, key=len)
        value, rest = self.source.tree(name, self.rank), path[len(name) + 1 :]
        for part in rest.split("/") if rest else ():
            below = value.state if isinstance(value, Node) else value
            if isinstance(below, dict) and part in below:
                value = below[part]
            else:
                value = next((child for key, child in children(below) if str(key) == part), default)
        return value

    def component(self, live: Any, stored: Any, path: str) -> Thunk:
        """Its new value, which is the live object itself wherever that can hold it."""
        if isinstance(live, torch.Tensor):
            self.has_loose_tensors = True
            return self.tensor(live, stored, path)
        if isinstance(stored, Node) and stored.kind in values.STATEFUL and (live is None or type(live) is dict):
            stored = stored.state
        if isinstance(live, dict) and isinstance(stored, dict) and not self._adapters.find(live):
            return self._dict(live, stored, path, _Mode(True), keep=True)
        return self._fit(live, stored, path, _Mode(True))

    def rebuild(self, stored: Any, path: str, like: Any = None, **how: Any) -> Thunk:
        """A stored value in new containers. `like` gives classes, devices and sharding, and tensors to read into."""
        if like is not None:
            self._classes.add(like)
        return self._fit(like, stored, path, _Mode(False, **how))

    def tensor(self, live: Any, stored: Any, path: str, owner: Any = None, in_place: bool = True) -> Thunk:
        """Fits a tensor that keeps its identity, shape and dtype."""
        if isinstance(stored, Node) and stored.kind == "parameter":
            stored = stored.state
        if isinstance(stored, StoredTensor) and _takes_dense(live, path):
            return self.dense(live, stored, path, owner, in_place)
        if self.is_per_rank(stored, path):
            return lambda: live
        if isinstance(live, Sharded):
            self.differs(path, stored, "a dense tensor")
        elif self.check_composite(live, stored, path):
            like = tensors.take_apart(live.detach(), path).state
            state = self.rebuild(stored.state, path, like, in_place=stored.kind == "subclass")
            cls = type(live) if stored.kind == "subclass" else None
            return lambda: tensors.become(live if owner is None else owner, self._build(stored, state(), cls))
        return lambda: live

    def is_per_rank(self, stored: Any, path: str) -> bool:
        """Whether some of `stored` differed between the ranks that saved it, which is then reported."""
        if self.rank is not None or (self.source.world_size or 1) == 1:
            return False
        if not any(isinstance(value, PerRank) for _, value in walk(stored)):
            return False
        self.mismatch(
            path, f"differs between the {self.source.world_size} ranks that saved it, and can't be split anew"
        )
        advice = (
            f"Resume on {self.source.world_size} ranks, or leave that out and read it with relight.load(path, rank=)."
        )
        if advice not in self.advice:
            self.advice.append(advice)
        return True

    def _fit(self, live: Any, stored: Any, path: str, mode: _Mode) -> Thunk:
        if type(live) in _SCALARS:
            if type(stored) in _SCALARS:
                self.fitted += 1
                return lambda: stored
        elif values.kind_of(live) != "registered" and (adapter := self._adapters.find(live)):
            return self._stateful(adapter, live, stored, path)
        if isinstance(stored, PerRank):
            self.is_per_rank(stored, path)
            return lambda: live
        if isinstance(live, torch.Tensor):
            self.has_loose_tensors = True
            if self._is_fixed(live, stored, mode):
                return self.tensor(live, stored, path)
        if isinstance(stored, StoredTensor):
            self.fitted += 1
            may_fill = mode.in_place and not (mode.apart and self.spares_copy(live)) and not self._is_borrowed(live)
            target = live if may_fill and self.into(live, stored) else self.fresh(stored, live, mode.device)
            return lambda: target
        if isinstance(stored, Node):
            return self._node(live, stored, path, mode)
        if isinstance(stored, Opaque):
            self.mismatch(path, f"stored {summary(stored)}, which is code and can't be rebuilt")
            return lambda: live
        if isinstance(stored, dict):
            return self._dict(
                live, stored, path, mode, keep=type(live) is type(stored) and self._may_change(live, mode)
            )
        if type(stored) in _SEQUENCES:
            return self._sequence(live, stored, path, mode)
        if isinstance(stored, argparse.Namespace):
            keep = isinstance(live, argparse.Namespace) and self._may_change(live, mode)
            fields = self._dict(getattr(live, "__dict__", None), vars(stored), path, mode, keep)
            return lambda: _namespace(live if keep else argparse.Namespace(), fields())
        self._drop(live, path)
        self.fitted += 1
        return lambda: stored.copy() if isinstance(stored, np.ndarray | bytearray) else stored

    def _stateful(self, adapter: Adapter, live: Any, stored: Any, path: str) -> Thunk:
        if isinstance(stored, PerRank) and self.is_per_rank(stored, path):
            return lambda: live
        if id(live) in self._loaded:
            self._expect_same(*self._loaded[id(live)][1:], stored, path)
            return lambda: live
        self._loaded[id(live)] = (live, stored, path)
        apply = adapter.fit(live, stored, path, self)

        def run() -> Any:
            apply()
            return live

        return run

    def _expect_same(self, first: Any, first_path: str, stored: Any, path: str) -> None:
        """An object that is in two places can take only one of their stored states."""
        pairs = list(differences(first, stored))
        if all(isinstance(value, StoredTensor) for pair in pairs for value in pair):
            self.twins += [(path, *pair) for pair in pairs]
        else:
            self.mismatch(path, f"the same object as {first_path} in the live state, but stored with another state")

    def _is_borrowed(self, live: Any) -> bool:
        """Whether a module has yet to claim it, as in a dict that began as `model.state_dict()`."""
        is_a_modules = type(live) is torch.Tensor and address_of(live) in self.graph.module_addresses
        return is_a_modules and not self.is_claimed(live)

    def _is_fixed(self, live: torch.Tensor, stored: Any, mode: _Mode) -> bool:
        """Whether a tensor inside plain data must keep its identity, rather than being a placeholder."""
        if not mode.is_live or isinstance(live, torch.nn.Parameter) or (live.requires_grad and live.is_leaf):
            return mode.is_live
        is_tensor = isinstance(stored, StoredTensor) or (isinstance(stored, Node) and stored.kind == "subclass")
        return (
            is_tensor and live.is_leaf and live.numel() > 0 and not (self.is_claimed(live) or self._is_borrowed(live))
        )

    def _may_change(self, container: Any, mode: _Mode) -> bool:
        """A container that is in two places can take only one of their stored values."""
        if not mode.is_live or id(container) in self._visited:
            return False
        self._visited[id(container)] = container
        return True

    def _drop(self, live: Any, path: str) -> None:
        """The checkpoint decides what a container holds, but it can't take away a model or a parameter."""
        if type(live) not in _SCALARS:
            for where, value in contents(live, path):
                if isinstance(value, torch.nn.Parameter) or self._adapters.find(value):
                    self.absent(where)

    def _dict(self, live: Any, stored: dict[Any, Any], path: str, mode: _Mode, keep: bool) -> Thunk:
        old = live if isinstance(live, dict) else {}
        if old is not live:
            self._drop(live, path)
        pairs = []
        for key, value in (self._renamed(old, stored, path) if mode.is_live else stored).items():
            name = key if type(key) in _SCALARS else self._key(key, old, path)
            pairs.append((name, self._fit(old.get(name), value, f"{path}/{_short(name)}", mode)))
        named, count = {name for name, _ in pairs}, len(self.problems)
        stay = {}
        for key in old.keys() - named:
            self._drop(old[key], f"{path}/{_short(key)}")
            if count < (count := len(self.problems)):
                stay[key] = old[key]
        self.fitted += not stored

        def run() -> Any:
            items = [(name, thunk()) for name, thunk in pairs]
            result = live if keep else empty_like(stored)
            if isinstance(result, collections.defaultdict) and result.default_factory is None:
                result.default_factory = getattr(live, "default_factory", None)
            result.clear()
            for name, value in (*items, *stay.items()):
                result[name] = value
            return result

        return run

    def _renamed(self, live: dict[Any, Any], stored: dict[Any, Any], path: str) -> dict[Any, Any]:
        moved = {key: place for key, place in self.names.moved(path, live).items() if self.find(place) is not ABSENT}
        if not moved:
            return stored
        home = self.names.component(path)
        rest = {key: value for key, value in stored.items() if f"{home}/{key}" not in moved.values()}
        return rest | {key: self.find(place) for key, place in moved.items()}

    def _key(self, stored: Any, live: Iterable[Any], path: str) -> Any:
        if any(isinstance(value, StoredTensor | Opaque) for _, value in walk(stored)):
            self.mismatch(path, f"has {summary(stored)} as a key")
            return stored
        self._classes.add(list(live))
        key = self._fit(None, stored, path, _Mode(False))()
        return tuple(key.values()) if isinstance(key, dict) else key  # a dataclass of unknown class, as noted

    def _sequence(self, live: Any, stored: Any, path: str, mode: _Mode) -> Thunk:
        if isinstance(stored, set | frozenset):
            members = live if isinstance(live, set | frozenset) else ()
            thunks, old = [given(self._key(member, members, path)) for member in stored], []
        else:
            old = list(live) if isinstance(live, list | tuple | collections.deque) else []
            thunks = [self._fit(old[n] if n < len(old) else None, v, f"{path}/{n}", mode) for n, v in enumerate(stored)]
        count = len(self.problems)
        self._drop(dict(enumerate(old[len(stored) :], len(stored))) if old else live, path)
        stay = old[len(stored) :] if len(self.problems) > count else []
        self.fitted += not stored
        alike = type(live) is type(stored) and getattr(live, "maxlen", None) == getattr(stored, "maxlen", None)
        keep = alike and not isinstance(live, tuple | frozenset) and self._may_change(live, mode)

        def run() -> Any:
            items = [thunk() for thunk in thunks] + stay
            if isinstance(stored, tuple | frozenset):
                return type(stored)(items)
            result = live if keep else empty_like(stored)
            result.clear()
            (result.update if isinstance(result, set) else result.extend)(items)
            return result

        return run

    def _node(self, live: Any, node: Node, path: str, mode: _Mode) -> Thunk:
        if node.kind in values.STATEFUL:
            if live is None:
                self.unused(path)
            else:
                self.differs(path, node, summary(live))
            return lambda: live
        cls, like = self._classes.for_node(node, live), None
        if node.kind == "registered" and cls is None:
            self.mismatch(path, f"stored {node.name}: call relight.register({node.name}, encode=, decode=) first")
            return lambda: live
        if node.kind in values.OF_USER_CLASS and cls is None:
            self.inexact(f"{path} was a {node.name}, and comes back as plain data: call relight.register({node.name})")
        if node.kind == "enum" and cls and type(node.state) in _SCALARS and not _is_member(cls, node.state):
            self.mismatch(path, f"stored {node.state!r}, which is no longer a value of {cls.__qualname__}")
            return lambda: live
        if node.kind in ("dataclass", "namedtuple") and cls is not None:
            return self._record(live if type(live) is cls else None, cls, node, path, mode)
        if node.kind == "ndarray":
            mode = mode._replace(device="cpu")
            if isinstance(live, np.ndarray) and values.can_read_into(live, node):
                like = typing.cast(Node, values.lower(live, path)).state
        elif node.kind == "parameter":
            like = live
        elif isinstance(live, torch.Tensor):
            mode = mode._replace(device=live.device if not live.is_meta else None)
        self._drop(live if like is None else None, path)
        state = self._fit(like, node.state, path, mode._replace(is_live=False))

        def run() -> Any:
            filled = state()
            return live if like is not None and filled is like else self._build(node, filled, cls)

        return run

    def _record(self, live: Any, cls: Any, node: Node, path: str, mode: _Mode) -> Thunk:
        old = {} if live is None else values.fields_of(live)
        names = cls._fields if node.kind == "namedtuple" else [field.name for field in dataclasses.fields(cls)]
        stored = node.state if isinstance(node.state, dict) else {}
        for name in stored.keys() - names:
            self.unused(f"{path}/{name}")
        for name in (old.keys() if live is not None else set(names)) - stored.keys():
            self.absent(f"{path}/{name}")
        thunks = {
            name: self._fit(old.get(name), stored[name], f"{path}/{name}", mode) for name in names if name in stored
        }
        is_mutable = node.kind == "dataclass" and not cls.__dataclass_params__.frozen
        keep = live is not None and is_mutable and self._may_change(live, mode)

        def run() -> Any:
            fields = old | {name: thunk() for name, thunk in thunks.items()}
            if not keep:  # an equal live one stays, with whatever its `__post_init__` has derived
                return (
                    live
                    if old and not is_mutable and not any(differences(old, fields))
                    else self._build(node, fields, cls)
                )
            for name, value in fields.items():
                setattr(live, name, value)
            return live

        return run

    def _build(self, node: Node, state: Any, cls: type | None) -> Any:
        return values.build(Node(node.kind, node.name, state, node.info), cls, self.source.path)


def _takes_dense(live: Any, path: str) -> bool:
    return (
        isinstance(live, Sharded)
        or tensors.is_dense(live)
        or torch.nn.parameter.is_lazy(live)
        or as_sharded(live, path) is not None
    )


def _is_member(cls: type, value: Any) -> bool:
    try:
        cls(value)
    except ValueError:
        return False
    return True


def _namespace(namespace: argparse.Namespace, fields: dict[str, Any]) -> argparse.Namespace:
    vars(namespace).update(fields)
    return namespace


def _short(key: Any) -> Any:
    return hex(key) if isinstance(key, int) and key.bit_length() > 64 else key
