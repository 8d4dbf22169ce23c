"""The adapter for modules. They are stored under the keys that they have when nothing wraps them.

A key is "clean" once the parts that DDP, FSDP1, `torch.compile` and the like add have been taken out, and "raw" as
the live module's own `state_dict` gives it.
"""

import collections
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from relight._base.tree import Node, PerRank
from relight._source.stored_tensors import StoredTensor
from relight._state import marked_shards, read_back
from relight._state.adapter_interface import Planner
from relight._state.adapters import module_checks, stateful
from relight._state.adapters.trial_load import trial_load
from relight._state.component_graph import ComponentGraph, Trainable
from relight._state.stored_state import ABSENT
from relight._state.tensor_tables import Roster, Table
from relight._state.thunks import Action, Thunk, do_nothing
from relight._torch import ddp, engines, fsdp1, fsdp2, marks
from relight._torch.sharding import Sharded, is_dtensor
from relight._torch.wrappers import Anatomy, load_leniently, unwrap


def matches(live: Any) -> bool:
    return isinstance(live, nn.Module | Trainable)


def capture(live: Any, path: str, graph: ComponentGraph) -> Node:
    anatomy = graph.anatomy(live)
    _reshard_if_nested(anatomy, path, graph)
    module_checks.refuse_clashing_stages(anatomy, path)
    class_name = type(unwrap(anatomy.root)).__qualname__
    is_managed = engines.manages(anatomy)
    if not (is_managed or isinstance(live, Trainable) or marks.in_use()):
        # Most state dicts can be stored as they are, which spares a save a loop over thousands of keys.
        state = anatomy.plain_state_dict()
        if state and set(map(type, state.values())) == {torch.Tensor}:
            return Node("module", class_name, Table(state), _facts(live, anatomy, state, path, graph))
    state = _raw_state_dict(anatomy)
    frozen = _frozen_keys(live)
    info = _facts(live, anatomy, state, path, graph)
    marked_shards.show_as_sharded(state, anatomy, path)
    if is_managed:
        stateful.warn_of_engine(path, graph)
        frozen |= engines.placeholders(anatomy)
    if anatomy.wrappers or frozen or set(map(type, state.values())) != {torch.Tensor}:
        state = _clean_state_dict(state, anatomy, frozen)
    return Node("module", class_name, Table(state), info)


def plan_restore(live: Any, stored: Any, path: str, planner: Planner) -> Action:
    anatomy = planner.graph.anatomy(live)
    if engines.manages(anatomy):
        return stateful.refuse_engine(path, planner)
    _reshard_if_nested(anatomy, path, planner.graph)
    module_checks.refuse_clashing_stages(anatomy, path)
    is_node = isinstance(stored, Node) and stored.kind in ("module", "object")
    entries = stored.state if is_node else stored
    if not isinstance(entries, dict):
        planner.findings.differs(path, stored, "a module")
        return do_nothing
    info = stored.info if is_node else {}
    _plan_buckets(anatomy, info.get("buckets"), path, planner)
    module_checks.check_replicas(anatomy, info, path, planner)
    module_checks.check_recurrent_dropout(anatomy, path, planner)
    return _ModuleRestore(anatomy, _frozen_keys(live), entries, path, planner).plan(info)


def _facts(live: Any, anatomy: Anatomy, raw: dict[str, Any], path: str, graph: ComponentGraph) -> dict[str, Any]:
    """What shapes the module's training, but is in no state dict."""
    frozen = anatomy.frozen()
    info: dict[str, Any] = {"frozen": Roster(frozen)}
    buckets = graph.buckets.get(path, [])
    if any(buckets):
        info["buckets"] = buckets
    if ddp.is_wrapped(anatomy):
        info["ddp"] = True
    if isinstance(live, Trainable) and frozen and graph.is_saving:
        parameters = {key: parameter for key, parameter in anatomy.parameters() if not parameter.requires_grad}
        state = {anatomy.clean(key): value for key, value in raw.items()}
        info["base"] = live.frozen_weights.fingerprint(dict(parameters), state)
    return info


def _reshard_if_nested(anatomy: Anatomy, path: str, graph: ComponentGraph) -> None:
    """Has FSDP2 put back the sharded parameters of a module that `reshard_modules` couldn't reach.

    The graph doesn't find a module that appears only inside the state dict of another object.
    """
    if graph.modules.get(path) is not anatomy:
        fsdp2.reshard(anatomy)


