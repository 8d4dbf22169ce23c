"""The evidence that a module's node carries besides its state dict, and the checks that a restore makes with it."""

from collections.abc import Collection
from typing import Any

import torch

from relight._base.text import shorten
from relight._base.tree import Node, PerRank
from relight._base.tree_codec import refuse
from relight._state import fingerprints
from relight._state.adapter_interface import Planner
from relight._state.stored_state import ABSENT
from relight._torch import ddp, fsdp1, generators, optimizers
from relight._torch.wrappers import Anatomy


def refuse_clashing_stages(anatomy: Anatomy, path: str) -> None:
    """Stages are checked when they are put together, but may have changed since."""
    if clashes := anatomy.clashing_keys():
        advice = "Give each stage the keys that it has in the whole model."
        refuse(path, f"made of stages that each have their own {shorten(clashes, 4)}", advice)


def compare_freezing(
    anatomy: Anatomy, stored_keys: Collection[Any], info: dict[str, Any], path: str, planner: Planner
) -> None:
    """Tells a resume which parameters were frozen otherwise when they were saved."""
    stored_frozen = info.get("frozen")
    if not planner.options.resuming or not isinstance(stored_frozen, list):
        return
    if not stored_frozen and not anatomy.frozen():
        return
    frozen = {key for key in stored_frozen if isinstance(key, str)}
    for key, parameter in anatomy.parameters():
        stored_key = planner.stored.renames.module_key(path, key)
        can_train = parameter.is_floating_point() or parameter.is_complex()
        is_known = stored_key in stored_keys or stored_key in frozen
        if is_known and can_train and parameter.requires_grad == (stored_key in frozen):
            planner.flags.was_otherwise_frozen(f"{path}/{key}", parameter)


def check_base(left_out: list[Any], info: dict[str, Any], path: str, planner: Planner) -> None:
    """Compares the live weights that `relight.trainable` left out of the checkpoint with their fingerprint."""
    expected = info.get("base")
    if expected is None or not planner.options.resuming or planner.stored.rank is None:
        return

    def check() -> None:
        if fingerprints.fingerprint(left_out) != expected:
            planner.findings.inexact(
                f"{path}: its frozen weights, which aren't in the checkpoint, differ from those that it was trained "
                "with. Load the same base model before resume()"
            )

    planner.afterwards(check)


def check_replicas(anatomy: Anatomy, info: dict[str, Any], path: str, planner: Planner) -> None:
    """Reports parameters that DDP takes to be equal on all ranks, but that the ranks saved with different values."""
    checkpoint = planner.stored
    if info.get("ddp") or checkpoint.rank is None or (checkpoint.source.world_size or 1) == 1:
        return
    replicas = {id(parameter) for parameter, _ in ddp.replicas(anatomy)}
    if not replicas:
        return
    stored = checkpoint.find(checkpoint.renames.component(path), as_outsider=True)
    entries = stored.state if isinstance(stored, Node) else stored
    if not isinstance(entries, dict):
        return
    differing = [
        key
        for key, parameter in anatomy.parameters()
        if id(parameter) in replicas
        and isinstance(entries.get(checkpoint.renames.module_key(path, key), ABSENT), PerRank)
    ]
    if differing:
        planner.findings.mismatch(
            path,
            f"DDP needs equal parameters on every rank, but the ranks saved different {shorten(differing, 4)}. "
            "Restore into the model before wrapping it, and DDP then takes rank 0's",
        )


def check_recurrent_dropout(anatomy: Anatomy, path: str, planner: Planner) -> None:
    """Reports the recurrent layers whose dropout draws from a generator that can't be stored."""
    if not planner.options.rng:
        return
    layers = [(prefix, module) for prefix, module in anatomy.modules if isinstance(module, torch.nn.RNNBase)]

    def check() -> None:  # It comes last, since the restore may give a layer on `meta` its device.
        names = [prefix[:-1] or "the root module" for prefix, layer in layers if generators.has_hidden_generator(layer)]
        if names:
            planner.findings.inexact(
                f"{path}: cuDNN keeps the state of the dropout in {shorten(names, 4)} to itself, so the masks differ "
                "from here on. For an exact resume, stack single layers with nn.Dropout between them"
            )

    if layers:
        planner.afterwards(check)


def check_parameters_stay(anatomy: Anatomy, path: str, planner: Planner) -> None:
    """Reports the parameters that a module's own loading replaces, while an optimizer goes on with the old ones."""
    before = dict(anatomy.parameters())
    graph = planner.graph
    findings = planner.findings

    def check() -> None:
        trained = {id(parameter) for optimizer in graph.optimizers for parameter in optimizers.parameters(optimizer)}
        replaced = trained - {id(parameter) for parameter in anatomy.root.parameters()}
        keys = [key for key, parameter in before.items() if id(parameter) in replaced]
        if keys:
            findings.inexact(
                f"{path}: its own loading replaced {shorten(keys, 4)}, which the optimizer therefore no longer "
                "trains. Restore the model, then build the optimizer, and restore that alone"
            )

    planner.afterwards(check)


def report_skipped_code(anatomy: Anatomy, path: str, planner: Planner) -> None:
    """Reports the hooks and overrides that a restore under FSDP1 doesn't run, since they expect whole tensors."""
    modules = dict(anatomy.modules)
    prefixes = [prefix for prefix in fsdp1.with_skipped_code(anatomy) if not _is_unsaved_metric(modules.get(prefix))]
    if prefixes:
        names = shorten([prefix[:-1] or "the root module" for prefix in prefixes], 4)
        planner.findings.inexact(f"{path}: under FSDP1, the state dict hooks and overrides of {names} are not run")


def _is_unsaved_metric(module: Any) -> bool:
    """Whether it is one of torchmetrics', whose overrides do nothing unless it has been made persistent."""
    return type(module).__module__.startswith("torchmetrics.") and not any(vars(module).get("_persistent", {}).values())


def report_left_on_meta(tensors: dict[str, torch.Tensor], exempt: Collection[str], path: str, planner: Planner) -> None:
    """Reports the parameters and buffers that still have no memory after a module's own code has loaded it."""
    reported = set(planner.findings.missing)
    for key, tensor in tensors.items():
        if tensor.is_meta and key not in exempt and f"{path}/{key}" not in reported:
            reason = "is still on the meta device after the module's own loading: call to_empty() before restoring"
            planner.findings.unfilled(f"{path}/{key}", reason)
