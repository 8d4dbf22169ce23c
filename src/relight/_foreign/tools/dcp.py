"""`torch.distributed.checkpoint`: a pickled index, and files of byte ranges that are each a `torch.save` zip."""

import dataclasses
import functools
import itertools
import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from relight._base.boxes import Box, Shape
from relight._base.errors import CorruptCheckpointError, UnsupportedFormatError
from relight._base.tree import MAX_DEPTH, Node
from relight._foreign.files.archive import MAGIC, read_archive
from relight._foreign.files.buffered_reads import NEARBY, Buffered, visit_spans
from relight._foreign.files.checked_file import CheckedFile
from relight._foreign.files.file_kinds import HEAD, listed_file, mistake, read_file
from relight._foreign.files.file_metadata import FileMetadata
from relight._foreign.files.safetensors import read_safetensors
from relight._foreign.limits import MAX_DIMENSIONS, MAX_PICKLE, checked_shape, damaged, max_expansion, parsing
from relight._foreign.pickles.plain_tree import unwrapped
from relight._foreign.pickles.unpickler import Unpickler
from relight._foreign.source import ForeignSource
from relight._foreign.tools import handwritten, lightning
from relight._source.source import Damage, Source
from relight._source.stored_tensors import Piece, StoredTensor
from relight._storage import Entry, Folder
from relight._torch.dtypes import QUANTIZED

METADATA = ".metadata"
_LIGHTNING = "meta.pt"  # where Lightning and Fabric put what is neither a model nor an optimizer


def open_folder(folder: Folder, entries: Mapping[str, Entry]) -> Source | None:
    if METADATA not in entries:
        if any(name.endswith(".distcp") for name in entries):
            raise damaged(folder.location, f"it has no {METADATA}, so the save didn't finish or the copy left that out")
        return None
    files = [read_folder(folder)]
    stored = files[0].value
    with parsing(folder.location):
        if _LIGHTNING in entries:
            files.append(read_file(folder, _LIGHTNING))
            stored = {**stored, **files[1].value}
        layout = lightning.sharded_layout(stored) or handwritten.layout(stored, "dcp")
    return ForeignSource(folder.location, layout, stored, files)


def read_folder(folder: Folder) -> FileMetadata:
    """Reads the index and the values that aren't tensors."""
    path, data = folder.path_of(METADATA), folder.read(METADATA, MAX_PICKLE)
    if not data.startswith(b"\x80") and (error := mistake(path, data[:HEAD])):
        raise error
    with parsing(path):
        unpickler = Unpickler(data, {})
        metadata = unpickler.load().attributes
        ranges = _ranges(folder, metadata["storage_data"])
        files = list({span.file: None for span in ranges.values()})
        values: dict[str, Any] = {}
        for key, entry in metadata["state_dict_metadata"].items():
            is_tensor = "chunks" in entry.attributes
            values[key] = _tensor(key, entry.attributes, ranges) if is_tensor else ranges[key, None]
        for file in files:
            file.check_ranges()
        stored = sum(file.data.size for file in files)
        if sum(value.nbytes for value in values.values() if isinstance(value, _Chunked)) > max_expansion(stored):
            raise ValueError(f"its tensors claim far more than the {stored} bytes that its files hold")
        others = {key: span for key, span in values.items() if isinstance(span, _Range)}
        for file in files:
            file.load([span for span in file.ranges if not span.is_chunk])
        values |= {key: span.read().value for key, span in others.items()}
        # The index lists keys by the rank that wrote them. Only the planner kept the order that they had.
        paths = metadata.get("planner_data") or {}
        tree = nested({key: values[key] for key in paths if key in values} | values, paths)
    classes = unpickler.classes.union(*(span.read().classes for span in others.values()))
    is_raw = any(span.is_raw for span in ranges.values())
    checksums = not is_raw and all(span.read().checksums for span in others.values())
    return FileMetadata(tree, functools.partial(_damage, files), checksums, classes)


