"""Makes the master weights, and an optimizer's state by parameter name, out of the optimizer files of ZeRO's ranks."""

import copy
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from relight._base.boxes import Shape
from relight._foreign.component_names import dig
from relight._foreign.limits import checked_shape
from relight._foreign.pickles.plain_tree import unwrapped
from relight._foreign.tools.deepspeed.partitions import Join, as_vectors, join_cut_group, join_dealt_group
from relight._source.stored_tensors import StoredTensor


class UnplacedStateError(Exception):
    """The optimizer keeps a tensor that doesn't have one element for each of a flat group's. The text is its name."""


class _FlatGroup(NamedTuple):
    shapes: dict[str, Shape]  # of its parameters, in the order in which they were flattened
    join: Join


class ZeroOptimizer:
    """The optimizer files of all ranks. A malformed one raises one of the errors that `limits.parsing` expects.

    Args:
        model_file: The value of rank 0's model file, which has the names and shapes of the parameters.
        ranks: The "optimizer_state_dict" of each rank's file, in order of rank.

    Attributes:
        is_stage_3: Whether every parameter is split among all the ranks.
    """

    def __init__(self, model_file: dict[str, Any], ranks: Sequence[dict[str, Any]]) -> None:
        self._model_file = model_file
        self._ranks = ranks
        self.is_stage_3 = "fp32_flat_groups" in ranks[0]
        self._groups = [self._flat_group(index, sizes) for index, sizes in enumerate(model_file["param_shapes"])]

    def master_weights(self) -> dict[str, StoredTensor]:
        key = "fp32_flat_groups" if self.is_stage_3 else "single_partition_of_fp32_groups"
        if any(len(rank[key]) != len(self._groups) for rank in self._ranks):
            raise ValueError("its ranks don't have the groups of parameters that its model file lists")
        weights: dict[str, StoredTensor] = {}
        for index, group in enumerate(self._groups):
            vectors = as_vectors([rank[key][index] for rank in self._ranks])
            if vectors is None:
                raise ValueError("its master weights aren't flat vectors")
            weights |= group.join(vectors)
        return weights

    def state_dict(self) -> dict[str, Any]:
        """Returns the state dict that a plain optimizer would have, with names for keys.

        Raises:
            UnplacedStateError: Some state can't be split by parameter, such as that of an 8-bit optimizer.
        """
        inner = [self._inner_state_dict(rank) for rank in self._ranks]
        rates = [[group["lr"] for group in rank["param_groups"] if type(group.get("lr")) is float] for rank in inner]
        if any(rank != rates[0] for rank in rates):
            raise ValueError("its ranks have different learning rates, so their files are from different steps")
        state: dict[str, Any] = {}
        param_groups = []
        for settings in inner[0]["param_groups"]:
            names: list[str] = []
            for index in settings["params"]:
                group = self._groups[index]
                names += group.shapes
                if index in inner[0]["state"]:
                    # Fused optimizers may count steps in the group, where torch's count them for each parameter.
                    counter = {"step": settings["step"]} if "step" in settings else {}
                    state |= _split_state(group, [counter | rank["state"][index] for rank in inner])
            kept = {key: value for key, value in settings.items() if key != "param_names"}
            param_groups.append(kept | {"params": self._in_optimizer_order(names)})
        in_order = {name: state[name] for group in param_groups for name in group["params"] if name in state}
        return {"state": in_order, "param_groups": param_groups}

    def loss_scaler(self) -> dict[str, Any] | None:
        """Returns the attributes of the loss scaler, if it is one that changes during training."""
        if not self._ranks[0].get("dynamic_loss_scale"):
            return None
        return dict(self._ranks[0]["loss_scaler"].attributes)

    def _flat_group(self, index: int, sizes: dict[str, Any]) -> _FlatGroup:
        shapes = {name: checked_shape(size) for name, size in sizes.items()}
        if self.is_stage_3:
            return _FlatGroup(shapes, functools.partial(join_dealt_group, shapes))
        paddings = dig(self._ranks[0], "param_alignment_paddings", index) or [0] * len(shapes)
        return _FlatGroup(shapes, functools.partial(join_cut_group, shapes, paddings))

    def _inner_state_dict(self, rank: dict[str, Any]) -> dict[str, Any]:
        """Returns the state dict of the optimizer that ZeRO wraps, whose parameters are the flat groups."""
        inner = rank["optimizer_state_dict" if self.is_stage_3 else "base_optimizer_state"]
        if isinstance(inner, dict):
            return inner
        # With `elastic_checkpoint`, it is only a list of the groups' states.
        counter = {"step": rank["base_optimizer_state_step"]} if "base_optimizer_state_step" in rank else {}
        groups = [counter | {"params": [index]} for index in range(len(inner))]
        return {"state": dict(enumerate(inner)), "param_groups": groups}

    def _in_optimizer_order(self, names: list[str]) -> list[str]:
        """Undoes `round_robin_gradients`, because a format that numbers the parameters depends on their order.

        That option deals a group's parameters out to the ranks like cards, and then flattens one hand after another.
        """
        is_asked_for = dig(self._model_file, "ds_config", "zero_optimization", "round_robin_gradients")
        # Stage 3 ignores it, and so does the optimizer for bf16 with fp32 gradients, which records no stage.
        if not is_asked_for or self.is_stage_3 or "zero_stage" not in self._ranks[0]:
            return names
        positions = sorted(range(len(names)), key=lambda position: position % len(self._ranks))
        return [name for _, name in sorted(zip(positions, names, strict=True))]


def _split_state(group: _FlatGroup, ranks: Sequence[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Turns each rank's state for a flat group into the state of each of its parameters."""
    state: dict[str, dict[str, Any]] = {name: {} for name in group.shapes}
    for key, first in ranks[0].items():
        value = unwrapped(first)
        is_tensor = isinstance(value, StoredTensor)
        is_scalar = isinstance(value, int | float | None) or (is_tensor and (key == "step" or not value.shape))
        if is_scalar:
            # Each parameter gets a counter of its own. A shared one would be advanced once for each of them.
            by_name = {name: copy.copy(value) for name in group.shapes}
        else:
            by_name = _split_vectors(group, key, [rank[key] for rank in ranks])
        for name, part in by_name.items():
            state[name][key] = part
    return state


def _split_vectors(group: _FlatGroup, key: str, values: Sequence[Any]) -> dict[str, Any]:
    vectors = as_vectors(values)
    if vectors is None:
        raise UnplacedStateError(key)
    try:
        return group.join(vectors)
    except ValueError as error:
        raise UnplacedStateError(key) from error
