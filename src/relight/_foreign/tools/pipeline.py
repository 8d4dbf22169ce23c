"""Opens a diffusers pipeline: a folder with a Hugging Face folder for each of its parts, such as `unet` and `vae`."""

from collections.abc import Mapping

from relight._base.errors import UnsupportedFormatError
from relight._base.text import shorten
from relight._foreign.files.file_kinds import read_json
from relight._foreign.files.file_metadata import FileMetadata
from relight._foreign.limits import parsing
from relight._foreign.source import Arrangement, ForeignSource
from relight._foreign.tools import pretrained
from relight._source.source import Source
from relight._storage import Entry, Folder

PIPELINE_INDEX = "model_index.json"


def open_folder(folder: Folder, entries: Mapping[str, Entry]) -> Source | None:
    """Opens each part that has weights as a component, or returns None if the folder is no pipeline."""
    if PIPELINE_INDEX not in entries:
        return None
    index = read_json(folder, PIPELINE_INDEX)
    with parsing(folder.path_of(PIPELINE_INDEX)):
        parts = [name for name, entry in index.items() if not name.startswith("_") and _is_part(entry)]
    configs = {"model_index": index}
    files: dict[str, FileMetadata] = {}
    lacking = []
    for part in parts:
        if part not in entries:
            lacking.append(part)
            continue
        child = folder.child(part)
        inner = child.entries()
        name = pretrained.weights_name(child, inner)
        if name is not None:
            files[part] = pretrained.read_weights(child, inner, name)
            configs[part] = pretrained.read_config(child, inner)
        elif "config.json" in inner:  # Schedulers and tokenizers have no weights, and name their configs otherwise.
            lacking.append(part)
    if not files:
        raise UnsupportedFormatError(f"{folder} is a pipeline, but none of its parts has weights. Download it again.")
    formats = {pretrained.format_of(file) for file in files.values()}
    arrangement = Arrangement(
        "safetensors" if "safetensors" in formats else "torch",
        {part: pretrained.with_ties(file.value) for part, file in files.items()},
        config=configs,
        unfinished=f"{PIPELINE_INDEX} lists {shorten(lacking)}, whose files are missing" if lacking else None,
    )
    contents = {part: pretrained.as_loaded(file.value) for part, file in files.items()}
    return ForeignSource(folder.location, arrangement, contents, list(files.values()), folder)


def _is_part(entry: object) -> bool:
    """A part is listed as its library and its class, which are both null if the pipeline does without it."""
    return isinstance(entry, list) and len(entry) == 2 and isinstance(entry[1], str)