@dataclasses.dataclass(eq=False, slots=True)
class _Range:
    file: "_File"
    key: str
    offset: int
    length: int
    is_chunk: bool
    is_raw: bool = False  # it is a tensor of a safetensors file, which starts at `offset`
    loaded: FileMetadata | str | None = None  # or what is wrong with it

    def read(self) -> FileMetadata:
        # Whoever wants one chunk of a file soon wants the others, and fetching them together is far cheaper.
        if self.loaded is None:
            with self.file.loading:
                self.file.load(self.file.ranges)
        if not isinstance(self.loaded, FileMetadata):
            raise CorruptCheckpointError(self.loaded)
        return self.loaded


class _File:
    def __init__(self, data: CheckedFile) -> None:
        self.data = data
        self.ranges: list[_Range] = []
        self.loading = threading.Lock()  # or each thread of a conversion would read them all

    def check_ranges(self) -> None:
        self.ranges.sort(key=lambda span: (span.offset, span.is_raw))
        raw = [span for span in self.ranges if span.is_raw]
        apart = [span for span in self.ranges if not span.is_raw] + raw[:1]
        overlap = any(a.offset + a.length > b.offset for a, b in itertools.pairwise(apart))
        if overlap or len({span.key for span in raw}) < len(raw):
            raise ValueError(f"two values overlap in {self.data.name}")

    def _load_raw(self, ranges: Sequence[_Range]) -> None:
        with self.data.open() as reader, parsing(self.data.path):
            weights = read_safetensors(self.data, reader, ranges[0].offset)
            for span in ranges:
                span.loaded = FileMetadata(
                    weights.value[span.key], weights.damage if span is ranges[0] else lambda: iter(())
                )

    def load(self, ranges: Sequence[_Range]) -> None:
        """Reads the zip of each range. One that is damaged keeps its error for whoever asks for it."""
        if raw := [span for span in ranges if span.is_raw and span.loaded is None]:
            self._load_raw(raw)
        ranges = [span for span in ranges if span.loaded is None]

        def load(source: Buffered, index: int) -> None:
            span = ranges[index]
            try:
                if source.read(span.offset, len(MAGIC)) != MAGIC:
                    raise damaged(self.data.path, f"{span.key} isn't where {METADATA} says")
                span.loaded = read_archive(self.data, source, span.offset, span.length)
            except (CorruptCheckpointError, UnsupportedFormatError) as error:
                span.loaded = str(error)

        if ranges:
            spans = [(span.offset, span.length if span.length < NEARBY else len(MAGIC)) for span in ranges]
            with self.data.open() as reader, parsing(self.data.path):
                visit_spans(self.data, reader, spans, load)


class _Chunked(StoredTensor):
    def __init__(self, dtype: torch.dtype, shape: Shape, chunks: dict[Box, _Range]) -> None:
        self.dtype, self.shape, self._chunks = dtype, shape, chunks

    def boxes(self) -> Sequence[Box]:
        return list(self._chunks)

    def pieces(self, box: Box) -> Sequence[Piece]:
        return [self._piece(chunk, span) for chunk, span in self._chunks.items() if chunk.overlap(box)]

    def _piece(self, box: Box, span: _Range) -> Piece:
        chunk = unwrapped(span.read().value)
        if isinstance(chunk, Node):
            raise UnsupportedFormatError(f"{span.key} in {span.file.data.path} is {chunk.kind}. Read it with dcp.load.")
        if not isinstance(chunk, StoredTensor) or (chunk.dtype, chunk.shape) != (self.dtype, box.size):
            raise damaged(span.file.data.path, f"a chunk of {span.key} isn't what {METADATA} says")
        self.conjugate, self.negative = chunk.conjugate, chunk.negative
        return chunk.pieces(Box.whole(box.size))[0]._replace(box=box)


