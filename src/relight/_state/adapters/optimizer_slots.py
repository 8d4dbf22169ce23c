"""Lists an optimizer's parameters as a checkpoint knows them, and finds the stored key of each."""

import re
from typing import Any, NamedTuple

import torch

from relight._base.boxes import Shape
from relight._state.component_graph import ComponentGraph, Name
from relight._state.renames import Renames
from relight._torch import marks
from relight._torch.fsdp1 import Segment
from relight._torch.wrappers import WRAPPER_PARTS

Key = str | int  # What a parameter's state is stored under: its name, or its position if it has none.

# What `named_parameters()` of a wrapped model adds to the names that an optimizer keeps.
_WRAPPER_NAMES = re.compile(rf"^((module|_orig_mod)\.)+|\b({'|'.join(WRAPPER_PARTS)})\.")


class OptionalKey(str):
    """The key of state that a transform has made in case the live optimizer has such a parameter. It need not."""


class NewKey(OptionalKey):
    """The key of a parameter that a transform has made out of nothing stored, and so has no group of its own."""


def without_wrapper_names(name: str) -> str:
    return _WRAPPER_NAMES.sub("", name)


class ParameterSlot(NamedTuple):
    """A parameter as a checkpoint knows it. A flat parameter of FSDP1 has a slot for each original one inside it."""

    position: int  # Of the live parameter, among all those of the optimizer.
    group: int
    parameter: torch.Tensor
    names: list[Name]  # Several if it is tied, and none if it is in no component.
    segment: Segment | None = None  # Where it lies in FSDP1's flat parameter.

    @property
    def shape(self) -> Shape | None:
        """The shape of the whole original parameter, or None for a lazy one."""
        # The test of the type spares each of thousands of ordinary parameters a call.
        if type(self.parameter) is not torch.nn.Parameter and torch.nn.parameter.is_lazy(self.parameter):
            return None
        if self.segment:
            return torch.Size(self.segment.shape)
        mark = marks.of(self.parameter)
        return torch.Size(mark.shape) if mark else self.parameter.shape

    def key(self, number: int, owner: str | None) -> Key:
        """What to store its state under. `number` is its place among the slots.

        A parameter of the module at the path `owner` goes by its key in that module, and any other by its full path.
        """
        if not self.names:
            return number
        path, key = self.names[0]
        return key if path == owner else f"{path}/{key}"


def slots_of(groups: list[dict[str, Any]], graph: ComponentGraph) -> list[ParameterSlot]:
    slots: list[ParameterSlot] = []
    names = graph.names
    segments = graph.segments
    position = 0
    for group, settings in enumerate(groups):
        for parameter in settings["params"]:
            if id(parameter) in segments:
                path, originals = segments[id(parameter)]
                for segment in originals:
                    slots.append(
                        ParameterSlot(position, group, parameter, [(path, key) for key in segment.keys], segment)
                    )
            else:
                slots.append(ParameterSlot(position, group, parameter, names.get(id(parameter), [])))
            position += 1
    return slots


def sole_module(slots: list[ParameterSlot]) -> str | None:
    """The path of the module that the slots' parameters belong to, or None unless there is exactly one."""
    first_names = [slot.names[0] for slot in slots if slot.names]
    paths = {path for path, key in first_names if key}  # A tensor that is itself in the state has no key.
    return paths.pop() if len(paths) == 1 else None


class SlotMatcher:
    """Pairs the slots of a live optimizer with the keys of a stored one: by name where it can, or else by position."""

    def __init__(self, slots: list[ParameterSlot], group_count: int, graph: ComponentGraph, renames: Renames) -> None:
        self._slots = slots
        self._group_count = group_count
        self._graph = graph
        self._renames = renames

    def match(self, stored_groups: list[dict[str, Any]], owner: str | None) -> list[Key | None] | None:
        """The stored key for each slot, or None for a slot that has none. `owner` is as it was for `ParameterSlot.key`.

        Returns None instead of a list if no name matches, and the sizes of the groups rule out going by position.
        """
        keys: list[Key] = list(dict.fromkeys([key for group in stored_groups for key in group["params"]]))
        keys_by_name = self._keys_by_name(keys, owner)
        if not owner and not keys_by_name:
            labelled = self._match_labels(stored_groups)
            if labelled is not None:
                return labelled
        found = self._look_up(keys_by_name)
        all_have_names = all(slot.names for slot in self._slots) and all(isinstance(key, str) for key in keys)
        if keys_by_name and all_have_names:
            return found
        stored_sizes = [len(group["params"]) for group in stored_groups]
        if self._group_sizes() == stored_sizes and len(keys) == len(found):
            return self._pair_rest_in_order(found, keys)
        if any(key is not None for key in found):
            return found
        return None

    def _keys_by_name(self, keys: list[Key], owner: str | None) -> dict[str, Key]:
        """The stored keys that are names, under each name by which a live parameter may ask for them."""
        names = [key for key in keys if isinstance(key, str)]
        if not owner:
            return {name: name for name in names}
        by_full_path: dict[str, Key] = {f"{owner}/{name}": name for name in names}
        # Where the owner is being restored too, another module's parameter with the same key is no match.
        is_owner_live = owner in map(self._renames.component, self._graph.modules)
        as_stored: dict[str, Key] = {name: name for name in names if "/" in name or not is_owner_live}
        return as_stored | by_full_path

    def _match_labels(self, stored_groups: list[dict[str, Any]]) -> list[Key | None] | None:
        """Matches by the `param_names` that torch keeps for named parameters. Returns None unless all slots match."""
        labels: dict[str, Key] = {}
        for group in stored_groups:
            if isinstance(group.get("param_names"), list):
                for name, key in zip(group["param_names"], group["params"], strict=False):
                    if isinstance(name, str):
                        labels[name] = key
        if not labels:
            return None
        clean_labels = {without_wrapper_names(name): key for name, key in labels.items()}
        for keys_by_name in (labels, clean_labels):
            found = self._look_up(keys_by_name)
            is_one_to_one = None not in found and len(set(found)) == len(found)
            if is_one_to_one:
                return found
        return None

    def _look_up(self, keys_by_name: dict[str, Key]) -> list[Key | None]:
        return [self._key_for(slot, keys_by_name) for slot in self._slots]

    def _key_for(self, slot: ParameterSlot, keys_by_name: dict[str, Key]) -> Key | None:
        """Tries each of a slot's names as a full path first, and then as a key in its module."""
        paths = [self._renames.stored_path(f"{path}/{key}") for path, key in slot.names]
        for path in paths:
            if path in keys_by_name:
                return keys_by_name[path]
        for path in paths:
            _, _, key = path.rpartition("/")
            if key in keys_by_name:
                return keys_by_name[key]
        return None

    def _group_sizes(self) -> list[int]:
        sizes = [0] * self._group_count
        for slot in self._slots:
            sizes[slot.group] += 1
        return sizes

    def _pair_rest_in_order(self, found: list[Key | None], keys: list[Key]) -> list[Key | None]:
        """Gives each slot without a key the next key that is free, unless both have names, which then differ."""
        taken = set(found)
        free = (key for key in keys if key not in taken)
        paired = []
        for slot, key in zip(self._slots, found, strict=True):
            if key is None:
                candidate = next(free)
                if isinstance(candidate, int) or not slot.names:
                    key = candidate
            paired.append(key)
        return paired
