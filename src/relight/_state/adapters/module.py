"""Modules, under the names that they have when nothing wraps them."""

import collections
import copy
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from relight._base.tree import Node, PerRank, map_tree
from relight._source.stored_tensors import StoredTensor
from relight._state.component_graph import ComponentGraph, Trainable
from relight._state.report import Thunk
from relight._state.tensor_tables import Table
from relight._torch import ddp, fsdp1
from relight._torch.sharding import Sharded, is_dtensor
from relight._torch.wrappers import Anatomy, load_leniently, unwrap

if TYPE_CHECKING:
    from relight._state.restore_planner import RestorePlanner

_ABSENT = object()


def matches(live: Any) -> bool:
    return isinstance(live, nn.Module | Trainable)


def capture(live: Any, path: str, graph: ComponentGraph) -> Node:
    anatomy = graph.anatomy(live)
    raw, frozen = _state_dict(anatomy), _frozen(live)
    state: Any = raw
    if anatomy.wrappers or frozen or set(map(type, raw.values())) != {torch.Tensor}:
        own = dict(anatomy.parameters())
        state = collections.OrderedDict()
        for raw_key, value in raw.items():
            key = anatomy.clean(raw_key)
            if key not in frozen and not _is_lazy(value):
                # The parameter itself, not a detached copy: by that a tie is known on ranks with an empty shard.
                state[key] = own[key] if is_dtensor(value) and _is_detached(value, own.get(key)) else value
        state._metadata = {anatomy.clean(key): value for key, value in getattr(raw, "_metadata", {}).items()}
    info = {"buckets": buckets} if any(buckets := graph.buckets.get(path, [])) else {}
    return Node("module", type(unwrap(anatomy.root)).__qualname__, Table(state), info)


def fit(live: Any, stored: Any, path: str, planner: "RestorePlanner") -> Callable[[], None]:
    anatomy = planner.graph.anatomy(live)
    node = stored if isinstance(stored, Node) and stored.kind in ("module", "object") else None
    entries = node.state if node else stored
    if not isinstance(entries, dict):
        return planner.differs(path, stored, "a module")
    if node:
        _expect_buckets(ddp.regrouping(anatomy), node.info.get("buckets"), path, planner)
    return _ModuleFit(anatomy, _frozen(live), entries, path, planner).plan()


def _expect_buckets(wrappers: list[Any], stored: Any, path: str, planner: "RestorePlanner") -> None:
    if isinstance(stored, list) and planner.rank is not None:
        if len(stored) != len(wrappers) and planner.options.rng:
            planner.inexact(f"{path} was saved inside DDP: wrap it alike before resuming, or its sums change order")
        planner.buckets += [(path, each, buckets) for each, buckets in zip(wrappers, stored, strict=False) if buckets]


