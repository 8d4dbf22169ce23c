"""Makes the components of one DeepSpeed save: the model, the optimizer, the scheduler and the client's state."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from relight._base.errors import UnsupportedFormatError
from relight._base.text import shorten
from relight._base.tree import empty_like
from relight._foreign.component_names import dig, renamed
from relight._foreign.files.file_metadata import FileMetadata
from relight._foreign.files.widener import Widener
from relight._foreign.limits import checked_shape, damaged, parsing
from relight._foreign.pickles.plain_tree import unwrapped
from relight._foreign.run_folders import read_pointer
from relight._foreign.source import Arrangement, ForeignSource
from relight._foreign.tools.deepspeed.optimizer import UnplacedStateError, ZeroOptimizer
from relight._foreign.tools.deepspeed.partitions import as_vectors, join_dealt_group
from relight._foreign.tools.deepspeed.rank_files import RankFiles, is_save
from relight._foreign.tools.deepspeed.stage_zero import UnnamedMasterError, name_masters
from relight._source.source import Source
from relight._source.stored_tensors import StoredTensor
from relight._storage import Entry, Folder

# The keys of a model file that say how it was laid out, or that become the step and the config.
_BOOKKEEPING = {
    "buffer_names",
    "checkpoint_parallel_dimensions",
    "dp_world_size",
    "ds_config",
    "ds_version",
    "frozen_param_fragments",
    "frozen_param_shapes",
    "global_steps",
    "mp_world_size",
    "param_shapes",
    "shared_params",
    "sparse_tensor_module_names",
}
# Our names for DeepSpeed's parts of a model file. It stores None for one that the run didn't have.
_COMPONENTS = {
    "module": "model",
    "optimizer": "optimizer",
    "lr_scheduler": "scheduler",
    "data_sampler": "data_sampler",
    "random_ltd": "random_ltd",
}


class Save(NamedTuple):
    """What one call of `save_checkpoint` wrote."""

    arrangement: Arrangement
    files: list[FileMetadata]


def open_folder(folder: Folder, entries: Mapping[str, Entry]) -> Source | None:
    """Opens a tag folder, such as `global_step100`, or returns None if DeepSpeed didn't write it."""
    if not is_save(entries):
        return None
    arrangement, files = _read_save(folder, entries)
    # Under DeepSpeed's own keys there are only placeholders and flat vectors, so `load` gives the components.
    return ForeignSource(folder.location, arrangement, arrangement.parts, files, folder)


def read_inner_save(folder: Folder, entries: Mapping[str, Entry]) -> Save | None:
    """Reads the save that the file `latest` names, which Trainer and Accelerate put beside their own files."""
    tag = read_pointer(folder, entries, "latest")
    if tag is None:
        return None
    inner = folder.child(tag).entries() if tag in entries else {}
    if not is_save(inner):
        raise damaged(folder.location, f"its file latest names {tag!r}, where DeepSpeed's files are missing")
    return _read_save(folder.child(tag), inner)


def refuse_placeholders(path: str, stored: dict[Any, Any]) -> None:
    """Raises if a file that is opened by itself is a model file of stage 3, which only seems to hold weights."""
    groups = stored.get("param_shapes")
    if not isinstance(groups, list) or "module" not in stored:
        return
    for group in groups:
        for name, size in group.items() if isinstance(group, dict) else ():
            if size != (0,) and _is_placeholder(dig(stored, "module", name)):
                raise UnsupportedFormatError(
                    f"{path} is one rank's model file of DeepSpeed's ZeRO stage 3, which has only empty placeholders "
                    "for the weights. Give the path of the folder that holds the files of all the ranks."
                )


def _read_save(folder: Folder, entries: Mapping[str, Entry]) -> Save:
    files = RankFiles(folder, entries)
    notes: list[str] = []
    with parsing(folder.location):
        model_file = files.models[0].value
        parts = {key: value for key, value in model_file.items() if key not in _BOOKKEEPING}
        if files.optimizers:
            parts |= _joined_parts(files, notes)
        elif dig(model_file, "optimizer", "optimizer_state_dict") is not None:
            parts |= _mixed_precision_parts(model_file, notes)
        arrangement = Arrangement(
            "deepspeed",
            renamed(parts, _COMPONENTS),
            step=model_file["global_steps"],
            epoch=model_file.get("epoch"),
            config=model_file.get("ds_config"),
            notes=notes,
        )
    return Save(arrangement, files.models + files.repeats + files.optimizers)