def _clean_state_dict(raw: dict[str, Any], anatomy: Anatomy, frozen: set[str]) -> dict[str, Any]:
    """The state dict under clean keys, less the frozen parameters and the lazy ones that have no values yet."""
    parameters = dict(anatomy.parameters())
    state: Any = collections.OrderedDict()
    for raw_key, value in raw.items():
        key = anatomy.clean(raw_key)
        if key in frozen or _is_lazy(value):
            continue
        if is_dtensor(value) and _is_view_of(value, parameters.get(key)):
            # A rank with an empty shard can tell a tie only by the identity of the parameter, which `detach` loses.
            value = parameters[key]
        state[key] = value
    state._metadata = {anatomy.clean(key): value for key, value in getattr(raw, "_metadata", {}).items()}
    return cast(dict[str, Any], state)


def _plan_buckets(anatomy: Anatomy, stored: Any, path: str, planner: Planner) -> None:
    """Plans to give each DDP wrapper its stored gradient buckets, which matter only on the same number of ranks."""
    if not isinstance(stored, list) or planner.stored.rank is None:
        return
    wrappers = ddp.regrouping(anatomy, look_again=True)
    if len(stored) != len(wrappers) and planner.options.rng:
        advice = "wrap it alike before resuming, or its sums change order"
        planner.findings.inexact(f"{path} was saved inside DDP: {advice}")
    for wrapper, buckets in zip(wrappers, stored, strict=False):
        if buckets:
            planner.plan_buckets(path, wrapper, buckets)


class _Match(NamedTuple):
    """How the stored entries pair up with a module's clean keys."""

    found: dict[str, Any]  # The stored value for each live key that takes one.
    missing: list[str]  # The other live keys.
    unexpected: dict[str, Any]  # The stored entries that no live key asked for.
    frozen_count: int  # How many stored parameters are left out because they are frozen here.


