"""`torch.distributed.checkpoint`: one data file with a chunk for each tensor, and the index."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from relight._base.boxes import Shape
from relight._base.errors import UnsupportedFormatError
from relight._base.tree import Node
from relight._foreign.export.archive import torch_file
from relight._foreign.export.conversion import Conversion
from relight._foreign.export.handwritten import tree_of
from relight._foreign.export.pickler import Call, NewInstance, dumps, layout_named
from relight._foreign.export.publisher import Files, Output
from relight._foreign.export.segments import TENSOR_ALIGNMENT, Segment, total_size
from relight._foreign.tools.dcp import METADATA
from relight._source.stored_tensors import StoredTensor

_DATA = "__0_0.distcp"
_RECORDS = "torch.distributed.checkpoint.metadata"
_STRIDED, _CONTIGUOUS = layout_named("strided"), Call(f"{_RECORDS}._MEM_FORMAT_ENCODING", (0,))

Path = tuple[str | int, ...]


def write(job: Conversion) -> Output:
    tree = tree_of(job, "names")
    data: list[Segment] = []
    entries, places, paths, position = {}, {}, {}, 0
    stringified: list[str] = []
    for path, value in _flattened(tree if isinstance(tree, dict) else {"extra": tree}, (), stringified):
        key = ".".join(map(str, path))
        if key in paths:
            raise UnsupportedFormatError(f"Two values of {job.source.path} would both be {key} in DCP. Rename one.")
        paths[key] = path
        entries[key], index = _describe(key, value)
        archive = torch_file(value)
        size = total_size(archive)
        place = {"relative_path": _DATA, "offset": position, "length": size}
        places[index] = NewInstance("torch.distributed.checkpoint.filesystem._StorageInfo", place)
        data += [*archive, bytes(-size % TENSOR_ALIGNMENT)]
        position += size + -size % TENSOR_ALIGNMENT
    job.note("DCP's keys are strings, so they became strings in", stringified)
    # With no `storage_meta`, the oldest releases read it too.
    metadata = _record("Metadata", state_dict_metadata=entries, planner_data=paths, storage_data=places)
    return Files({_DATA: data, METADATA: [dumps(metadata)[0]]}, r"\.metadata|__\d+_\d+\.distcp")


def _flattened(value: Any, path: Path, stringified: list[str]) -> Iterator[tuple[Path, Any]]:
    """As DCP does it, since a load asks for these very keys. An empty dict, which DCP would drop, stays a value."""
    if isinstance(value, dict) and (value or not path):
        # An optimizer's positions and a scheduler's milestones are numbers again when relight reads them.
        if any(type(key) is not str for key in value) and path[-1:] not in (("state",), ("milestones",)):
            stringified.append("/".join(map(str, path)) or "the top level")
        for key, child in value.items():
            yield from _flattened(child, (*path, str(key)), stringified)
    elif isinstance(value, list) and _is_entered(value):
        for position, child in enumerate(value):
            yield from _flattened(child, (*path, position), stringified)
    else:
        yield path, value.state if isinstance(value, Node) and value.kind == "parameter" else value


def _is_entered(items: list[Any]) -> bool:
    return any(
        isinstance(item, dict | StoredTensor | Node) or (isinstance(item, list) and _is_entered(item)) for item in items
    )


def _describe(key: str, value: Any) -> tuple[NewInstance, NewInstance]:
    """What the value is, and the index under which its place is found."""
    if not isinstance(value, StoredTensor):
        return _record("BytesStorageMetadata"), _record("MetadataIndex", fqn=key, index=None)
    entry, corner = _one_chunk(value.dtype, tuple(value.shape))
    return entry, _record("MetadataIndex", fqn=key, index=0, offset=corner)


@functools.lru_cache(256)  # what tensors share is pickled once
def _one_chunk(dtype: torch.dtype, shape: Shape) -> tuple[NewInstance, torch.Size]:
    size, corner = torch.Size(shape), torch.Size([0] * len(shape))
    properties = NewInstance(f"{_RECORDS}.TensorProperties", (dtype, _STRIDED, False, _CONTIGUOUS, False))
    chunk = _record("ChunkStorageMetadata", offsets=corner, sizes=size)
    return _record("TensorStorageMetadata", properties=properties, size=size, chunks=[chunk]), corner


def _record(name: str, **fields: Any) -> NewInstance:
    return NewInstance(f"{_RECORDS}.{name}", fields)
