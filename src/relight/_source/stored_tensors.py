"""Tensors that haven't been read. Every format comes down to boxes at places in files."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch

from relight._base.boxes import Box, Shape
from relight._base.errors import CorruptCheckpointError
from relight._base.memory import ALIGNMENT, round_up
from relight._storage import FileReader, Folder


class DataFile:
    """A file that holds tensors. A format with checksums extends `read` and `finish` to check them."""

    block_size = ALIGNMENT  # reads start at a multiple of this, and stop at one or at the end of the file

    def __init__(self, folder: Folder, name: str, size: int) -> None:
        self.folder, self.name, self.size = folder, name, size
        self.path = folder.path_of(name)
        self.window = round_up(folder.read_size, self.block_size)  # no read crosses a multiple of this

    def open(self) -> FileReader:
        return self.folder.reader(self.name)

    def read(self, reader: FileReader, start: int, stop: int, buffer: memoryview) -> None:
        """Puts those bytes at the front of `buffer`, which has room to the next block. Many threads call this."""
        if reader.read_into(start, buffer) < stop - start:
            raise CorruptCheckpointError(f"{self.path} is cut short, before byte {stop}. Copy it again.")

    def finish(self) -> None:
        """Completes the checks of what has been read, where a checksum covers more than that."""


class Piece(NamedTuple):
    """One box of a tensor, and where its bytes are. They are little-endian and lie inside the file."""

    box: Box
    file: DataFile
    offset: int  # of the first element, in bytes
    strides: Shape | None = None  # in elements, none negative; None for row-major


class StoredTensor(ABC):
    """A dtype and a global shape. Names that share a tensor, as tied weights do, share the object."""

    __slots__ = ("dtype", "shape")

    dtype: torch.dtype
    shape: Shape
    device = "cpu"  # the type of device that it was saved from
    conjugate = False  # the file holds the values before conjugation
    negative = False  # or before negation

    @abstractmethod
    def boxes(self) -> Sequence[Box]:
        """How it was split when it was saved."""

    @abstractmethod
    def pieces(self, box: Box) -> Sequence[Piece]:
        """At least the pieces that overlap `box`. This may read metadata, so ask only for what is needed."""

    def was_held(self, box: Box, rank: int) -> bool:
        """False if `rank` is known to have had some other part when it was saved."""
        return True

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"<stored {str(self.dtype).removeprefix('torch.')}{list(self.shape)}>"


class WholeTensor(StoredTensor):
    """The common case: one piece."""

    def __init__(
        self, dtype: torch.dtype, shape: Shape, file: DataFile, offset: int, strides: Shape | None = None
    ) -> None:
        self.dtype, self.shape = dtype, shape
        self.piece = Piece(Box.whole(shape), file, offset, strides)

    def boxes(self) -> Sequence[Box]:
        return (self.piece.box,)

    def pieces(self, box: Box) -> Sequence[Piece]:
        return (self.piece,)


class Request(NamedTuple):
    """Copy `box` of `stored` into `target`, which has the box's size and any dtype, strides and device."""

    stored: StoredTensor
    box: Box
    target: torch.Tensor
