"""Reads the operands of a pickle's instructions, and never more bytes than there are."""

import struct
from typing import Any


class CutShortError(EOFError):
    """The bytes ended before the pickle did. A caller that has given only the start of a file may retry with more."""

    def __init__(self) -> None:
        super().__init__("it is cut short, in the middle of a pickle")


class ByteCursor:
    """Owns a position in some bytes, and moves it past whatever is read.

    `Unpickler` extends this class rather than holding one, which saves a look-up for most instructions.
    """

    def __init__(self, data: bytes) -> None:
        self.position = 0
        self._data = data

    def _take(self, size: int) -> bytes:
        start = self.position
        self.position = start + size
        if size < 0 or self.position > len(self._data):
            raise CutShortError
        return self._data[start : self.position]

    def _number(self, encoding: struct.Struct) -> Any:
        start = self.position
        self.position = start + encoding.size
        if self.position > len(self._data):
            raise CutShortError
        return encoding.unpack_from(self._data, start)[0]

    def _bytes(self, length_encoding: struct.Struct) -> bytes:
        """Reads a length, and then that many bytes."""
        return self._take(self._number(length_encoding))

    def _text(self, length_encoding: struct.Struct) -> str:
        """Reads a length, and then that many bytes of UTF-8."""
        return self._bytes(length_encoding).decode("utf-8", "surrogatepass")

    def _line(self) -> bytes:
        """Reads past the next newline, and returns what came before it."""
        end = self._data.find(b"\n", self.position)
        if end < 0:
            raise CutShortError
        line = self._data[self.position : end]
        self.position = end + 1
        return line
