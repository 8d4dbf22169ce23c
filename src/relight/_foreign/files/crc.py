"""The CRC-32 of a range whose parts are read in any order, by any thread."""

import functools
import threading
import zlib

# A polynomial is a 32-bit int that has its lowest term in its highest bit.
_POLYNOMIAL = 0xEDB88320
_ONE = 1 << 31
_X = 1 << 30


class PartialCrc:
    """Builds up the CRC of the bytes from `start` to `stop`. Many threads may call `add` at once.

    CRCs are linear: that of the whole is the XOR of each part's, once shifted by the bytes that follow that part.

    Attributes:
        value: The CRC, once `add` has returned True.
        gaps: The (start, stop) ranges that no thread has begun to hash.
    """

    def __init__(self, start: int, stop: int) -> None:
        self.value = 0
        self.gaps = [(start, stop)]
        self._stop = stop
        self._bytes_left = stop - start
        self._lock = threading.Lock()

    def add(self, offset: int, data: memoryview) -> bool:
        """Hashes what is new in `data`, the bytes at `offset`, which may reach outside the range.

        It returns True to the one caller whose bytes complete `value`.
        """
        claimed = self._claim(offset, offset + len(data))
        # Hashing is the slow part, so it is done outside the lock.
        value = 0
        for start, stop in claimed:
            crc = zlib.crc32(data[start - offset : stop - offset])
            value ^= _shift(crc, self._stop - stop)
        with self._lock:
            self.value ^= value
            self._bytes_left -= sum(stop - start for start, stop in claimed)
            return bool(claimed) and self._bytes_left == 0

    def _claim(self, start: int, stop: int) -> list[tuple[int, int]]:
        """Takes what lies between `start` and `stop` out of the gaps and returns it, so no byte is hashed twice."""
        claimed = []
        remaining = []
        with self._lock:
            for gap_start, gap_stop in self.gaps:
                if gap_start < start:
                    remaining.append((gap_start, min(gap_stop, start)))
                if gap_start < stop and start < gap_stop:
                    claimed.append((max(gap_start, start), min(gap_stop, stop)))
                if stop < gap_stop:
                    remaining.append((max(gap_start, stop), gap_stop))
            self.gaps = remaining
        return claimed


def _shift(crc: int, byte_count: int) -> int:
    """Multiplies `crc` by x to the power of 8 * `byte_count`, which moves it past that many bytes."""
    for bit in range(byte_count.bit_length()):
        if byte_count & (1 << bit):
            crc = _multiply(_squared_x(bit + 3), crc)  # 2**bit bytes are 2**(bit + 3) bits.
    return crc


@functools.cache
def _squared_x(times: int) -> int:
    """Returns x squared that many times, which is x to the power of 2**times."""
    if times == 0:
        return _X
    root = _squared_x(times - 1)
    return _multiply(root, root)


def _multiply(a: int, b: int) -> int:
    """Multiplies two polynomials over GF(2), modulo the CRC's polynomial."""
    product = 0
    while a:
        if a & _ONE:
            product ^= b
        # Move on to the next term of a, and multiply b by x.
        a = (a << 1) & 0xFFFFFFFF
        if b & 1:
            b = (b >> 1) ^ _POLYNOMIAL
        else:
            b >>= 1
    return product
