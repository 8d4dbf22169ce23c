"""Publications: how a model's own library would save it, as plain data that needs no such library to follow."""

from collections.abc import Mapping
from typing import Annotated

import msgspec
import zstandard
from msgspec import Meta, Struct

from relight._base.errors import CorruptCheckpointError
from relight._source.recipes import Recipe
from relight._source.side_files import MAX_SIZE, problem_with_names


class Publication(Struct, frozen=True, omit_defaults=True):
    """What `save_pretrained` makes of one component. It is stored, so the names of its fields are part of the format.

    Attributes:
        stem: The name of the file of weights, less its ending.
        folder: For a part of a pipeline, the folder that it has inside the pipeline's.
        kept: The stored keys that are published as they are, or None for all.
        made: The other published tensors.
        dropped: The stored keys that the library leaves out. Each has the key that it is tied to, if any.
        metadata: The strings in the header of the file of weights.
        files: The texts of the files that the library writes beside the weights, such as `config.json`.
        notes: What to tell whoever exports it.
    """

    stem: Annotated[str, Meta(pattern=r"\A[a-z_]{1,64}\Z")] = "model"
    folder: str | None = None
    kept: list[str] | None = None
    made: dict[str, Recipe] = {}
    dropped: dict[str, str | None] = {}
    metadata: dict[str, str] = {}
    files: dict[str, str] = {}
    notes: list[str] = []

    def __post_init__(self) -> None:
        folders = [] if self.folder is None else [self.folder]
        if problem := problem_with_names(self.files) or problem_with_names(folders):
            raise ValueError(problem)


def encode_publications(publications: Mapping[str, Publication]) -> bytes:
    """Encodes the publications of a checkpoint's components. A mixture of experts has thousands of like recipes."""
    return zstandard.compress(msgspec.json.encode(publications), 1)


def decode_publications(data: bytes, path: str) -> dict[str, Publication]:
    try:
        text = zstandard.ZstdDecompressor().stream_reader(data).read(MAX_SIZE)
        return msgspec.json.decode(text, type=dict[str, Publication])
    except (zstandard.ZstdError, msgspec.DecodeError, RecursionError) as error:
        raise CorruptCheckpointError(f"{path} has a malformed record of how to publish it ({error}).") from None
