"""The files that make `checkpoint-N` open with `from_pretrained`."""

import copy
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save

from relight._native import checked_reads, schema
from relight._native.commits import Commit

INDEX = "model.safetensors.index.json"
_COMPONENT = "model/"


def has_adapters(model: Any) -> bool:
    """Whether `save_pretrained` saves only adapters: those of a PEFT model, or those that `add_adapter` has added."""
    return bool(getattr(model, "peft_config", None)) and hasattr(model, "save_pretrained")


def configs(model: Any) -> dict[str, bytes]:
    """What `save_pretrained` writes besides the weights."""

    def write(folder: str) -> None:
        if has_adapters(model):
            for name, config in model.peft_config.items():
                config = copy.copy(config)
                config.inference_mode = True
                config.save_pretrained(folder if name == "default" else os.path.join(folder, name))
        elif isinstance(model, PreTrainedModel):
            _write_configs(model, folder)

    return _written_by(write)


def tokenizer(trainer: Any) -> dict[str, bytes]:
    """The files of the tokenizer or processor that Trainer saves with a model, if there is one."""
    processor = trainer.processing_class
    if processor is None:
        processor = getattr(trainer.data_collator, "tokenizer", None)
    return {} if processor is None else _written_by(processor.save_pretrained)


def adapters(model: Any) -> dict[str, bytes]:
    """The adapters' files, as PEFT writes them."""
    return _written_by(model.save_pretrained)


def index(commit: Commit) -> dict[str, bytes]:
    """An index that points `from_pretrained` at our data files. There is none if they are compressed or sharded."""
    if schema.COMPRESSION in commit.root.features:
        return {}
    files: dict[str, str] = {}
    sizes = {}
    for writer in sorted(commit.root.indexes):
        for file in checked_reads.read_index(commit, writer).files:
            for chunk in schema.parse(file.chunks, list[schema.Chunk], file.name):
                if chunk.tensor.startswith(_COMPONENT):
                    if chunk.box is not None:
                        return {}
                    files.setdefault(chunk.tensor.removeprefix(_COMPONENT), file.name)
                    sizes[file.name] = file.size
    return {INDEX: as_json({"metadata": {"total_size": sum(sizes.values())}, "weight_map": files})}


def as_json(value: Any) -> bytes:
    """JSON as Hugging Face's libraries write it."""
    return json.dumps(value, indent=2, sort_keys=True).encode() + b"\n"


def _write_configs(model: Any, folder: str) -> None:
    config = copy.deepcopy(model.config)
    config.dtype = str(model.dtype).removeprefix("torch.")
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    if model.is_remote_code():
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def _written_by(write: Callable[[str], object]) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory(prefix="relight-") as folder:
        write(folder)
        paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