class _ModuleRestore:
    """Plans the restore of one module. It holds the live state dict and the stored entries while it does.

    Tensors are read straight into the module's own. Its `load_state_dict` is called as well only if that would do
    more than copy, through hooks or overrides.
    """

    def __init__(self, anatomy: Anatomy, frozen: set[str], entries: dict[Any, Any], path: str, planner: Planner):
        self._anatomy = anatomy
        self._frozen = frozen
        self._entries = entries
        self._path = path
        self._planner = planner
        self._raw = _raw_state_dict(anatomy)
        marked_shards.mark_views(self._raw, anatomy, path)
        self._raw_keys = {anatomy.clean(key): key for key in self._raw}  # By clean key.
        self._buffers = dict(anatomy.buffers(persistent=True))
        self._tensors: dict[str, torch.Tensor] = dict(anatomy.parameters())  # Parameters and buffers, by clean key.
        self._tensors |= self._buffers
        self._key_prefix = planner.stored.renames.key_prefix(path)
        self._has_load_logic = anatomy.has_load_logic() and not fsdp1.is_used(anatomy)

    def plan(self, info: dict[str, Any]) -> Action:
        findings = self._planner.findings
        match = self._match()
        self._check_facts(info, match)
        if match.frozen_count:
            findings.note(f"{self._path}: {match.frozen_count} stored parameters are frozen here, and were left out")
        if self._has_load_logic and self._disagrees(match):
            migration = self._plan_migration(match)
            if migration:
                return migration
        # Where the user's code sees the state dict before it is copied in, the live tensors must still be the old ones.
        rewritten = self._anatomy.rewriting() if self._has_load_logic else ()
        planned = {
            key: self._plan_entry(key, stored, in_place=not key.startswith(rewritten))
            for key, stored in match.found.items()
        }
        self._report_unmatched(match.found, match.missing, list(match.unexpected))
        for key, buffer in self._anatomy.buffers(persistent=False):
            if buffer.is_meta:
                reason = "is a non-persistent buffer on the meta device, which nothing filled: initialise it"
                findings.unfilled(f"{self._path}/{key}", reason)
        return lambda: self._load(planned)

    def _check_facts(self, info: dict[str, Any], match: _Match) -> None:
        path = self._path
        planner = self._planner
        left_out = [key for key in match.missing if key in self._frozen]
        module_checks.check_base([self._raw[self._raw_keys[key]] for key in left_out], info, path, planner)
        module_checks.compare_freezing(self._anatomy, self._entries, info, path, planner)
        if fsdp1.is_used(self._anatomy):
            module_checks.report_skipped_code(self._anatomy, path, planner)
        elif self._has_load_logic and self._anatomy.with_foreign_code():
            module_checks.check_parameters_stay(self._anatomy, path, planner)

    def _load(self, planned: dict[str, Thunk]) -> None:
        anatomy = self._anatomy
        state: Any = collections.OrderedDict((self._raw_keys[key], thunk()) for key, thunk in planned.items())
        is_fsdp1 = fsdp1.is_used(anatomy)
        # All of the module is read back, since a hook on one layer can reach any other.
        has_foreign_code = (self._has_load_logic or is_fsdp1) and bool(anatomy.with_foreign_code())
        given = self._describe(state) if has_foreign_code else {}
        is_migration = False
        if is_fsdp1:
            fsdp1.finish_loading(anatomy, state)
        elif self._has_load_logic:
            state._metadata = anatomy.versions(self._entries, self._key_prefix, self._raw)
            is_migration = _has_older_versions(state._metadata, self._raw)
            # The tensors are mostly in place by now, and copying one onto itself costs nothing.
            load_leniently(anatomy.root, state)
        if self._planner.replaces_tensors():
            anatomy.repad()
        if not has_foreign_code:
            return
        lost = [] if is_migration else read_back.lost(given, self._describe(_raw_state_dict(anatomy)))
        if lost:
            self._planner.findings.inexact(read_back.wording(self._path, lost))
        tensors = dict(anatomy.buffers(persistent=True)) | dict(anatomy.parameters())
        module_checks.report_left_on_meta(tensors, self._frozen, self._path, self._planner)

    def _describe(self, state: dict[str, Any]) -> read_back.Digests:
        """The digests of a raw state dict, under its clean keys."""
        return read_back.digests_of({self._anatomy.clean(key): value for key, value in state.items()})

    def _match(self) -> _Match:
        checkpoint = self._planner.stored
        renames = checkpoint.renames
        stripped_prefix = self._stripped_prefix()
        # A run may have trained a parameter that its script starts with frozen, so a resume takes whatever is stored.
        left_out = set() if self._planner.options.resuming else self._frozen
        found = {}
        asked_for = set()
        frozen_count = 0
        for key in self._raw_keys:
            stored_key = renames.module_key(self._path, key.removeprefix(stripped_prefix))
            if stored_key is None:
                stored = checkpoint.find(renames.stored_path(f"{self._path}/{key}"))
            else:
                stored = self._entries.get(stored_key, ABSENT)
                asked_for.add(stored_key)
            if stored is ABSENT:
                continue
            if key in left_out:
                frozen_count += 1
            else:
                found[key] = stored
        missing = [key for key in self._raw_keys if key not in found]
        unexpected = {
            str(key).removeprefix(self._key_prefix): value
            for key, value in self._entries.items()
            if key not in asked_for and str(key).startswith(self._key_prefix)
        }
        return _Match(found, missing, unexpected, frozen_count)

    def _stripped_prefix(self) -> str:
        """What the reader may have wrongly taken off the stored keys, so that it has to come off the live ones too.

        Readers of other formats take a leading "module." for DDP's, but an EMA class really has a child of that name.
        """
        if not self._planner.stored.source.strips_wrapper_names:
            return ""
        any_key_matches = any(self._key_prefix + key in self._entries for key in self._raw_keys)
        return "" if any_key_matches else "module."

    def _plan_entry(self, key: str, stored: Any, in_place: bool) -> Thunk:
        path = f"{self._path}/{key}"
        live = self._raw[self._raw_keys[key]]
        if isinstance(stored, PerRank) and key in self._buffers:
            self._planner.findings.first_ranks_buffer(path)
            stored = stored.first
        if not isinstance(live, torch.Tensor | Sharded) or key.endswith("_extra_state"):
            return self._planner.plan_value(stored, path, like=live, in_place=False)
        is_scalar = type(live) is torch.Tensor and live.ndim == 0 and not live.is_meta
        is_vector = is_scalar and isinstance(stored, StoredTensor) and stored.shape == (1,)
        if is_vector and not self._planner.stored.source.records_classes:
            # Old versions of torch had no scalars, so its `load_state_dict` takes a vector of one element for one.
            assert isinstance(live, torch.Tensor)
            vector = self._planner.plan_tensor(live.unsqueeze(0), stored, path, in_place=in_place)
            return lambda: vector().squeeze(0)
        return self._planner.plan_tensor(live, stored, path, owner=self._tensors.get(key), in_place=in_place)

    def _report_unmatched(self, found: dict[str, Any], missing: list[str], unexpected: list[str]) -> None:
        findings = self._planner.findings
        if missing:
            # Safetensors files leave out all but one name of a tied weight, so one name that is found fills them all.
            filled = {id(self._tensors[key]) for key in found if key in self._tensors}
            for key in missing:
                live = self._tensors.get(key)
                if key not in self._frozen and id(live) not in filled and not _is_lazy(live):
                    findings.absent(f"{self._path}/{key}")
        for key in unexpected:
            findings.unused(f"{self._path}/{key}")

    def _disagrees(self, match: _Match) -> bool:
        """Whether the stored keys or shapes differ from the live ones."""
        if match.unexpected:
            return True
        for key, raw_key in self._raw_keys.items():
            if key in self._frozen:
                continue
            if key not in match.found or _has_other_shape(self._raw[raw_key], match.found[key]):
                return True
        return False

    def _plan_migration(self, match: _Match) -> Action | None:
        """Plans to leave everything to the module's `load_state_dict`, if its code accepts the stored layout.

        Hooks and `_load_from_state_dict` may convert the keys and shapes of an older version of the module. Returns
        None if they don't, or if that can't be tried.
        """
        root = unwrap(self._anatomy.root)
        inner = Anatomy(root)
        is_whole = [not (is_dtensor(tensor) or tensor.is_meta or marks.of(tensor)) for tensor in self._tensors.values()]
        if inner.wrappers or not all(is_whole):
            return None
        stored = match.found | match.unexpected
        versions = inner.versions(self._entries, self._key_prefix, root.state_dict())
        trial = trial_load(root, stored, versions)
        if trial is None:
            return None
        has_unmatched_keys = bool(trial.missing or trial.unexpected)
        if has_unmatched_keys and trial.missing == match.missing and trial.unexpected == list(match.unexpected):
            return None  # The module's code converted nothing, so tensors can go straight into place.
        self._report_unmatched(match.found, trial.missing, list(dict.fromkeys(trial.unexpected)))
        renames = self._planner.stored.renames
        for key, source in trial.sources.items():
            if source in match.unexpected:
                renames.follow(f"{self._path}/{key}", f"{renames.component(self._path)}/{self._key_prefix}{source}")
        planned = self._planner.plan_value(collections.OrderedDict(stored), self._path)

        def load() -> None:
            state = planned()
            state._metadata = versions
            result = load_leniently(root, state)
            if not result:  # An override of `load_state_dict` may return nothing.
                return
            unforeseen = [key for key in result.missing_keys if key not in trial.missing]
            if unforeseen:
                raise KeyError(f"{self._path} found nothing for {unforeseen}")

        return load


