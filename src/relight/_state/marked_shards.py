"""Saves and restores the tensors that `mark_sharded` has marked.

A save shows each as a `Sharded`. A restore shows the stored tensor as only the box that the live one holds, so that
the rest of its planning needs to know nothing of marks.
"""

from typing import Any

import torch

from relight._base.tree_codec import refuse
from relight._source import recipes
from relight._source.derived_tensors import DerivedTensor
from relight._source.stored_tensors import StoredTensor
from relight._state.component_graph import address_of
from relight._torch import dtypes, marks
from relight._torch.marks import Mark
from relight._torch.sharding import Sharded
from relight._torch.wrappers import Anatomy


def show_as_sharded(raw: dict[str, Any], anatomy: Anatomy, path: str) -> None:
    """Puts a `Sharded` in the place of each marked tensor in a module's state dict."""
    for key, (owner, mark) in _marked_entries(raw, anatomy, path).items():
        is_owner = raw[key].dtype == owner.dtype and address_of(raw[key]) == address_of(owner)
        raw[key] = mark.view(owner if is_owner else raw[key])  # Ties are told by the identity of the owner.


def mark_views(raw: dict[str, Any], anatomy: Anatomy, path: str) -> None:
    """Marks the values of a module's state dict, which are other objects than the tensors that the user marked."""
    for key, (owner, _) in _marked_entries(raw, anatomy, path).items():
        marks.pass_on(owner, raw[key])


def marked_state(parameter: torch.Tensor, state: Any, is_incomplete: bool) -> tuple[Any, bool]:
    """Returns a marked parameter's optimizer state as it is saved, and whether that fits only this rank's piece.

    `is_incomplete` says that some ranks have such state and others have none, so that it makes no whole tensors.
    """
    if is_incomplete:
        return state or {}, True  # With no entry at all, this rank would be restored from another's.
    if not isinstance(state, dict):
        return state, False
    shown = {name: marks.like(parameter, value) for name, value in state.items()}
    has_other_shapes = any(isinstance(value, torch.Tensor) and value.numel() > 1 for value in shown.values())
    return shown, has_other_shapes  # Adafactor's factors have other shapes.


def _marked_entries(raw: dict[str, Any], anatomy: Anatomy, path: str) -> dict[str, tuple[torch.Tensor, Mark]]:
    """The marked tensor behind each value of a state dict that has one, with its mark."""
    marked = marks.renew(anatomy, path)
    if not marked:
        return {}
    by_address = {address_of(tensor): tensor for tensor in marked.values() if address_of(tensor)}
    found = {}
    for key, value in raw.items():
        owner = marked.get(anatomy.clean(key))
        if owner is None and isinstance(value, torch.Tensor) and value.numel():  # A hook may have renamed it.
            owner = by_address.get(address_of(value))
        mark = marks.of(owner)
        if owner is None or mark is None:
            continue
        if isinstance(value, Sharded) or not isinstance(value, torch.Tensor) or value.shape != mark.size:
            advice = "mark_sharded works neither under FSDP, nor with a state dict hook that changes the shape."
            refuse(f"{path}/{key}", "marked as sharded, but something else in the state dict", advice)
        found[key] = (owner, mark)
    return found


class OwnParts:
    """Makes the parts of stored tensors that marked ones take. The names of a tied weight get the same object."""

    def __init__(self) -> None:
        self._made: dict[tuple[StoredTensor, Mark], StoredTensor] = {}

    def of(self, stored: StoredTensor, live: Any) -> StoredTensor:
        """The part of `stored` that `live` holds, if it is marked as a part of such a tensor, or else `stored`."""
        mark = marks.of(live)
        if mark is None or stored.shape != mark.shape:
            return stored
        if (stored, mark) not in self._made:
            whole = recipes.Stored(mark.shape, dtypes.NAMES[stored.dtype], "")
            self._made[stored, mark] = DerivedTensor(recipes.narrow(whole, mark.box), {"": stored})
        return self._made[stored, mark]
