"""The folder that `Accelerator.load_state` reads."""

from collections.abc import Sequence
from typing import Any

from relight._base.tree import Node
from relight._foreign.component_names import dig, numbered
from relight._foreign.export import safetensors
from relight._foreign.export.archive import torch_file, torch_file_in_memory
from relight._foreign.export.conversion import Conversion
from relight._foreign.export.optimizers import for_a_tool
from relight._foreign.export.publisher import Files, Output
from relight._foreign.export.segments import Segment
from relight._foreign.tools.accelerate import GENERATORS
from relight._torch.generators import to_library_states

_PATTERN = (
    r"model(_\d+)?\.safetensors|(pytorch_model|optimizer|scheduler|sampler|dl_state_dict)(_\d+)?\.bin|scaler\.pt"
    r"|(custom_checkpoint|random_states)_\d+\.pkl"
)


def write(job: Conversion) -> Output:
    models = [job.take_model()]
    while f"model_{len(models)}" in job.parts:
        models.append(job.take(f"model_{len(models)}"))
    states = {
        f"{numbered(role, index)}.bin": for_a_tool(state)
        for role in ("optimizer", "scheduler")
        for index, state in enumerate(job.take_series(role))
    }
    job.cast("scaler")
    if "scaler" in job.parts:
        states["scaler.pt"] = job.take("scaler")
    if _is_torchdatas(job.parts.get("loader")):
        loaders = job.take_series("loader")
        states |= {f"{numbered('dl_state_dict', index)}.bin": state for index, state in enumerate(loaders)}
    for name, state in states.items():
        job.check_weights_only(state, name)
    files: dict[str, Sequence[Segment]] = {name: torch_file(state) for name, state in states.items()}
    for name in [name for name in job.parts if name.startswith("custom_") and name[7:].isdecimal()]:
        files[f"custom_checkpoint_{name[7:]}.pkl"] = torch_file(job.take(name))
    files |= _random_states(job)
    # The first model goes last: Accelerate passes over other files that are missing, but not over that one.
    for index, model in reversed(list(enumerate(models))):
        if _suits_safetensors(model):
            files[f"{numbered('model', index)}.safetensors"] = safetensors.weights_file(model, {})
        else:
            files[f"{numbered('pytorch_model', index)}.bin"] = torch_file(model)
    job.leave("generators", advice=' (rename={"custom_0": NAME} makes one a registered object)')
    return Files(files, _PATTERN)


def _suits_safetensors(model: Any) -> bool:
    """Tied weights go in a pickle, which keeps every name and so loads whether or not the live model ties them."""
    is_dense = isinstance(model, dict) and all(safetensors.can_hold(name, value) for name, value in model.items())
    return is_dense and len(set(model.values())) == len(model)


def _is_torchdatas(loader: Any) -> bool:
    state = loader.state if isinstance(loader, Node) else loader
    return isinstance(state, dict) and "_iterator_finished" in state


def _random_states(job: Conversion) -> dict[str, Sequence[Segment]]:
    """Rank 0's file is written even if it is empty, since the format is recognised by it."""
    extra = job.parts.get("extra")
    is_accumulation = isinstance(extra, dict) and list(extra) == ["step"] and type(dig(extra, "step")) is int
    common = job.take("extra") if is_accumulation else {}
    files: dict[str, Sequence[Segment]] = {}
    for rank in range(job.source.world_size or 1):
        states = to_library_states(job.source.generators(rank) or {})
        if states or not rank:
            theirs = {GENERATORS[name]: state for name, state in states.items()}
            files[f"random_states_{rank}.pkl"] = torch_file_in_memory(common | theirs)
    return files
