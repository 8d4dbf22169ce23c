"""The state of everything that an `Accelerator` has prepared. See docs/integrations.md."""

import gc
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from relight._base.errors import StateMismatchError, UnsupportedValueError
from relight._data import prepared_loader
from relight._foreign.component_names import numbered
from relight._torch import optimizers
from relight._torch.sharding import is_dtensor

__all__ = ["state"]


def state(accelerator: Any) -> dict[str, Any]:
    """The components that `accelerator.save_state` would save, under the names that relight gives to its files.

    Call it after the last `prepare` and `register_for_checkpointing`, and at best before the loop.
    """
    if not hasattr(accelerator, "register_for_checkpointing"):
        raise TypeError(f"state takes an Accelerator, not {type(accelerator).__name__}")
    if accelerator.distributed_type in ("DEEPSPEED", "MEGATRON_LM"):
        raise UnsupportedValueError(
            f"{accelerator.distributed_type.value} keeps its state inside its own engine. Use accelerator.save_state."
        )
    kinds = {
        "model": _as_trained(accelerator._models) if accelerator.num_processes > 2 else accelerator._models,
        "optimizer": accelerator._optimizers,
        "scheduler": accelerator._schedulers,
        "scaler": [] if accelerator.scaler is None else [accelerator.scaler],
        "loader": [
            prepared_loader.track(each) if prepared_loader.is_prepared(each) else each
            for each in accelerator._dataloaders
        ],
    }
    components = {numbered(name, index): each for name, all_ in kinds.items() for index, each in enumerate(all_)}
    components |= {f"custom_{index}": each for index, each in enumerate(accelerator._custom_objects)}
    return components | {"extra": Accumulation(accelerator)}


def _as_trained(models: list[torch.nn.Module]) -> list[torch.nn.Module]:
    """From three ranks on, DDP's buckets decide the order of sums. The accelerator keeps only what DDP wraps."""
    wrappers = {id(each.module): each for each in gc.get_objects() if type(each) is DistributedDataParallel}
    return [wrappers.get(id(model), model) for model in models]


class Accumulation:
    """How far `accelerator.accumulate` has got, and between two updates, the gradients so far."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def state_dict(self) -> dict[str, Any]:
        accelerator = self._accelerator
        pending = {} if accelerator.sync_gradients else dict(enumerate(self._parameters()))
        return {
            "step": accelerator.step,
            "sync_gradients": accelerator.sync_gradients,
            "gradients": {n: p.grad.detach() for n, p in pending.items() if p.grad is not None and not is_dtensor(p)},
            "sharded": any(map(is_dtensor, pending.values())),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # `save_state` stores only the step.
        self._accelerator.step = state["step"]
        self._accelerator.sync_gradients = state.get("sync_gradients", True)
        for position, parameter in enumerate(self._parameters()):
            gradient = state.get("gradients", {}).get(position)
            parameter.grad = None if gradient is None else gradient.to(parameter.device)

    def _relight_check(self, state: Mapping[str, Any]) -> list[str]:
        if "step" not in state:
            raise StateMismatchError("the stored value is not an accelerator's")
        lost = "saved between two updates, and the gradients so far of sharded parameters are not stored"
        return [lost] if state.get("sharded") else []

    def _parameters(self) -> list[torch.Tensor]:
        return [p for optimizer in self._accelerator._optimizers for p in optimizers.parameters(optimizer)]
