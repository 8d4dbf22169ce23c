"""Opens a folder of `torch.distributed.checkpoint` (DCP), by reading its pickled index.

The index lists each value under a flattened key, and says which records of which data files hold it.
"""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from relight._base.boxes import Box, Shape
from relight._base.errors import UnsupportedFormatError
from relight._base.tree import MAX_DEPTH
from relight._foreign.component_names import dig
from relight._foreign.files.checked_file import CheckedFile
from relight._foreign.files.file_kinds import HEAD_SIZE, listed_file, read_file, wrong_kind_error
from relight._foreign.files.file_metadata import FileMetadata
from relight._foreign.limits import MAX_DIMENSIONS, MAX_PICKLE, checked_shape, damaged, max_expansion, parsing
from relight._foreign.pickles.stand_ins import Instance
from relight._foreign.pickles.unpickler import Unpickler
from relight._foreign.source import Arrangement, ForeignSource
from relight._foreign.tools import handwritten, lightning
from relight._foreign.tools.dcp_records import ChunkedTensor, DcpFile, DcpRecord
from relight._source.source import Damage, Source
from relight._storage import Entry, Folder
from relight._torch.dtypes import QUANTIZED

METADATA = ".metadata"
_LIGHTNING_FILE = "meta.pt"  # where Lightning and Fabric put what is neither a model nor an optimizer
_MEGATRON_FILE = "common.pt"  # where Megatron puts what isn't sharded
_MAX_LIST_GAPS = 1 << 20  # Lists have gaps where DCP dropped an empty dict, but a file may not ask for endless ones.

# Records by their key and, for a chunk, its corner in the tensor. A value that isn't a tensor has None for a corner.
_Records = dict[tuple[str, Shape | None], DcpRecord]


def open_folder(folder: Folder, entries: Mapping[str, Entry]) -> Source | None:
    """Opens the folder, or returns None if DCP didn't write it."""
    if METADATA not in entries:
        if any(name.endswith(".distcp") for name in entries):
            raise damaged(folder.location, f"it has no {METADATA}, so the save didn't finish or the copy left that out")
        return None
    index = read_folder(folder)
    files = [index]
    stored = index.value
    with parsing(folder.location):
        if _LIGHTNING_FILE in entries:
            rest = read_file(folder, _LIGHTNING_FILE)
            files.append(rest)
            stored = {**stored, **rest.value}
        arrangement = lightning.arrange_sharded(stored) or handwritten.arrange(stored, "dcp")
        if arrangement.step is None:
            arrangement.step = dig(stored, "train_state", "step")  # as torchtitan has it
        if _MEGATRON_FILE in entries:
            common = read_file(folder, _MEGATRON_FILE)
            files.append(common)
            stored = stored | _add_common_state(arrangement, stored, common.value)
    return ForeignSource(folder.location, arrangement, stored, files, folder)


def _add_common_state(
    arrangement: Arrangement, sharded: Mapping[Any, Any], common: Mapping[Any, Any]
) -> dict[str, Any]:
    """Adds Megatron's unsharded values to `arrangement`, and returns them under the names that they got."""
    added = {}
    for key, value in common.items():
        is_taken = key in arrangement.parts or key in sharded
        added[f"{key}_common" if is_taken else str(key)] = value
    arrangement.parts |= added
    arrangement.origins = {**arrangement.origins, **{name: (name,) for name in added}}
    arrangement.step = common.get("iteration", arrangement.step)
    arrangement.config = common.get("args", arrangement.config)
    return added


def read_folder(folder: Folder) -> FileMetadata:
    """Reads the index and the values that aren't tensors, and returns the folder as if it were one file."""
    path = folder.path_of(METADATA)
    data = folder.read(METADATA, MAX_PICKLE)
    is_pickle = data.startswith(b"\x80")
    if not is_pickle:
        error = wrong_kind_error(path, data[:HEAD_SIZE])
        if error:
            raise error

    with parsing(path):
        unpickler = Unpickler(data, {})
        index = unpickler.load().attributes
        records = _list_records(folder, index["storage_data"])
        files = list(dict.fromkeys(record.file for record in records.values()))
        values = _list_values(index["state_dict_metadata"], records)
        _check_sizes(files, values)
        non_tensors = _read_non_tensors(files, values)
        values |= {key: loaded.value for key, loaded in non_tensors.items()}
        # The index lists keys by the rank that wrote them. Only the planner's paths are in the order that they had.
        paths = index.get("planner_data") or {}
        in_saved_order = {key: values[key] for key in paths if key in values} | values
        tree = nested(in_saved_order, paths)

    classes = unpickler.classes.union(*(loaded.classes for loaded in non_tensors.values()))
    has_raw_records = any(record.is_raw for record in records.values())
    checksums = not has_raw_records and all(loaded.checksums for loaded in non_tensors.values())
    own_paths = {path, *(file.data.path for file in files)}
    return FileMetadata(tree, functools.partial(_damage, files), checksums, classes, own_paths)


