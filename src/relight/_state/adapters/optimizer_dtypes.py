"""Decides whether optimizer state is cast to the dtype of its parameter.

State keeps its stored dtype, since many optimizers hold float32 moments beside 16-bit weights on purpose. The exception
is state that a cast of the weights has left behind, with which the next step would fail.
"""

import math
from typing import Any

import torch

from relight._base.tree import Node
from relight._source.stored_tensors import StoredTensor
from relight._state import parameter_flags
from relight._state.adapter_interface import Planner
from relight._state.adapters.optimizer_scalars import TORCH_SCALARS
from relight._state.adapters.optimizer_slots import ParameterSlot
from relight._torch import dtypes, optimizers

CAST_FACT = "cast"  # An optimizer's node has this if a transform or a conversion has cast weights in its checkpoint.


class StateCasts:
    """Decides for one optimizer in one restore, and reports each cast. `info` has the facts of the stored node."""

    def __init__(self, optimizer: torch.optim.Optimizer, info: dict[str, Any], path: str, planner: Planner) -> None:
        self._info = info
        self._path = path
        self._planner = planner
        # torch's optimizers make their state in their parameters' dtypes. That of LBFGS is for all of them together.
        self._needs_one_dtype = (
            optimizers.has_torchs_step(optimizer)
            and not optimizers.has_foreign_loading(optimizers.local(optimizer))
            and not isinstance(optimizer, torch.optim.LBFGS)
        )

    def decide(self, slot: ParameterSlot, name: Any, stored: StoredTensor, live: Any) -> bool:
        """Whether to cast the tensor called `name` in a parameter's stored state. `live` is in its place now."""
        parameter = slot.parameter
        if stored.dtype == parameter.dtype or _is_meant_to_differ(parameter, name, stored, live):
            return False
        findings = self._planner.findings
        old = dtypes.NAMES[stored.dtype]
        new = dtypes.NAMES[parameter.dtype]
        weight_dtype = self._dtype_before_restore(slot)
        was_cast = CAST_FACT in self._info or weight_dtype != parameter.dtype
        if self._needs_one_dtype:
            # Another tool's file can't say whether its weights were cast, so it is treated as torch would treat it.
            must_follow = was_cast or not self._info
        else:
            # State of another shape, such as the scales of quantized moments, may need the dtype that it has.
            must_follow = stored.dtype == weight_dtype and slot.shape in (stored.shape, None)
        if must_follow:
            findings.inexact(f"{self._path}: its {old} state was cast to {new}, the dtype of its parameters")
        elif was_cast or self._needs_one_dtype:
            findings.note(
                f"{self._path}: some of its state stays {old}, though its parameters are {new}. "
                "If its step fails, cast that state too"
            )
        return must_follow

    def _dtype_before_restore(self, slot: ParameterSlot) -> torch.dtype:
        """The dtype from which this restore casts a parameter, which is the parameter's own if there is no cast."""
        checkpoint = self._planner.stored
        if not self._planner.options.strict:
            for path, key in slot.names:
                weight = checkpoint.find(checkpoint.renames.stored_path(f"{path}/{key}".rstrip("/")))
                if isinstance(weight, Node):
                    weight = weight.state
                if isinstance(weight, StoredTensor):
                    return weight.dtype
        return slot.parameter.dtype


def _is_meant_to_differ(parameter: torch.Tensor, name: Any, stored: StoredTensor, live: Any) -> bool:
    """Whether state that doesn't have its parameter's dtype evidently never should."""
    is_counter = name in TORCH_SCALARS and math.prod(stored.shape) == 1
    are_both_real = stored.dtype.is_floating_point and parameter.dtype.is_floating_point
    are_both_complex = stored.dtype.is_complex and parameter.dtype.is_complex
    if is_counter or not (are_both_real or are_both_complex):
        return True
    # The live optimizer may keep this state in the stored dtype too, or be given its gradients in that dtype.
    return stored.dtype in (getattr(live, "dtype", None), parameter_flags.gradient_dtype(parameter))
