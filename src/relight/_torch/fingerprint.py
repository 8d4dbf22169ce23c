"""Fingerprints of tensors, worked out on their own device, so that comparing replicas copies next to nothing.

A tensor's bytes, in row-major order, are cut into rows of 32-bit words, and the last row is filled up with zeros. The
device multiplies each word by the 64-bit key of its column and adds up each row, modulo 2**64. Only those sums go to
the host, which hashes them in order.

The keys are odd, and no two end in the same 32 bits. So a change within one word, or a swap of two words, always
changes a sum. Any other change leaves a row's sum alone with a chance of at most 2**-32, and nearer 2**-63 if low bits
changed too. To go unnoticed, it would have to do so in every row that it touches.
"""

import functools
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from relight._base.checksums import digest
from relight._torch.devices import is_plain
from relight._torch.tensors import as_boxes

ROW_SIZE = 16 << 10  # bytes
_ROW_WORDS = ROW_SIZE // 4
_BATCH_ROWS = 2048  # That is 32 MiB at a time, and the products take twice as much again.
_SMALL_PIECE = 1 << 20  # Pieces of fewer bytes are gathered together, since a launch would cost more than the copy.


class _Piece(NamedTuple):
    """Bytes `start` to `stop` of a tensor, and the byte of the batch at which they go."""

    tensor: torch.Tensor
    start: int
    stop: int
    position: int


def suits(device_type: str) -> bool:
    """Whether a fingerprint is the quickest way to compare tensors on this kind of device.

    The host hashes its own memory faster, and XLA would compile a program for every shape.
    """
    return device_type not in ("cpu", "xla", "meta")


def fingerprints(tensors: Sequence[torch.Tensor]) -> list[bytes]:
    """Returns a fingerprint of each tensor's bytes, which neither its strides nor the other tensors affect.

    The tensors are all on one device. The work goes on that device's current stream, and is waited for once.
    """
    row_counts = [_rows_for(tensor.nbytes) for tensor in tensors]
    with torch.no_grad():
        sums = _row_sums(tensors, sum(row_counts)).cpu().numpy()
    bounds = itertools.pairwise(itertools.accumulate(row_counts, initial=0))
    return [digest(sums[start:stop].tobytes()) for start, stop in bounds]


def _rows_for(size: int) -> int:
    return -(-size // ROW_SIZE)


def _row_sums(tensors: Sequence[torch.Tensor], row_count: int) -> torch.Tensor:
    if not row_count:
        return torch.empty(0, dtype=torch.int64, device="cpu")
    device = tensors[0].device
    keys = _keys_on(device)
    batch_shape = (min(row_count, _BATCH_ROWS), _ROW_WORDS)
    words = torch.empty(batch_shape, dtype=torch.int32, device=device)
    products = torch.empty(batch_shape, dtype=torch.int64, device=device)
    sums = torch.empty(row_count, dtype=torch.int64, device=device)
    for number, pieces in enumerate(_batches(tensors)):
        first = number * _BATCH_ROWS
        count = min(_BATCH_ROWS, row_count - first)
        _gather(pieces, words[:count].view(-1).view(torch.uint8))
        torch.mul(words[:count], keys, out=products[:count])
        torch.sum(products[:count], dim=1, out=sums[first : first + count])
    return sums


def _batches(tensors: Sequence[torch.Tensor]) -> Iterator[list[_Piece]]:
    """Lays the tensors end to end, each from the start of a row, and cuts them into batches."""
    batch_size = _BATCH_ROWS * ROW_SIZE
    pieces = []
    position = 0
    for tensor in tensors:
        size = tensor.nbytes
        start = 0
        while start < size:
            stop = min(size, start + batch_size - position)
            pieces.append(_Piece(tensor, start, stop, position))
            position += _rows_for(stop - start) * ROW_SIZE
            start = stop
            if position == batch_size:
                yield pieces
                pieces = []
                position = 0
    if pieces:
        yield pieces


def _gather(pieces: list[_Piece], batch: torch.Tensor) -> None:
    """Fills a flat tensor of bytes with the pieces, and with zeros between them."""
    if any(piece.stop % ROW_SIZE for piece in pieces):
        batch.zero_()
    small_targets = []
    small_sources = []
    for tensor, start, stop, position in pieces:
        target = batch[position : position + stop - start]
        if not is_plain(tensor):
            for box, view in as_boxes(target.view(tensor.dtype), tensor.shape, start // tensor.itemsize):
                view.copy_(tensor[box.slices()])
            continue
        source = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)[start:stop]
        if stop - start < _SMALL_PIECE:
            small_targets.append(target)
            small_sources.append(source)
        else:
            target.copy_(source)
    if small_targets:
        torch._foreach_copy_(small_targets, small_sources)


@functools.cache
def _keys_on(device: torch.device) -> torch.Tensor:
    """The same keys in every process, whatever its libraries' versions, and with no draw from a global generator."""
    random_bytes = bytearray(hashlib.shake_128(b"relight").digest(8 * _ROW_WORDS))
    keys = torch.frombuffer(random_bytes, dtype=torch.int64) | 1
    return keys.to(device)