def nested(values: dict[str, Any], paths: Mapping[str, Any]) -> dict[Any, Any]:
    """Undoes DCP's flattening, by putting each value at the path that its key has in `paths`.

    The strings in a path are keys of dicts, and its ints are positions in lists. A key without a path stays at the top.
    """
    root: dict[Any, Any] = {}
    gaps_left = _MAX_LIST_GAPS + len(values)
    for key, value in values.items():
        path: Sequence[Any] = paths.get(key) or (key,)
        if len(path) > MAX_DEPTH or not all(map(_is_key_or_position, path)):
            raise ValueError(f"{key} has an impossible path")
        parent: Any = root
        for depth, place in enumerate(path):
            # Make sure that `parent[place]` exists. None marks a place that is still free.
            if type(parent) is list:
                gaps_left -= max(0, place - len(parent))
                if gaps_left < 0:
                    raise ValueError(f"{key} lies far beyond the end of its list")
                parent += [None] * (place + 1 - len(parent))
            elif type(parent) is dict:
                parent.setdefault(place, None)
            else:
                raise ValueError(f"{key} lies inside another value")

            is_free = parent[place] is None
            if depth == len(path) - 1:
                if not is_free:
                    raise ValueError(f"{key} has the path of another value")
                parent[place] = value
            elif is_free:
                leads_into_list = type(path[depth + 1]) is int
                parent[place] = [] if leads_into_list else {}
            parent = parent[place]
    return root


def _is_key_or_position(place: Any) -> bool:
    return type(place) is str or (type(place) is int and place >= 0)


def _list_records(folder: Folder, storage_data: dict[Instance, Instance]) -> _Records:
    """Makes a record for each of the index's places, and adds it to its file."""
    entries = folder.entries()
    files: dict[str, DcpFile] = {}
    records: _Records = {}
    for item, place in storage_data.items():
        key = item.attributes["fqn"]
        offsets = item.attributes.get("offset")
        name = place.attributes["relative_path"]
        offset = place.attributes["offset"]
        length = place.attributes["length"]
        has_right_types = (type(key), type(name), type(offset), type(length)) == (str, str, int, int)
        if not has_right_types or offset < 0 or length < 0:
            raise ValueError("a value has no place")
        if place.attributes.get("transform_descriptors"):
            raise UnsupportedFormatError(f"{folder} was saved through a stream extension. Save it again without.")
        if name not in files:
            size = listed_file(folder, entries, name).size
            files[name] = DcpFile(CheckedFile(folder, name, size))
        if offset + length > files[name].data.size:
            raise damaged(folder.path_of(name), f"it is cut short, before byte {offset + length}")
        corner = None if offsets is None else _checked_corner(offsets)
        records[key, corner] = DcpRecord(files[name], key, offset, length, is_chunk=corner is not None)
    # A later place for the same item has replaced the earlier one by now.
    for record in records.values():
        record.file.records.append(record)
    return records


def _checked_corner(offsets: Any) -> Shape:
    """Checks each offset on its own, because the product of a corner's offsets has no limit as a shape's has."""
    corner = tuple(offsets[: MAX_DIMENSIONS + 1])
    for offset in corner:
        checked_shape((offset,))
    return corner


def _list_values(entries: dict[str, Instance], records: _Records) -> dict[str, Any]:
    """Returns a `ChunkedTensor` for each key that is a tensor, and the unread `DcpRecord` for each other key."""
    values: dict[str, Any] = {}
    for key, entry in entries.items():
        if "chunks" in entry.attributes:
            values[key] = _make_chunked_tensor(key, entry.attributes, records)
        else:
            values[key] = records[key, None]
    return values


def _make_chunked_tensor(key: str, entry: dict[str, Any], records: _Records) -> ChunkedTensor:
    """Makes a tensor from its entry in the index, and marks those of its records that are raw."""
    properties = entry["properties"].state
    # Newer versions of torch pickle the properties as a tuple that starts with the dtype.
    dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
    shape = checked_shape(entry["size"])
    if len(entry["chunks"]) > len(records):
        raise ValueError(f"{key} has more chunks than are stored")
    boxes = dict.fromkeys(_box_of(chunk) for chunk in entry["chunks"])
    filled = [box for box in boxes if box.numel]
    if not isinstance(dtype, torch.dtype) or dtype in QUANTIZED:
        raise ValueError(f"{key} has no dtype that can be read")
    all_inside = all(box.fits(shape) for box in filled)
    if not all_inside or sum(box.numel for box in filled) != math.prod(shape):
        raise ValueError(f"the chunks of {key} don't make up its shape")
    for box in boxes:
        record = records.get((key, box.offset))
        # The index doesn't say which records are raw, but a zip is always longer than its tensor.
        if record and record.length == box.numel * dtype.itemsize:
            record.is_raw = True
    return ChunkedTensor(dtype, shape, {box: records[key, box.offset] for box in filled})


def _box_of(chunk: Instance) -> Box:
    return Box(_checked_corner(chunk.attributes["offsets"]), checked_shape(chunk.attributes["sizes"]))


def _check_sizes(files: Sequence[DcpFile], values: Mapping[str, Any]) -> None:
    """Refuses an index that claims more than the files can hold."""
    for file in files:
        file.check_records()
    stored = sum(file.data.size for file in files)
    claimed = sum(value.nbytes for value in values.values() if isinstance(value, ChunkedTensor))
    if claimed > max_expansion(stored):
        raise ValueError(f"its tensors claim far more than the {stored} bytes that its files hold")


def _read_non_tensors(files: Sequence[DcpFile], values: Mapping[str, Any]) -> dict[str, FileMetadata]:
    # Loading these first keeps `read` from loading every chunk's record as well.
    for file in files:
        file.load([record for record in file.records if not record.is_chunk])
    return {key: value.read() for key, value in values.items() if isinstance(value, DcpRecord)}


def _damage(files: Sequence[DcpFile]) -> Iterator[Damage]:
    for file in files:
        yield from file.damage()
