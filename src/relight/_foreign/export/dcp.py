"""Writes a `torch.distributed.checkpoint` folder: one data file with a chunk for each tensor, and the index."""

import functools
import itertools
from collections.abc import Collection, Iterator
from typing import Any

import torch

from relight._base.boxes import Shape
from relight._base.errors import UnsupportedFormatError
from relight._base.tree import Node
from relight._foreign.export.archive import torch_file
from relight._foreign.export.conversion import Conversion
from relight._foreign.export.handwritten import tree_of
from relight._foreign.export.pickler import Call, NewInstance, dumps, layout_named
from relight._foreign.export.publisher import FolderOutput, Output, Switch
from relight._foreign.export.segments import TENSOR_ALIGNMENT, Segment, total_size
from relight._foreign.source import KeyPath
from relight._foreign.tools.dcp import METADATA
from relight._source.stored_tensors import StoredTensor

_RECORDS = "torch.distributed.checkpoint.metadata"
_PLACE = "torch.distributed.checkpoint.filesystem._StorageInfo"
_STRIDED = layout_named("strided")
_CONTIGUOUS = Call(f"{_RECORDS}._MEM_FORMAT_ENCODING", (0,))
_FILE_NAMES = r"\.metadata|__\d+_\d+\.distcp"


def write(conversion: Conversion) -> Output:
    tree = tree_of(conversion, "names")
    if not isinstance(tree, dict):
        tree = {"extra": tree}
    data: list[Segment] = []
    position = 0
    paths: dict[str, KeyPath] = {}
    entries: dict[str, NewInstance] = {}
    spans: dict[NewInstance, dict[str, int]] = {}
    stringified: list[str] = []
    for path, value in _values_by_path(tree, (), stringified):
        key = ".".join(map(str, path))
        if key in paths:
            raise UnsupportedFormatError(
                f"Two values of {conversion.source.path} would both be {key} in DCP. Rename one."
            )
        paths[key] = path
        entries[key], index = _entry_and_index(key, value)
        archive = torch_file(value)  # DCP stores each value as a `torch.save` file of its own.
        size = total_size(archive)
        spans[index] = {"offset": position, "length": size}
        padding = -size % TENSOR_ALIGNMENT
        data += [*archive, bytes(padding)]
        position += size + padding
    conversion.note("DCP's keys are strings, so they became strings in", stringified)

    def avoiding(taken: Collection[str]) -> FolderOutput:
        names = (f"__0_{number}.distcp" for number in itertools.count())
        name = next(name for name in names if name not in taken)
        places = {index: NewInstance(_PLACE, {"relative_path": name, **span}) for index, span in spans.items()}
        # With no `storage_meta`, the oldest releases read it too.
        metadata = _record("Metadata", state_dict_metadata=entries, planner_data=paths, storage_data=places)
        files: dict[str, list[Segment]] = {name: data, METADATA: [dumps(metadata).data]}
        return FolderOutput(files, _FILE_NAMES, switch=Switch(METADATA, [METADATA], avoiding))

    return avoiding(())


def _values_by_path(value: Any, path: KeyPath, stringified: list[str]) -> Iterator[tuple[KeyPath, Any]]:
    """Yields a tree's values with their paths, flattened as DCP does it, since a load asks for these very keys.

    An empty dict, which DCP would drop, stays a value. The paths of dicts whose keys lose their type are added to
    `stringified`.
    """
    is_top_level = not path
    if isinstance(value, dict) and (value or is_top_level):
        # An optimizer's positions and a scheduler's milestones are numbers again when relight reads them.
        keys_come_back = not is_top_level and path[-1] in ("state", "milestones")
        if not keys_come_back and any(type(key) is not str for key in value):
            stringified.append("/".join(map(str, path)) or "the top level")
        for key, child in value.items():
            yield from _values_by_path(child, (*path, str(key)), stringified)
    elif isinstance(value, list) and _is_flattened(value):
        for position, child in enumerate(value):
            yield from _values_by_path(child, (*path, position), stringified)
    elif isinstance(value, Node) and value.kind == "parameter":
        yield path, value.state
    else:
        yield path, value


def _is_flattened(items: list[Any]) -> bool:
    """Whether DCP gives each item of a list a key of its own, as it does if a dict or a tensor is somewhere in it."""
    for item in items:
        if isinstance(item, dict | StoredTensor | Node):
            return True
        if isinstance(item, list) and _is_flattened(item):
            return True
    return False


def _entry_and_index(key: str, value: Any) -> tuple[NewInstance, NewInstance]:
    """Returns DCP's record of what a value is, and the index under which DCP looks up its place in the data file."""
    if not isinstance(value, StoredTensor):
        return _record("BytesStorageMetadata"), _record("MetadataIndex", fqn=key, index=None)
    entry, corner = _one_chunk(value.dtype, tuple(value.shape))
    return entry, _record("MetadataIndex", fqn=key, index=0, offset=corner)


@functools.lru_cache(256)  # Tensors of one dtype and shape share a record, which is then pickled only once.
def _one_chunk(dtype: torch.dtype, shape: Shape) -> tuple[NewInstance, torch.Size]:
    """Returns DCP's record of a tensor that is stored whole, and the offset of its one chunk."""
    size = torch.Size(shape)
    corner = torch.Size([0] * len(shape))
    # The state of `TensorProperties` is its dtype, layout, requires_grad, memory format and pin_memory.
    properties = NewInstance(f"{_RECORDS}.TensorProperties", (dtype, _STRIDED, False, _CONTIGUOUS, False))
    chunk = _record("ChunkStorageMetadata", offsets=corner, sizes=size)
    return _record("TensorStorageMetadata", properties=properties, size=size, chunks=[chunk]), corner


def _record(name: str, **fields: Any) -> NewInstance:
    return NewInstance(f"{_RECORDS}.{name}", fields)
