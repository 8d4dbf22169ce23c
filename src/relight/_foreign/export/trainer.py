"""Writes the `checkpoint-N` folder that Hugging Face's Trainer resumes from."""

import json
from collections.abc import Sequence
from typing import Any

from relight._base.errors import UnsupportedFormatError
from relight._foreign.export import published, safetensors
from relight._foreign.export.archive import torch_file, torch_file_in_memory
from relight._foreign.export.conversion import STEP, Conversion, Required
from relight._foreign.export.optimizers import for_a_tool
from relight._foreign.export.publisher import FolderOutput, Output
from relight._foreign.export.segments import Segment
from relight._foreign.tools.trainer import FILES, GENERATORS, STATE
from relight._source.publications import Publication
from relight._torch.generators import to_library_states

_ADAPTER = "adapter_model"
_FILE_NAMES = (
    r"(model|adapter_model)(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?|pytorch_model\.bin"
    r"|(optimizer|scheduler|scaler)\.pt|rng_state(_\d+)?\.pth|trainer_state\.json"
)


def write(conversion: Conversion) -> Output:
    files = _model_files(conversion)
    for role, name in FILES.items():
        conversion.assign_role(role)
        if role in conversion.parts:
            state = for_a_tool(conversion.take(role))
            conversion.check_weights_only(state, name)
            files[name] = torch_file(state)
    if (FILES["optimizer"] in files) != (FILES["scheduler"] in files):
        conversion.notes.append("Trainer loads an optimizer and a scheduler only together, so it will take neither.")
    generator_files = _generator_files(conversion)
    files |= generator_files
    files[STATE] = [published.json_file(_trainer_state(conversion))]  # It goes last, as in Trainer's own saves.
    held = ["step", "epoch", "metrics"]
    if generator_files:
        held.append("generators")
    if published.holds_config(conversion):
        held.append("config")
    conversion.report_left_out(held)
    return FolderOutput(files, _FILE_NAMES)


def _model_files(conversion: Conversion) -> dict[str, Sequence[Segment]]:
    """Trainer gives a model's file to `load_state_dict`, so it has the live keys. PEFT reads an adapter's itself."""
    weights = conversion.take_model()
    publication = conversion.publications.get("model", Publication())
    suits_safetensors = all(safetensors.can_hold(name, value) for name, value in weights.items())
    if not suits_safetensors:
        published.add_configs(conversion, publication, ())
        return {"pytorch_model.bin": torch_file(weights)}
    published.add_configs(conversion, publication, weights.values())
    is_adapter = "adapter_config.json" in conversion.side_files
    if not is_adapter:
        return {"model.safetensors": safetensors.weights_file(weights, {})}
    if publication.stem != _ADAPTER:
        raise UnsupportedFormatError(
            f"{conversion.source.path} doesn't record how PEFT saves its adapter, so nothing was written. "
            + " ".join(publication.notes)
        )
    if publication.kept is not None:
        weights = published.published_tensors(weights, publication, conversion)
    return {f"{_ADAPTER}.safetensors": safetensors.weights_file(weights, {})}


def _trainer_state(conversion: Conversion) -> dict[str, Any]:
    """Returns the state that `attach` or Trainer has stored, or for any other run the least that Trainer needs."""
    conversion.require(step=Required(conversion.step, STEP))
    state = conversion.take("trainer_state")
    if isinstance(state, dict) and list(state) == ["json"]:
        state = json.loads(state["json"])
        conversion.parts.pop("progress", None)  # Trainer works that out from the step.
        conversion.parts.pop("evaluation", None)  # Trainer makes its evaluation loaders anew.
        callbacks = conversion.take("callbacks") or {}
        lost = [name for name, each in callbacks.items() if "state_dict" in each]
        conversion.note("Left out, since Trainer doesn't restore the state_dict of callbacks", lost)
    if not isinstance(state, dict):
        conversion.notes.append(
            "The run is not a Trainer's. Trainer will log, evaluate and save every 500 steps, unless you set "
            f"logging_steps, eval_steps and save_steps in {STATE}."
        )
        state = {"epoch": conversion.epoch or 0, "stateful_callbacks": {"TrainerControl": {}}}
    return state | {"global_step": conversion.step}


def _generator_files(conversion: Conversion) -> dict[str, Sequence[Segment]]:
    ranks = conversion.source.world_size or 1
    files: dict[str, Sequence[Segment]] = {}
    for rank in range(ranks):
        states = to_library_states(conversion.source.generators(rank) or {})
        if not states.keys() >= {"python", "numpy", "torch"}:  # Trainer fails on a file that lacks one of these.
            return {}
        if ranks == 1 and states.get("cuda"):  # On one process, it takes one device's state and not a list.
            states["cuda"] = states["cuda"][0]
        renamed = {GENERATORS.get(name, name): state for name, state in states.items()}
        files[f"rng_state_{rank}.pth" if ranks > 1 else "rng_state.pth"] = torch_file_in_memory(renamed)
    return files
