"""Deals with what FSDP2 holds between a forward pass and the end of a step.

At other times its parameters are ordinary DTensors, which `sharding.py` handles.
"""

from typing import Any

import torch.distributed as dist

from relight._torch.wrappers import Anatomy, torch_bases


def reshard(anatomy: Anatomy) -> None:
    """Puts the sharded parameters back into their modules.

    After an evaluation, modules hold gathered copies in place of the parameters that the optimizer knows.
    """
    for unit in _units(anatomy):
        unit.reshard()


def has_unreduced_gradients(anatomy: Anatomy) -> bool:
    """Whether a unit holds gradients that the ranks have yet to average, as it does while it accumulates them."""
    for unit in _units(anatomy):
        for group in _parameter_groups(unit):
            is_partly_reduced = group._partial_reduce_output is not None
            if is_partly_reduced or any(_holds_gradient(parameter) for parameter in group.fsdp_params):
                return True
    return False


def offloaded_parameters(anatomy: Anatomy) -> list[Any]:
    """The sharded parameters that have to be on the host, wherever their mesh is."""
    groups = [group for unit in _units(anatomy) for group in _parameter_groups(unit)]
    return [each.sharded_param for group in groups for each in group.fsdp_params if each.offload_to_cpu]


def _parameter_groups(unit: Any) -> list[Any]:
    state = unit._get_fsdp_state()
    # A unit has a list of groups in some versions of torch, and one group or None in others.
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group]


def _holds_gradient(parameter: Any) -> bool:
    if parameter.unsharded_accumulated_grad is not None:
        return True
    gathered = getattr(parameter, "_unsharded_param", None)
    return gathered is not None and gathered.grad is not None


def _units(anatomy: Anatomy) -> list[Any]:
    """Returns the modules that `fully_shard` was called on."""
    if not (dist.is_available() and dist.is_initialized()):
        return []
    return [module for _, module in anatomy.modules if "FSDPModule" in torch_bases(type(module))]
