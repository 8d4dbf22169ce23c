"""Shows 16-bit floats in a file as float32, which holds each of them exactly."""

from collections.abc import Sequence

import torch

from relight._base.boxes import Box
from relight._base.memory import allocate, round_up
from relight._source.stored_tensors import DataFile, Piece, StoredTensor
from relight._storage import FileReader

_NARROW = (torch.float16, torch.bfloat16)


class Widener:
    """Makes float32 tensors of 16-bit ones. Those in one file share its reads, and tied ones stay tied."""

    def __init__(self) -> None:
        self._tensors: dict[StoredTensor, StoredTensor] = {}
        self._files: dict[tuple[DataFile, torch.dtype, int], DataFile] = {}

    def widened(self, value: object) -> object:
        """Returns a 16-bit float tensor as float32, and any other value as it is."""
        if not isinstance(value, StoredTensor) or value.dtype not in _NARROW:
            return value
        return self._tensors.setdefault(value, _WidenedTensor(value, self))

    def widened_piece(self, piece: Piece, dtype: torch.dtype) -> Piece:
        parity = piece.offset % 2
        key = (piece.file, dtype, parity)
        if key not in self._files:
            self._files[key] = _WidenedFile(*key)
        return piece._replace(file=self._files[key], offset=2 * (piece.offset - parity))


class _WidenedTensor(StoredTensor):
    def __init__(self, narrow: StoredTensor, widener: Widener) -> None:
        self.dtype = torch.float32
        self.shape = narrow.shape
        self.negative = narrow.negative
        self._narrow = narrow
        self._widener = widener

    def boxes(self) -> Sequence[Box]:
        return self._narrow.boxes()

    def pieces(self, box: Box) -> Sequence[Piece]:
        return [self._widener.widened_piece(piece, self._narrow.dtype) for piece in self._narrow.pieces(box)]


class _WidenedFile(DataFile):
    """A file of twice the size, with four bytes for each two of the real one. Many threads may call `read` at once.

    `parity` is 1 if the values start at odd positions, as they can in a zip that another program has packed again.
    """

    def __init__(self, file: DataFile, dtype: torch.dtype, parity: int) -> None:
        self.block_size = 2 * file.block_size
        super().__init__(file.folder, file.name, (file.size - parity) // 2 * 4)
        self._file = file
        self._dtype = dtype
        self._parity = parity

    def open(self) -> FileReader:
        return self._file.open()

    def content_name(self) -> None:
        return None

    def read(self, reader: FileReader, start: int, stop: int, buffer: memoryview) -> None:
        size = (stop - start) // 2
        real_start = start // 2
        real_stop = min(round_up(real_start + self._parity + size, self._file.block_size), self._file.size)
        real = allocate(round_up(real_stop - real_start))
        self._file.read(reader, real_start, real_stop, real)
        data = memoryview(bytearray(real[1 : size + 1])) if self._parity else real[:size]
        wide = torch.frombuffer(buffer[: stop - start], dtype=torch.float32)
        wide.copy_(torch.frombuffer(data, dtype=self._dtype))

    def finish(self) -> None:
        self._file.finish()
