"""Writes the folder that `Accelerator.load_state` reads."""

from collections.abc import Sequence
from typing import Any

from relight._base.tree import Node
from relight._foreign.component_names import dig, numbered
from relight._foreign.export import safetensors
from relight._foreign.export.archive import torch_file, torch_file_in_memory
from relight._foreign.export.conversion import Conversion
from relight._foreign.export.optimizers import for_a_tool
from relight._foreign.export.publisher import FolderOutput, Output
from relight._foreign.export.segments import Segment
from relight._foreign.tools.accelerate import GENERATORS
from relight._torch.generators import to_library_states

_FILE_NAMES = (
    r"model(_\d+)?\.safetensors|(pytorch_model|optimizer|scheduler|sampler|dl_state_dict)(_\d+)?\.bin|scaler\.pt"
    r"|(custom_checkpoint|random_states)_\d+\.pkl"
)


def write(conversion: Conversion) -> Output:
    models = [conversion.take_model()]
    while numbered("model", len(models)) in conversion.parts:
        models.append(conversion.take(numbered("model", len(models))))

    files: dict[str, Sequence[Segment]] = {}
    for name, state in _training_states(conversion).items():
        conversion.check_weights_only(state, name)
        files[name] = torch_file(state)
    for name in list(conversion.parts):
        number = name.removeprefix("custom_")
        if name.startswith("custom_") and number.isdecimal():
            files[f"custom_checkpoint_{number}.pkl"] = torch_file(conversion.take(name))
    files |= _random_states(conversion)
    # The first model goes last: Accelerate passes over other files that are missing, but not over that one.
    for index, model in reversed(list(enumerate(models))):
        if _suits_safetensors(model):
            files[f"{numbered('model', index)}.safetensors"] = safetensors.weights_file(model, {})
        else:
            files[f"{numbered('pytorch_model', index)}.bin"] = torch_file(model)
    conversion.report_left_out(["generators"], advice=' (rename={"custom_0": NAME} makes one a registered object)')
    return FolderOutput(files, _FILE_NAMES)


def _training_states(conversion: Conversion) -> dict[str, Any]:
    """Takes the optimizers, the schedulers, the scaler and the loaders, and returns them by the name of their file."""
    states = {}
    for role in ("optimizer", "scheduler"):
        for index, state in enumerate(conversion.take_series(role)):
            states[f"{numbered(role, index)}.bin"] = for_a_tool(state)
    conversion.assign_role("scaler")
    if "scaler" in conversion.parts:
        states["scaler.pt"] = conversion.take("scaler")
    if _is_torchdata_loader(conversion.parts.get("loader")):
        for index, state in enumerate(conversion.take_series("loader")):
            states[f"{numbered('dl_state_dict', index)}.bin"] = state
    return states


def _suits_safetensors(model: Any) -> bool:
    """Whether a model has only dense tensors, none of which are tied.

    Tied weights go in a pickle, which keeps every name and so loads whether or not the live model ties them.
    """
    is_dense = isinstance(model, dict) and all(safetensors.can_hold(name, value) for name, value in model.items())
    return is_dense and len(set(model.values())) == len(model)


def _is_torchdata_loader(loader: Any) -> bool:
    """Whether this is the state of a `StatefulDataLoader`, the only loader whose state Accelerate can load."""
    state = loader.state if isinstance(loader, Node) else loader
    return isinstance(state, dict) and "_iterator_finished" in state


def _random_states(conversion: Conversion) -> dict[str, Sequence[Segment]]:
    """Returns the files that hold each rank's generators, and Accelerate's count of accumulation steps."""
    extra = conversion.parts.get("extra")
    is_accumulation = isinstance(extra, dict) and list(extra) == ["step"] and type(dig(extra, "step")) is int
    common = conversion.take("extra") if is_accumulation else {}
    files: dict[str, Sequence[Segment]] = {}
    for rank in range(conversion.source.world_size or 1):
        states = to_library_states(conversion.source.generators(rank) or {})
        # Rank 0's file is written even if it is empty, since the format is recognised by it.
        if states or rank == 0:
            renamed = {GENERATORS[name]: state for name, state in states.items()}
            files[f"random_states_{rank}.pkl"] = torch_file_in_memory(common | renamed)
    return files
