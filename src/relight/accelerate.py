"""The state of everything that an `Accelerator` has prepared. See docs/integrations.md."""

import gc
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from relight._base.errors import StateMismatchError, UnsupportedValueError
from relight._data import prepared_loader
from relight._foreign.component_names import numbered
from relight._state.adapters.file_hooks import WithFileHooks
from relight._torch import fsdp1, fsdp2, optimizers
from relight._torch.sharding import local_part
from relight._torch.wrappers import Anatomy

__all__ = ["state"]


def state(accelerator: Any) -> dict[str, Any]:
    """Returns the components that `accelerator.save_state` would save, as a state for relight.

    Give the result to `relight.save`, `relight.restore` or a `Checkpointer`, in every process. After a restore, the
    next pass over a prepared loader goes on where the saved one stopped, so `skip_first_batches` isn't needed.

    Call it after the last `prepare` and `register_for_checkpointing`, and if you can, once before the loop. From the
    first call on, relight follows each pass of the prepared loaders. A pass that began earlier may not resume
    exactly, and the restore's `notes` then say so.

    The hooks given to `register_save_state_pre_hook` are called at each save, and the files that they write are stored.
    Those given to `register_load_state_pre_hook` are called with those files, once the rest has been restored.

    Args:
        accelerator: The script's `accelerate.Accelerator`.

    Returns:
        A dict with these entries, under the names that relight gives to the files of `save_state`:

        - `model`, `optimizer`, `scheduler` and `loader`: what was prepared, in order. The second of a kind is
          `model_1`, and so on. A loader's `epoch` is the epoch to go on with.
        - `scaler`: the gradient scaler, if there is one.
        - `custom_0`, `custom_1` and so on: what was given to `register_for_checkpointing`.
        - `extra`: the count of `accumulate`, the hooks' files, and between two updates, this process's gradients.

    Raises:
        TypeError: `accelerator` is not an `Accelerator`.
        UnsupportedValueError: It uses DeepSpeed or Megatron-LM, which keep their state inside their own engines.

    Example:
        from accelerate import Accelerator

        accelerator = Accelerator(cpu=True)
        loader = torch.utils.data.DataLoader(dataset, batch_size=4, shuffle=True)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        state = relight.accelerate.state(accelerator)
        relight.save(state, "accelerated")  # in place of accelerator.save_state
        relight.restore(state, "accelerated", rng=True)  # in place of accelerator.load_state
    """
    if not hasattr(accelerator, "register_for_checkpointing"):
        raise TypeError(f"state takes an Accelerator, not {type(accelerator).__name__}")
    if accelerator.distributed_type in ("DEEPSPEED", "MEGATRON_LM"):
        raise UnsupportedValueError(
            f"{accelerator.distributed_type.value} keeps its state inside its own engine. Use accelerator.save_state."
        )
    by_kind = {
        "model": _models(accelerator),
        "optimizer": accelerator._optimizers,
        "scheduler": accelerator._schedulers,
        "scaler": [] if accelerator.scaler is None else [accelerator.scaler],
        "loader": _tracked_loaders(accelerator),
    }
    components = {}
    for kind, prepared in by_kind.items():
        for index, component in enumerate(prepared):
            components[numbered(kind, index)] = component
    for index, component in enumerate(accelerator._custom_objects):
        components[f"custom_{index}"] = component
    components["extra"] = Accumulation(accelerator)
    return components


def _models(accelerator: Any) -> list[torch.nn.Module]:
    """Returns the prepared models, inside their DDP wrappers where an exact resume needs those.

    From three ranks on, DDP's buckets decide the order in which gradients are summed, so they are part of the state.
    The accelerator keeps only the module that DDP wraps, so the wrapper has to be found among all live objects.
    """
    models: list[torch.nn.Module] = accelerator._models
    if accelerator.num_processes <= 2:
        return models
    wrappers = {id(each.module): each for each in gc.get_objects() if type(each) is DistributedDataParallel}
    return [wrappers.get(id(model), model) for model in models]


def _holds_unreduced_gradients(model: torch.nn.Module) -> bool:
    anatomy = Anatomy(model)
    return fsdp1.has_unreduced_gradients(anatomy) or fsdp2.has_unreduced_gradients(anatomy)


def _tracked_loaders(accelerator: Any) -> list[object]:
    """Returns the accelerator's loaders, with each of Accelerate's own replaced by what follows its passes."""
    loaders = []
    for loader in accelerator._dataloaders:
        if prepared_loader.is_prepared(loader):
            loader = prepared_loader.track(loader)
        loaders.append(loader)
    return loaders


class Accumulation(WithFileHooks):
    """The component that holds how far `accelerator.accumulate` has got, and between two updates, the gradients.

    It has no state of its own, and reads and writes the accelerator's, whose hooks it calls too. Its name is stored in
    checkpoints.
    """

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def state_dict(self) -> dict[str, Any]:
        gradients = {}
        is_between_updates = not self._accelerator.sync_gradients
        are_inside_fsdp = is_between_updates and any(map(_holds_unreduced_gradients, self._accelerator._models))
        if is_between_updates and not are_inside_fsdp:
            for position, parameter in enumerate(self._parameters()):
                if parameter.grad is not None:
                    gradients[position] = local_part(parameter.grad).detach()
        return {
            "step": self._accelerator.step,
            "sync_gradients": self._accelerator.sync_gradients,
            "gradients": gradients,
            "sharded": are_inside_fsdp,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # A folder that `accelerator.save_state` wrote has only the step.
        self._accelerator.step = state["step"]
        self._accelerator.sync_gradients = state.get("sync_gradients", True)
        gradients = state.get("gradients", {})
        for position, parameter in enumerate(self._parameters()):
            parameter.grad = None
            if position in gradients:
                parameter.grad = torch.zeros_like(parameter)
                local_part(parameter.grad).copy_(gradients[position])

    def has_save_hooks(self) -> bool:
        return bool(self._accelerator._save_model_state_pre_hook)

    def has_load_hooks(self) -> bool:
        return bool(self._accelerator._load_model_state_pre_hook)

    def call_save_hooks(self, folder: str) -> None:
        accelerator = self._accelerator
        weights = [accelerator.get_state_dict(model, unwrap=False) for model in self._models_for_hooks()]
        for hook in accelerator._save_model_state_pre_hook.values():
            hook(list(accelerator._models), weights, folder)

    def call_load_hooks(self, folder: str) -> None:
        models = self._models_for_hooks()
        for hook in self._accelerator._load_model_state_pre_hook.values():
            hook(models, folder)

    def _models_for_hooks(self) -> list[torch.nn.Module]:
        """Returns the models that Accelerate would leave to the hooks, which FSDP's are not."""
        if self._accelerator.distributed_type == "FSDP":
            return []
        return list(self._accelerator._models)

    def _relight_check(self, state: Mapping[str, Any]) -> list[str]:
        """Raises if `state` can't be used, and otherwise returns the reasons why a resume from it isn't exact."""
        if "step" not in state:
            raise StateMismatchError("the stored value is not an accelerator's")
        if state.get("sharded"):
            return [
                "saved between two updates, while FSDP held gradients that it had not reduced, which are not stored; "
                "save after an update, or set sync_each_batch=True"
            ]
        return []

    def _parameters(self) -> list[torch.Tensor]:
        """Returns the parameters of all optimizers. A stored gradient goes by its position in this list."""
        parameters: list[torch.Tensor] = []
        for optimizer in self._accelerator._optimizers:
            parameters.extend(optimizers.parameters(optimizer))
        return parameters
