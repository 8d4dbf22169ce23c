"""Finds the parameter groups that a run added as it went, which a fresh script's optimizer doesn't have yet."""

from typing import Any

import torch

from relight._state.adapter_interface import Planner
from relight._torch import optimizers

Group = dict[str, Any]  # An entry of `param_groups`.


def find(
    optimizer: torch.optim.Optimizer, stored_groups: list[Group], owner: str | None, planner: Planner
) -> list[Group]:
    """New groups over the live parameters, for the stored groups that come after the live ones.

    `owner` is the path of the module whose keys name the stored parameters, if there is one.
    """
    surplus = stored_groups[len(optimizer.param_groups) :]
    if not surplus:
        return []
    planner.findings.advise(
        f"The stored optimizer has {len(stored_groups)} parameter groups, and the live one "
        f"{len(optimizer.param_groups)}. If the run added some, call add_param_group likewise before restoring."
    )
    # Whoever asks only for what fits may have left a group out on purpose. ZeRO and FSDP1 lay out their own.
    if not planner.options.strict or optimizers.local(optimizer) is not optimizer or planner.graph.segments:
        return []
    held = set(map(id, optimizers.parameters(optimizer)))
    renames = planner.stored.renames
    by_path = {renames.stored_path(f"{path}/{key}"): value for (path, key), value in planner.graph.parameters()}
    added = []
    for stored in surplus:
        keys = [key for key in stored["params"] if isinstance(key, str)]
        found = [by_path.get(f"{owner}/{key}", by_path.get(key)) for key in keys]
        parameters = [parameter for parameter in found if parameter is not None]
        if not parameters or not held.isdisjoint(map(id, parameters)):
            break
        group = optimizer.defaults | {"params": parameters}
        if "param_names" in optimizer.param_groups[0]:
            names = dict(zip(stored["params"], stored.get("param_names", ()), strict=False))
            group["param_names"] = [
                names.get(key, key) for key, value in zip(keys, found, strict=True) if value is not None
            ]
        added.append(group)
    return added
