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
    """A file that holds tensors. A format with checksums extends `read` and `finish` to check them.

    It holds nothing open. Many threads call `read` at once, and `finish` is called after they have ended.

    Attributes:
        block_size: Reads start at a multiple of this, and stop at one or at the end of the file.
        window: The most that one read takes. No read crosses a multiple of this.
    """

    block_size = ALIGNMENT

    def __init__(self, folder: Folder, name: str, size: int) -> None:
        self.folder = folder
        self.name = name
        self.size = size
        self.path = folder.path_of(name)
        self.window = round_up(folder.read_size, self.block_size)

    def open(self) -> FileReader:
        return self.folder.reader(self.name)

    def read(self, reader: FileReader, start: int, stop: int, buffer: memoryview) -> None:
        """Puts bytes `start` to `stop` at the front of `buffer`, which has room up to the end of their last block."""
        if reader.read_into(start, buffer) < stop - start:
            raise CorruptCheckpointError(f"{self.path} is cut short, before byte {stop}. Copy it again.")

    def in_place(self, reader: FileReader, start: int, stop: int) -> memoryview | None:
        """The bytes that `read` would give, checked alike, if they can be used without being moved to a buffer."""
        return None

    def content_name(self) -> str | None:
        """A name that is the same in another process of this host only if `read` gives the same bytes there.

        Ranks share the reads of files that have one. A class that shows other bytes than the file's returns None.
        """
        identity = self.folder.identity_of(self.name)
        return identity and f"{identity} {type(self).__name__} {self.size} {self.window}"

    def note(self, start: int, stop: int, buffer: memoryview) -> None:
        """Takes bytes that another rank has read in place of `read`, for the checks that span several reads."""

    def finish(self) -> None:
        """Completes the checks of what has been read, where a checksum covers more than that."""


class Piece(NamedTuple):
    """One box of a tensor, and where its bytes are. They are little-endian and lie inside the file."""

    box: Box
    file: DataFile
    offset: int  # The position of the first element in the file, in bytes.
    strides: Shape | None = None  # They count elements and are never negative. None means row-major.


class StoredTensor(ABC):
    """A tensor in a checkpoint: its dtype, its global shape, and a way to find its bytes.

    Names that share a tensor, as tied weights do, share this object.
    """

    __slots__ = ("dtype", "shape")

    dtype: torch.dtype
    shape: Shape
    device = "cpu"  # The type of device that it was saved from.
    conjugate = False  # Whether the values in the file have yet to be conjugated.
    negative = False  # Whether the values in the file have yet to be negated.

    @abstractmethod
    def boxes(self) -> Sequence[Box]:
        """Returns the boxes into which the tensor was split when it was saved."""

    @abstractmethod
    def pieces(self, box: Box) -> Sequence[Piece]:
        """Returns at least the pieces that overlap `box`. It may read metadata, so ask only for what is needed."""

    def was_held(self, box: Box, rank: int) -> bool:
        """Tells whether `rank` held `box` when the tensor was saved. Where that isn't known, the answer is True."""
        return True

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"<stored {str(self.dtype).removeprefix('torch.')}{list(self.shape)}>"


class WholeTensor(StoredTensor):
    """A tensor that is stored in one piece, as most are."""

    def __init__(
        self, dtype: torch.dtype, shape: Shape, file: DataFile, offset: int, strides: Shape | None = None
    ) -> None:
        self.dtype = dtype
        self.shape = shape
        self.piece = Piece(Box.whole(shape), file, offset, strides)

    def boxes(self) -> Sequence[Box]:
        return (self.piece.box,)

    def pieces(self, box: Box) -> Sequence[Piece]:
        return (self.piece,)


class Request(NamedTuple):
    """Asks for `box` of `stored` to be copied into `target`, which has the box's size.

    The target may have any dtype, strides and device.
    """

    stored: StoredTensor
    box: Box
    target: torch.Tensor