def _ranges(folder: Folder, storage_data: dict[Any, Any]) -> dict[tuple[str, Shape | None], _Range]:
    """By key and, for a chunk, its offset in the tensor."""
    entries = folder.entries()
    files: dict[str, _File] = {}
    ranges = {}
    for index, info in storage_data.items():
        key, corner, place = index.attributes["fqn"], index.attributes.get("offset"), info.attributes
        name, offset, length = place["relative_path"], place["offset"], place["length"]
        if (type(key), type(name), type(offset), type(length)) != (str, str, int, int) or min(offset, length) < 0:
            raise ValueError("a value has no place")
        if place.get("transform_descriptors"):
            raise UnsupportedFormatError(f"{folder} was saved through a stream extension. Save it again without.")
        if name not in files:
            files[name] = _File(CheckedFile(folder, name, listed_file(folder, entries, name).size))
        if offset + length > files[name].data.size:
            raise damaged(folder.path_of(name), f"it is cut short, before byte {offset + length}")
        span = _Range(files[name], key, offset, length, is_chunk=corner is not None)
        ranges[key, None if corner is None else _corner(corner)] = span
    for span in ranges.values():
        span.file.ranges.append(span)
    return ranges


def _corner(offsets: Any) -> Shape:
    return tuple(checked_shape((n,))[0] for n in offsets[: MAX_DIMENSIONS + 1])


def _tensor(key: str, entry: dict[str, Any], ranges: Mapping[tuple[str, Shape | None], _Range]) -> _Chunked:
    properties = entry["properties"].state
    dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
    shape = checked_shape(entry["size"])
    if len(entry["chunks"]) > len(ranges):
        raise ValueError(f"{key} has more chunks than are stored")
    chunks = [chunk.attributes for chunk in entry["chunks"]]
    boxes = {Box(_corner(chunk["offsets"]), checked_shape(chunk["sizes"])): None for chunk in chunks}
    filled = [box for box in boxes if box.numel]
    if not isinstance(dtype, torch.dtype) or dtype in QUANTIZED:
        raise ValueError(f"{key} has no dtype that can be read")
    if not all(box.fits(shape) for box in filled) or sum(box.numel for box in filled) != math.prod(shape):
        raise ValueError(f"the chunks of {key} don't make up its shape")
    for box in boxes:  # a zip is longer than its tensor
        if span := ranges.get((key, box.offset)):
            span.is_raw |= span.length == box.numel * dtype.itemsize
    return _Chunked(dtype, shape, {box: ranges[key, box.offset] for box in filled})


def nested(values: dict[str, Any], paths: Mapping[str, Any]) -> dict[Any, Any]:
    """Undoes the flattening. A path's ints are positions in lists."""
    root: dict[Any, Any] = {}
    padding = 1 << 20  # lists have gaps where an empty dict was dropped
    for key, value in values.items():
        path: Sequence[Any] = paths.get(key) or (key,)
        if len(path) > MAX_DEPTH or not all(type(step) is str or (type(step) is int and step >= 0) for step in path):
            raise ValueError(f"{key} has an impossible path")
        parent: Any = root
        for depth, step in enumerate(path, 1):
            if type(parent) is list:
                padding -= max(0, step - len(parent))
                if padding + len(values) < 0:
                    raise ValueError(f"{key} lies far beyond the end of its list")
                parent += [None] * (step + 1 - len(parent))
            elif type(parent) is dict:
                parent.setdefault(step, None)
            else:
                raise ValueError(f"{key} lies inside another value")
            if parent[step] is None:
                parent[step] = value if depth == len(path) else [] if type(path[depth]) is int else {}
            elif depth == len(path):
                raise ValueError(f"{key} has the path of another value")
            parent = parent[step]
    return root


def _damage(files: Sequence[_File]) -> Iterator[Damage]:
    for span in (span for file in files for span in file.ranges):
        try:
            yield from (found._replace(tensors=(span.key,)) for found in span.read().damage())
        except CorruptCheckpointError as error:
            yield Damage(span.file.data.path, str(error), (span.key,))
