"""The CRC-32 of a range whose parts are read in any order, by any thread."""

import functools
import threading
import zlib

_POLYNOMIAL = 0xEDB88320
_ONE = 1 << 31  # polynomials are written with their lowest term in the highest bit


class PartialCrc:
    """CRCs are linear: the whole's is the XOR of each part's, shifted by the bytes that follow that part."""

    def __init__(self, start: int, stop: int) -> None:
        self.value = 0
        self.gaps = [(start, stop)]  # what hasn't been hashed
        self._stop, self._left = stop, stop - start
        self._lock = threading.Lock()

    def add(self, offset: int, data: memoryview) -> bool:
        """Hashes what is new in `data`, which may reach outside the range. True if that completes `value`."""
        end = offset + len(data)
        with self._lock:
            new = [(max(a, offset), min(b, end)) for a, b in self.gaps if a < end and offset < b]
            rest = (part for a, b in self.gaps for part in ((a, min(b, offset)), (max(a, end), b)))
            self.gaps = [(a, b) for a, b in rest if a < b]
        value = 0
        for a, b in new:
            value ^= _shift(zlib.crc32(data[a - offset : b - offset]), self._stop - b)
        with self._lock:
            self.value ^= value
            self._left -= sum(b - a for a, b in new)
            return bool(new) and not self._left


def _shift(crc: int, count: int) -> int:
    for bit in range(count.bit_length()):
        if count >> bit & 1:
            crc = _multiply(_power(bit + 3), crc)
    return crc


@functools.cache
def _power(n: int) -> int:
    """x to the 2**n."""
    return _multiply(_power(n - 1), _power(n - 1)) if n else _ONE >> 1


def _multiply(a: int, b: int) -> int:
    product = 0
    while a:
        if a & _ONE:
            product ^= b
        a = a << 1 & 0xFFFFFFFF
        b = b >> 1 ^ _POLYNOMIAL if b & 1 else b >> 1
    return product
