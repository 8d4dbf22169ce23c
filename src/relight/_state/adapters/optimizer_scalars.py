"""Decides where an optimizer's scalars go. Some are kept on the host although their parameter is on an accelerator."""

from typing import Any

import torch

from relight._source.stored_tensors import StoredTensor
from relight._torch import optimizers

# These are one number each in torch's optimizers, and keep their dtype whatever the parameter's is.
TORCH_SCALARS = frozenset({"step", "mu_product", "eta", "mu"})
_HOST_SCALARS = ("step", "mu_product")  # torch's optimizers keep these on the host, to read them in Python.


def scalar_device(
    name: Any, state: dict[Any, Any], parameter: torch.Tensor, group: dict[str, Any], optimizer: torch.optim.Optimizer
) -> torch.device | str | None:
    """The device for the scalar `name` in a parameter's stored state, or None to treat it as the rest of that state."""
    if name not in _HOST_SCALARS:
        return "cpu" if _was_kept_on_host(state[name], state) else None
    if parameter.is_cpu or group.get("capturable") or group.get("fused"):
        return parameter.device
    if optimizers.has_torchs_step(optimizer):
        is_on_device = isinstance(optimizers.local(optimizer), torch.optim.ASGD)
    else:
        is_on_device = state[name].device != "cpu"
    return parameter.device if is_on_device else "cpu"


def _was_kept_on_host(scalar: StoredTensor, state: dict[Any, Any]) -> bool:
    """Whether it was on the host while others of its parameter's tensors were not."""
    devices = {value.device for value in state.values() if isinstance(value, StoredTensor)}
    return scalar.device == "cpu" and len(devices) > 1