class _ModuleFit:
    def __init__(
        self, anatomy: Anatomy, frozen: set[str], entries: dict[Any, Any], path: str, planner: "RestorePlanner"
    ):
        self.anatomy, self.frozen, self.entries, self.path, self.planner = anatomy, frozen, entries, path, planner
        self.raw = _state_dict(anatomy)
        self.keys = {anatomy.clean(key): key for key in self.raw}
        self.own: dict[str, torch.Tensor] = dict(anatomy.parameters())
        self.buffers = dict(anatomy.buffers(persistent=True))
        self.own |= self.buffers
        self.prefix = planner.names.key_prefix(path)
        self.needs_load = anatomy.has_load_logic() and not fsdp1.is_used(anatomy)

    def plan(self) -> Callable[[], None]:
        planner = self.planner
        found, unexpected = self._match()
        if self.needs_load and self._disagrees(found, unexpected) and (migration := self._migration(found, unexpected)):
            return migration
        rewriting = self.anatomy.rewriting() if self.needs_load else ()
        thunks = {key: self._entry(key, stored, key.startswith(rewriting)) for key, stored in found.items()}
        self._report([key for key in self.keys if key not in found], found, unexpected)
        for key, buffer in self.anatomy.buffers(persistent=False):
            if buffer.is_meta:
                planner.unfilled(f"{self.path}/{key}")

        def apply() -> None:
            state: Any = collections.OrderedDict((self.keys[key], thunk()) for key, thunk in thunks.items())
            if fsdp1.is_used(self.anatomy):
                fsdp1.finish_loading(self.anatomy, state)
            elif self.needs_load:
                # The tensors are mostly in place by now, and copying one onto itself costs nothing.
                state._metadata = self.anatomy.versions(self.entries, self.prefix, self.raw)
                load_leniently(self.anatomy.root, state)
            if planner.futures:
                self.anatomy.repad()

        return apply

    def _match(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The stored value for each live key that has one, and the stored entries that no key asked for."""
        entries, prefix, names = self.entries, self.prefix, self.planner.names
        wrapper = ""
        if self.planner.source.strips_wrapper_names and not any(prefix + key in entries for key in self.keys):
            wrapper = "module."  # readers strip this, but an EMA class really has a child of that name
        found, used, skipped = {}, set(), 0
        for key in self.keys:
            name = names.key(self.path, key.removeprefix(wrapper))
            if name is None:
                stored = self.planner.find(names.stored(f"{self.path}/{key}"), _ABSENT)
            else:
                stored = entries.get(name, _ABSENT)
                used.add(name)
            if stored is _ABSENT:
                continue
            # A run may have trained a parameter that its script starts with frozen.
            if key not in self.frozen or self.planner.options.resuming:
                found[key] = stored
            else:
                skipped += 1
        if skipped:
            self.planner.notes.append(f"{self.path}: {skipped} stored parameters are frozen here, and were left out")
        rest = (key for key in entries if key not in used and str(key).startswith(prefix))
        return found, {str(key).removeprefix(prefix): entries[key] for key in rest}

    def _entry(self, key: str, stored: Any, rewritten: bool) -> Thunk:
        planner, path, live = self.planner, f"{self.path}/{key}", self.raw[self.keys[key]]
        if isinstance(stored, PerRank) and key in self.buffers:
            planner.first_ranks_buffers.append(path)
            stored = stored.first
        if not isinstance(live, torch.Tensor | Sharded) or key.endswith("_extra_state"):
            return planner.rebuild(stored, path, like=live, in_place=False)
        return planner.tensor(live, stored, path, owner=self.own.get(key), in_place=not rewritten)

    def _report(self, missing: list[str], found: dict[str, Any], unexpected: dict[str, Any]) -> None:
        # Safetensors files leave out all but one name of a tied weight.
        filled = {id(self.own[key]) for key in found if key in self.own}
        for key in missing:
            live = self.own.get(key)
            if key not in self.frozen and id(live) not in filled and not _is_lazy(live):
                self.planner.absent(f"{self.path}/{key}")
        for key in unexpected:
            self.planner.unused(f"{self.path}/{key}")

    def _disagrees(self, found: dict[str, Any], unexpected: dict[str, Any]) -> bool:
        return bool(unexpected) or any(
            key not in found
            or (isinstance(found[key], StoredTensor) and _shape(self.raw[raw]) not in (None, found[key].shape))
            for key, raw in self.keys.items()
            if key not in self.frozen
        )

    def _migration(self, found: dict[str, Any], unexpected: dict[str, Any]) -> Callable[[], None] | None:
        """Hooks and `_load_from_state_dict` may accept an older layout. A copy of the module on `meta` tells."""
        root, stored = unwrap(self.anatomy.root), found | unexpected
        versions = Anatomy(root).versions(self.entries, self.prefix, root.state_dict())
        if Anatomy(root).wrappers or any(is_dtensor(t) or t.is_meta for t in self.own.values()):
            return None
        outcome = _rehearse(root, stored, versions)
        if outcome is None:
            return None
        missing, unused = outcome
        if (
            missing == [key for key in self.keys if key not in found]
            and unused == list(unexpected)
            and (missing or unused)
        ):
            return None  # it changed nothing, so tensors can go straight into place
        self._report(missing, found, dict.fromkeys(unused))
        state = self.planner.rebuild(collections.OrderedDict(stored), self.path)

        def apply() -> None:
            loaded = state()
            loaded._metadata = versions
            result = load_leniently(root, loaded)
            if result and (left := [key for key in result.missing_keys if key not in missing]):
                raise KeyError(f"{self.path} found nothing for {left}")

        return apply


def _rehearse(root: nn.Module, stored: dict[str, Any], versions: Any) -> tuple[list[str], list[str]] | None:
    """The keys that `load_state_dict` would find missing and unexpected, or None if it would fail."""

    def hollow(value: Any) -> Any:
        if isinstance(value, StoredTensor):
            return torch.empty(value.shape, dtype=value.dtype, device="meta")
        return value.first if isinstance(value, PerRank) else value

    try:
        shadows: dict[int, Any] = {id(b): torch.empty_like(b, device="meta") for b in root.buffers()}
        shadows |= {id(p): nn.Parameter(torch.empty_like(p, device="meta"), False) for p in root.parameters()}
        shadow = copy.deepcopy(root, shadows)
    except Exception:
        return None
    state = map_tree(hollow, collections.OrderedDict(stored))
    state._metadata = copy.deepcopy(versions)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            result = load_leniently(shadow, state)
        return list(result.missing_keys), list(result.unexpected_keys)
    except Exception as error:
        # A hook that needs real values can only be tried on them.
        return ([], []) if "meta tensor" in str(error) else None


def _state_dict(anatomy: Anatomy) -> dict[str, Any]:
    return fsdp1.state_dict(anatomy) if fsdp1.is_used(anatomy) else anatomy.state_dict()


def _frozen(live: Any) -> set[str]:
    return live.frozen() if isinstance(live, Trainable) else set()


def _is_lazy(value: Any) -> bool:
    return bool(nn.parameter.is_lazy(value))


def _shape(value: Any) -> tuple[int, ...] | None:
    return tuple(value.shape) if isinstance(value, torch.Tensor) and not _is_lazy(value) else None


def _is_detached(value: Any, parameter: Any) -> bool:
    """Whether a state-dict hook left this DTensor alone."""
    if not is_dtensor(parameter):
        return False
    return bool(value.dtype == parameter.dtype and value.to_local().data_ptr() == parameter.to_local().data_ptr())
