"""What a restore does about the two things on a parameter that no state dict has: `requires_grad` and `grad`.

Freezing layers and then loading is ordinary fine-tuning. So `relight.restore` changes neither, and only reports what
affects an optimizer that it restores. A resume goes on with the same run, so it puts both back.
"""

import itertools
import logging
from typing import NamedTuple

import torch

from relight._base.text import shorten
from relight._state.component_graph import ComponentGraph
from relight._state.findings import Findings
from relight._state.read_back import dense_parts
from relight._state.restore_options import RestoreOptions
from relight._torch import ddp, fsdp1, optimizers

logger = logging.getLogger("relight")

_SAMPLED_GRADIENTS = 8
_SAMPLED_ELEMENTS = 4096


class _Difference(NamedTuple):
    path: str
    parameter: torch.Tensor


def are_zeroed(parameters: list[torch.Tensor]) -> bool:
    """Whether the gradients look as `zero_grad(set_to_none=False)` leaves them. A save can afford only a sample."""
    gradients = (parameter.grad for parameter in reversed(parameters) if parameter.grad is not None)
    samples = []
    for gradient in itertools.islice(gradients, _SAMPLED_GRADIENTS):
        is_ordinary = type(gradient) is torch.Tensor and gradient.layout is torch.strided and gradient.is_contiguous()
        # Reading a value on an accelerator would make the save wait for all the work that is queued there.
        if is_ordinary and gradient.is_cpu and gradient.numel():
            samples.append(gradient.view(-1)[:_SAMPLED_ELEMENTS])
    return bool(samples) and not any(sample.any() for sample in samples)


def gradient_dtype(parameter: torch.Tensor) -> torch.dtype | None:
    """The dtype that a parameter's gradient must have, or None if any will do. Newer torch lets the user choose it."""
    if not parameter.is_leaf:
        return parameter.dtype
    return getattr(parameter, "grad_dtype", parameter.dtype)


class ParameterFlags:
    """Collects from the adapters how the saved run's parameters differed, and settles that once all is loaded."""

    def __init__(self, graph: ComponentGraph, options: RestoreOptions, findings: Findings) -> None:
        self._graph = graph
        self._options = options
        self._findings = findings
        self._differences: dict[int, _Difference] = {}
        self._had_no_gradients: dict[str, torch.optim.Optimizer] = {}
        self._had_gradients: set[int] = set()  # The `id` of each parameter of the other optimizers.

    def was_otherwise_frozen(self, path: str, parameter: torch.Tensor) -> None:
        """Records a parameter whose `requires_grad` was the opposite when it was saved."""
        self._differences.setdefault(id(parameter), _Difference(path, parameter))

    def had_gradients(self, path: str, optimizer: torch.optim.Optimizer, had_any: bool, were_zeroed: bool) -> None:
        """Records whether the saved run kept gradients between steps, and if so whether it had zeroed them."""
        if had_any:
            self._had_gradients.update(map(id, optimizers.parameters(optimizer)))
        # A run that left values in them clears them before its next step, and then the live ones do no harm.
        if were_zeroed or not had_any:
            self._had_no_gradients[path] = optimizer

    def settle_freezing(self) -> None:
        options = self._options
        # Whoever asks for the live settings, or for what fits, has changed the run on purpose.
        restores_flags = options.resuming and options.strict and options.hyperparameters == "stored"
        fixed = self._fixed_by_wrappers() if restores_flags and self._differences else set()
        kept = []
        changed = []
        for path, parameter in self._differences.values():
            if not restores_flags or id(parameter) in fixed:
                kept.append(path)
                continue
            # One that has been trained is only frozen for a while, as a discriminator is, which isn't worth a word.
            if not (parameter.requires_grad and self._has_been_trained(parameter)):
                changed.append(path)
            parameter.requires_grad_(not parameter.requires_grad)
        if kept:
            self._findings.inexact(
                f"requires_grad differs from when the checkpoint was saved, and stays as it is: {shorten(kept, 4)}"
            )
        if changed:  # It is no note, because the run goes on as it was, and the script may be about to do the same.
            logger.warning(
                'Froze or unfroze %s, to be as they were saved. Pass hyperparameters="live" to keep the live flags.',
                shorten(changed, 4),
            )

    def settle_gradients(self) -> None:
        """Deals with the gradients of an interrupted step, for a checkpoint that has none to put in their place."""
        if self._options.resuming:
            self._clear_gradients()
            return
        for path, optimizer in self._had_no_gradients.items():
            gradients = [parameter.grad for parameter in optimizers.parameters(optimizer) if parameter.grad is not None]
            if any(part.any() for gradient in gradients for part in dense_parts(gradient)):
                self._findings.inexact(
                    f"{path}: its parameters hold gradients that the saved run didn't have. Call zero_grad() first"
                )

    def _clear_gradients(self) -> None:
        for parameter in self._graph.with_gradients():
            assert parameter.grad is not None
            # A flat buffer or a captured CUDA graph may depend on the gradient's memory.
            if id(parameter) in self._had_gradients or optimizers.is_view(parameter.grad):
                parameter.grad.detach().zero_()
            else:
                parameter.grad = None

    def _has_been_trained(self, parameter: torch.Tensor) -> bool:
        return any(optimizers.local(optimizer).state.get(parameter) for optimizer in self._graph.optimizers)

    def _fixed_by_wrappers(self) -> set[int]:
        """The `id` of each parameter about which DDP or FSDP1 made up its mind when it was built."""
        fixed: set[int] = set()
        for anatomy in self._graph.modules.values():
            if fsdp1.is_used(anatomy):
                fixed.update(id(parameter) for _, parameter in anatomy.parameters())
            elif ddp.is_used(anatomy):  # It would never average the gradient of a parameter that is frozen now.
                fixed.update(id(parameter) for _, parameter in anatomy.parameters() if not parameter.requires_grad)
        return fixed
