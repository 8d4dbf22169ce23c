"""The checksum that guards every stored byte, and the size of the blocks that it covers."""

import xxhash

BLOCK_SIZE = 4 << 20  # A data file has one digest for each block of this many bytes.
DIGEST_SIZE = 16  # bytes


def digest(data: bytes | memoryview) -> bytes:
    """Returns the 128-bit XXH3 of `data`. It detects damage, and is no defence against forgery."""
    return xxhash.xxh3_128_digest(data)
