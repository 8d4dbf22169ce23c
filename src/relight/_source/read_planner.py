"""Plans how requests for boxes of tensors are met: which bytes of which files to read, and where they then go.

A file is divided into windows (`DataFile.window`). Each request becomes copies that lie within one window each, and
the copies of a window share one read. No tensor data is read here.
"""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from relight._base.boxes import Box, Shape, row_major, tiles
from relight._base.errors import CorruptCheckpointError
from relight._base.memory import address_of, round_up
from relight._source.stored_tensors import DataFile, Piece, Request, StoredTensor
from relight._torch.devices import is_raw
from relight._torch.streams import has_streams


class WindowCopy(NamedTuple):
    """Bytes `start` to `stop` of a file, all in one window, and where they go."""

    start: int
    stop: int
    target: int | Callable[[memoryview], None]  # An address to copy them to, or a function that places them.


class Read(NamedTuple):
    """One read from a file, and the copies that are made from its bytes."""

    file: DataFile
    start: int
    stop: int
    copies: list[WindowCopy]


def plan_copies(requests: Sequence[Request]) -> dict[DataFile, list[WindowCopy]]:
    """Returns the copies that fill the requests' targets, by file. The caller keeps the targets alive."""
    copies: dict[DataFile, list[WindowCopy]] = collections.defaultdict(list)
    for stored, box, target in requests:
        if 0 in box.size:
            continue
        pieces = stored.pieces(box)
        # Most tensors are asked for just as they were stored, and skipping the geometry for those saves much time.
        if len(pieces) != 1 or pieces[0].box != box:
            for piece, part in _cover(stored, pieces, box):
                copies[piece.file] += _copies(stored, piece, part, target[part.slices(box)])
            continue
        # Thousands of small tensors are each one plain copy, which is found here without a further call.
        _, file, start, strides = pieces[0]
        is_plain = strides is None and target.dtype is stored.dtype and not (stored.conjugate or stored.negative)
        if is_plain and is_raw(target) and start % file.window + (size := target.nbytes) <= file.window:
            copies[file].append(WindowCopy(start, start + size, target.data_ptr()))
        else:
            copies[file] += _copies(stored, pieces[0], box, target)
    return copies


def plan_reads(file: DataFile, copies: list[WindowCopy]) -> list[Read]:
    """Returns one read for each window that holds anything wanted, trimmed to the blocks that do."""
    by_window: dict[int, list[WindowCopy]] = collections.defaultdict(list)
    for copy in copies:
        by_window[copy.start // file.window].append(copy)
    reads = []
    for _, group in sorted(by_window.items()):
        start = min(copy.start for copy in group)
        stop = max(copy.stop for copy in group)
        if start < 0 or stop > file.size:
            raise CorruptCheckpointError(f"A tensor lies outside {file.path}, which has {file.size} bytes.")
        aligned_start = start // file.block_size * file.block_size
        aligned_stop = min(round_up(stop, file.block_size), file.size)
        reads.append(Read(file, aligned_start, aligned_stop, group))
    return reads


def _cover(stored: StoredTensor, pieces: Sequence[Piece], box: Box) -> list[tuple[Piece, Box]]:
    """Pairs each piece that overlaps `box` with the part that it supplies, and checks that those make up the box."""
    found = []
    for piece in pieces:
        part = piece.box.overlap(box)
        if part:
            found.append((piece, part))
    if not tiles([part for _, part in found], box):
        where = pieces[0].file.folder if pieces else "the checkpoint"
        raise CorruptCheckpointError(f"The pieces of {stored} in {where} leave gaps or overlap. Use another copy.")
    return found


def _copies(stored: StoredTensor, piece: Piece, part: Box, target: torch.Tensor) -> Iterator[WindowCopy]:
    """Yields the copies of `part` of a piece into `target`, cut at the file's windows."""
    window = piece.file.window
    if piece.strides is None and part == piece.box:
        start = piece.offset
        is_contiguous = True
    else:
        strides = piece.strides or row_major(piece.box.size)
        start = piece.offset + stored.dtype.itemsize * _distance(part.offset, piece.box.offset, strides)
        is_contiguous = _is_row_major(part.size, strides)
    needs_conversion = target.dtype != stored.dtype or stored.conjugate or stored.negative
    if is_contiguous and not needs_conversion and is_raw(target):
        stop = start + target.nbytes
        position_to_address = target.data_ptr() - start
        while start < stop:
            end = min(stop, _window_end(start, window))
            yield WindowCopy(start, end, start + position_to_address)
            start = end
    else:
        strides = piece.strides or row_major(piece.box.size)
        yield from _strided_copies(stored, start, strides, target.detach(), window)


def _window_end(position: int, window: int) -> int:
    return (position // window + 1) * window


def _distance(index: Shape, origin: Shape, strides: Shape) -> int:
    """Counts how many elements further on in the file `index` is than `origin`."""
    return sum((at - first) * stride for at, first, stride in zip(index, origin, strides, strict=True))


def _is_row_major(size: Shape, strides: Shape) -> bool:
    """Tells whether the elements follow each other without gaps. The stride of a dimension of one doesn't matter."""
    dimensions = zip(size, strides, row_major(size), strict=True)
    return all(length == 1 or stride == dense_stride for length, stride, dense_stride in dimensions)


def _strided_copies(
    stored: StoredTensor, start: int, strides: Shape, target: torch.Tensor, window: int
) -> Iterator[WindowCopy]:
    """Yields copies that torch makes, for values that can't be moved as plain bytes.

    Values that span several windows are cut into slices along the dimension with the largest stride. A single slice
    that still spans several is cut again along the next.
    """
    itemsize = stored.dtype.itemsize
    # For each dimension, how many elements lie between its first index and its last.
    extents = [(length - 1) * stride for length, stride in zip(target.shape, strides, strict=True)]
    stop = start + (sum(extents) + 1) * itemsize
    # A lone element can't be cut, and may straddle two windows in a file that doesn't align its tensors.
    is_one_element = not any(extents)
    if stop <= _window_end(start, window) or is_one_element:
        yield WindowCopy(start, stop, lambda data: _place(stored, data, strides, target))
        return
    cuttable = [dim for dim, extent in enumerate(extents) if extent]
    outer = max(cuttable, key=lambda dim: strides[dim])
    slice_distance = strides[outer] * itemsize
    slice_bytes = (sum(extents) - extents[outer] + 1) * itemsize
    done = 0
    while done < target.shape[outer]:
        room = _window_end(start, window) - start
        slices_in_window = (room - slice_bytes) // slice_distance + 1
        count = max(1, min(slices_in_window, target.shape[outer] - done))
        yield from _strided_copies(stored, start, strides, target.narrow(outer, done, count), window)
        start += count * slice_distance
        done += count


def _place(stored: StoredTensor, data: memoryview, strides: Shape, target: torch.Tensor) -> None:
    """Copies bytes that have been read into `target`, converting them as needed. It runs on a reading thread."""
    is_aligned = address_of(data) % stored.dtype.itemsize == 0
    if not is_aligned:
        data = memoryview(bytearray(data))  # torch needs elements at aligned addresses.
    values = torch.frombuffer(data, dtype=torch.uint8).view(stored.dtype).as_strided(target.shape, strides)
    if stored.conjugate:
        values = values.conj()
    # The scheduler keeps its own buffer as it is until a queued copy is done, but nothing would keep a temporary.
    can_queue = is_aligned and not stored.negative and has_streams(target.device)
    # These modes belong to a thread, so the caller's don't apply here.
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        target.copy_(-values if stored.negative else values, non_blocking=can_queue)