def _joined_parts(files: RankFiles, notes: list[str]) -> dict[str, Any]:
    """Returns the parts that ZeRO spreads over the ranks, under DeepSpeed's keys. What is left out goes in `notes`."""
    model_files = [file.value for file in files.models]
    zero = ZeroOptimizer(model_files[0], [file.value["optimizer_state_dict"] for file in files.optimizers])
    masters = zero.master_weights()
    if zero.is_stage_3:
        model = _whole_model(model_files[0], masters | _frozen_weights(model_files))
        _drop_placeholders(model, model_files[0], notes)
    else:
        model = _whole_model(model_files[0], masters)
    parts: dict[str, Any] = {"module": _in_masters_dtype(model, masters)}
    try:
        parts["optimizer"] = zero.state_dict()
    except UnplacedStateError as error:
        notes.append(f"The optimizer is left out, since its state {error} can't be split by parameter.")
    if scaler := zero.loss_scaler():
        parts["loss_scaler"] = scaler
    return parts


def _mixed_precision_parts(model_file: dict[str, Any], notes: list[str]) -> dict[str, Any]:
    """Returns the parts of stage 0 that its wrapper for 16-bit training holds, under DeepSpeed's keys."""
    try:
        masters = name_masters(model_file)
    except (UnnamedMasterError, UnplacedStateError):
        notes.append(
            "The master weights can't be paired with the model's, which are therefore the 16-bit ones. The optimizer "
            "is as DeepSpeed stored it."
        )
        return {}
    if masters.alike:
        notes.append(
            "Stage 0 doesn't name its master weights and moments. Those of these weights, whose 16-bit values are "
            f"alike, are taken to be in the model's order: {shorten(masters.alike)}."
        )
    model = _whole_model(model_file, masters.weights)
    parts = {"module": _in_masters_dtype(model, masters.weights), "optimizer": masters.optimizer}
    wrapper = model_file["optimizer"]
    if wrapper.get("dynamic_loss_scale"):
        parts["loss_scaler"] = {key: value for key, value in wrapper.items() if isinstance(value, int | float)}
    return parts


def _in_masters_dtype(model: dict[str, Any], masters: Mapping[str, StoredTensor]) -> dict[str, Any]:
    """Widens frozen weights and buffers, which have no float32 master. A model of mixed dtypes fits no live one."""
    if any(weight.dtype != torch.float32 for weight in masters.values()):
        return model
    widener = Widener()
    widened: dict[str, Any] = empty_like(model)
    widened.update({name: widener.widened(value) for name, value in model.items()})
    return widened


def _frozen_weights(model_files: Sequence[dict[str, Any]]) -> dict[str, StoredTensor]:
    """Joins the parameters of stage 3 that no optimizer has, of which each rank's model file holds a share."""
    weights: dict[str, StoredTensor] = {}
    for name, size in (model_files[0].get("frozen_param_shapes") or {}).items():
        shape = checked_shape(size)
        shares = [unwrapped(file["frozen_param_fragments"][name]) for file in model_files]
        if shares[0].shape == shape:  # It wasn't split, or rank 0's share is all of it.
            weights[name] = shares[0]
            continue
        vectors = as_vectors(shares)
        if vectors is None:
            raise ValueError(f"the shares of {name} aren't flat vectors")
        weights |= join_dealt_group({name: shape}, vectors)
    return weights


def _whole_model(model_file: dict[str, Any], weights: Mapping[str, StoredTensor]) -> dict[str, Any]:
    """Returns the module's state dict with `weights` in place of its own, under every name that each of them has."""
    module = model_file["module"]
    owners = dict(model_file.get("shared_params") or {})
    # Stage 0 and older versions don't list tied weights, but their names are still one tensor in the file.
    names_by_tensor = {id(module[name]): name for name in weights if name in module}
    model: dict[str, Any] = empty_like(module)
    for name, value in module.items():
        owner = name
        if name not in weights and name in owners:
            owner = owners[name]
        elif name not in weights and not _is_placeholder(value):
            owner = names_by_tensor.get(id(value), name)
        model[name] = weights.get(owner, value)
    # A hook may have kept a trained parameter out of the state dict, or renamed it there.
    model.update({name: weight for name, weight in weights.items() if name not in model})
    return model


def _drop_placeholders(model: dict[str, Any], model_file: dict[str, Any], notes: list[str]) -> None:
    """Removes the parameters whose values weren't saved, so that none is taken for an empty tensor."""
    known = {*model_file["buffer_names"], *(model_file.get("frozen_param_shapes") or ())}
    unsaved = [name for name, value in model.items() if name not in known and _is_placeholder(value)]
    for name in unsaved:
        del model[name]
    if unsaved:
        notes.append(f"DeepSpeed saved no values for these, which were in no optimizer: {shorten(unsaved)}.")


def _is_placeholder(value: Any) -> bool:
    value = unwrapped(value)
    return isinstance(value, StoredTensor) and value.shape == (0,)
