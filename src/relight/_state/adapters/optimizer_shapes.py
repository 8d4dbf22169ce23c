"""Decides whether stored optimizer state can belong to a live parameter, by their shapes."""

import math
from typing import Any

from relight._base.boxes import Shape
from relight._base.tree import PerRank
from relight._source.stored_tensors import StoredTensor

# State that has one element for each of the parameter's, in every optimizer of torch's that uses the name.
_ELEMENTWISE = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg", "sum", "exp_inf", "ax"}


def problem_with_state(
    stored: Any, stored_shape: Shape | None, live_shape: Shape | None, is_torchs: bool
) -> str | None:
    """Why a parameter can't take the stored state, or None if it can. A shape is None where it is unknown.

    `is_torchs` says that the optimizer is one of torch's, whose kinds of state are known.
    """
    if stored is not None and not isinstance(stored, dict | PerRank):
        return "stored as something other than a dict"
    if live_shape is None:
        return None
    if stored_shape is None and isinstance(stored, dict):
        stored_shape = _sign_of_other_shape(stored, live_shape, is_torchs)
    if stored_shape is None or stored_shape == live_shape:
        return None
    return f"stored for a parameter of shape {list(stored_shape)}, live {list(live_shape)}"


def shape_of_parameter(state: Any) -> Shape | None:
    """The shape of the parameter that has this stored state, if the state shows it."""
    if not isinstance(state, dict):
        return None
    shapes = [value.shape for name, value in state.items() if name in _ELEMENTWISE and isinstance(value, StoredTensor)]
    return max(shapes, key=len, default=None)


def _sign_of_other_shape(state: dict[Any, Any], shape: Shape, is_torchs: bool) -> Shape | None:
    """The shape of a state tensor that can't belong to a parameter of `shape`, if there is one.

    Other tools don't record the shape of a parameter, so its state has to tell.
    """
    shapes = {name: value.shape for name, value in state.items() if isinstance(value, StoredTensor)}
    if not is_torchs:  # Other optimizers project, flatten and mask their moments, but none makes them larger.
        larger = [
            other for name, other in shapes.items() if name in _ELEMENTWISE and math.prod(other) > math.prod(shape)
        ]
        return larger[0] if larger else None
    any_has_shape = shape in shapes.values()
    for name, other in shapes.items():
        is_one_number = any_has_shape and other == ()  # As NovoGrad's second moment is.
        if name in _ELEMENTWISE and other != shape and not is_one_number:
            return other
    is_lbfgs = "n_iter" in state  # It flattens all parameters into one.
    if any_has_shape or is_lbfgs:
        return None
    # Factored state, such as Adafactor's, is still made of the parameter's sizes.
    for other in shapes.values():
        if not set(other) <= {1, *shape}:
            return other
    return None