def _raw_state_dict(anatomy: Anatomy) -> dict[str, Any]:
    if fsdp1.is_used(anatomy):
        return fsdp1.state_dict(anatomy)
    return anatomy.state_dict()


def _frozen_keys(live: nn.Module | Trainable) -> set[str]:
    """The keys that `relight.trainable` leaves out. A bare module leaves out none."""
    return live.frozen() if isinstance(live, Trainable) else set()


def _has_older_versions(versions: Any, live: Any) -> bool:
    """Whether a state dict is from other versions of the modules, whose code may convert its values on purpose."""
    live_versions = getattr(live, "_metadata", {})
    return any(entry.get("version") != live_versions[key].get("version") for key, entry in (versions or {}).items())


def _is_lazy(value: Any) -> bool:
    return bool(nn.parameter.is_lazy(value))


def _has_other_shape(live: Any, stored: Any) -> bool:
    both_have_shapes = isinstance(stored, StoredTensor) and isinstance(live, torch.Tensor) and not _is_lazy(live)
    return both_have_shapes and tuple(live.shape) != stored.shape


def _is_view_of(value: Any, parameter: Any) -> bool:
    """Whether a DTensor in a state dict is still the parameter's memory, and not something that a hook made of it."""
    if not is_dtensor(parameter):
        return False
    return bool(value.dtype == parameter.dtype and value.to_local().data_ptr() == parameter.to_local().data_ptr())
