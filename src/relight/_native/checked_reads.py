"""Reads what a root vouches for: its indexes, and the blocks of their data files. All of it is checked."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from relight._base.checksums import BLOCK_SIZE, DIGEST_SIZE, digest
from relight._base.errors import CheckpointError, CheckpointNotFoundError
from relight._native import compression, schema
from relight._native.commits import Commit
from relight._native.schema import File, Index, Layout
from relight._storage import FileReader

T = TypeVar("T")


class Extent(NamedTuple):
    """A block as it lies in its file, so after any compression."""

    position: int
    size: int
    digest: bytes


def read_index(commit: Commit, writer: int) -> Index:
    """The index that the rank `writer` wrote."""
    path = commit.folder.path_of(schema.index_name(commit.root.attempt, writer))
    index = schema.parse(index_bytes(commit, writer), Index, path)
    for file in index.files:
        blocks = schema.block_count(file.size)
        if len(file.digests) != blocks * DIGEST_SIZE or (file.frames is not None and len(file.frames) != blocks):
            raise schema.corrupt(path, f"has the wrong number of blocks for {file.name}")
    return index


def read_layout(commit: Commit) -> Layout:
    """Who wrote what. It is empty for a checkpoint of whole tensors that one process saved."""
    if commit.root.layout is None:
        return Layout([], {})
    path = commit.folder.path_of(schema.index_name(commit.root.attempt, None))
    layout = schema.parse(index_bytes(commit, None), Layout, path)
    splits_exist = all(split < len(layout.splits) for split, _ in layout.tensors.values())
    shares = (share for split in layout.splits for share in split)
    if not (splits_exist and all(0 < len(share.ranks) == len(share.families) for share in shares)):
        raise schema.corrupt(path, "contradicts itself")
    return layout


def index_bytes(commit: Commit, writer: int | None) -> bytes:
    """The checked bytes of a writer's index, or for None those of the layout."""
    name = schema.index_name(commit.root.attempt, writer)
    expected = commit.root.layout if writer is None else commit.root.indexes[writer]
    assert expected is not None
    data = _of_commit(commit, name, lambda: commit.folder.read(name, expected.size + 1))
    if schema.reference(data) != expected:
        raise schema.corrupt(commit.folder.path_of(name), "fails its checksum")
    return data


def open_data(commit: Commit, file: File) -> FileReader:
    """Opens a data file, and checks that it has the size that its index says."""
    reader = _of_commit(commit, file.name, lambda: commit.folder.reader(file.name))
    if reader.size != file.stored_size:
        reader.close()
        raise schema.corrupt(commit.folder.path_of(file.name), f"has {reader.size} bytes instead of {file.stored_size}")
    return reader


def extents(file: File) -> Iterator[Extent]:
    """The blocks of a file, in the order in which they are stored."""
    if file.frames is not None:
        yield from sorted(Extent(frame.position, frame.size, frame.digest) for frame in file.frames)
    else:
        for start in range(0, file.size, BLOCK_SIZE):
            yield Extent(start, min(BLOCK_SIZE, file.size - start), _digest_at(file, start))


def read_extent(commit: Commit, file: File, reader: FileReader, extent: Extent, buffer: memoryview) -> memoryview:
    """Reads and checks one block as it is stored, at the front of `buffer`."""
    data = buffer[: extent.size]
    count = _of_commit(commit, file.name, lambda: reader.read_into(extent.position, data))
    _check(commit, file, extent.position, data[:count], extent.digest)
    return data


def read_blocks(commit: Commit, file: File, reader: FileReader, start: int, stop: int, buffer: memoryview) -> None:
    """Puts whole blocks, as they were before any compression, at the front of `buffer`."""
    count = stop - start
    if file.frames is None:
        count = _of_commit(commit, file.name, lambda: reader.read_into(start, buffer))
    for at in range(start, stop, BLOCK_SIZE):
        offset = at - start
        block = buffer[offset : min(offset + BLOCK_SIZE, stop - start, count)]
        if file.frames is not None:
            frame = file.frames[at // BLOCK_SIZE]
            extent = Extent(frame.position, frame.size, frame.digest)
            packed = read_extent(commit, file, reader, extent, memoryview(bytearray(frame.size)))
            try:
                compression.decompress(packed, frame.planes, block)
            except ValueError as error:
                raise schema.corrupt(commit.folder.path_of(file.name), f"can't be decompressed ({error})") from None
        _check(commit, file, at, block, _digest_at(file, at))


def mapped_blocks(commit: Commit, file: File, reader: FileReader, start: int, stop: int) -> memoryview | None:
    """Whole blocks, checked where they lie. It is None unless the reader has the file in memory, uncompressed."""
    content = reader.mapped()
    if content is None or file.frames is not None:
        return None
    for at in range(start, stop, BLOCK_SIZE):
        _check(commit, file, at, content[at : min(at + BLOCK_SIZE, stop)], _digest_at(file, at))
    return content[start:stop]


def _digest_at(file: File, position: int) -> bytes:
    first = position // BLOCK_SIZE * DIGEST_SIZE
    return file.digests[first : first + DIGEST_SIZE]


def _check(commit: Commit, file: File, position: int, data: memoryview, expected: bytes) -> None:
    if digest(data) != expected:
        raise schema.corrupt(commit.folder.path_of(file.name), f"fails its checksum in the block at byte {position}")


def _of_commit(commit: Commit, name: str, read: Callable[[], T]) -> T:
    """Calls `read`. A missing file is damage only if the checkpoint itself is still there."""
    error: CheckpointError
    try:
        return read()
    except CheckpointNotFoundError:
        error = schema.corrupt(commit.folder.path_of(name), "is missing")
    if not commit.is_current():
        error = CheckpointNotFoundError(
            f"{commit.folder} was pruned or replaced while being read. Open the newest one."
        )
    raise error
