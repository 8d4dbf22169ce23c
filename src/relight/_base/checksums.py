"""The checksum that guards every stored byte, and the size of the blocks that it covers."""

import xxhash

BLOCK_SIZE = 4 << 20  # A data file has one digest for each block of this many bytes.
DIGEST_SIZE = 16  # bytes
_BRIEF_SIZE = 64 << 10  # Hashing this many bytes is over sooner than handing the GIL to another thread.


def digest(data: bytes | memoryview) -> bytes:
    """Returns the 128-bit XXH3 of `data`. It detects damage, and is no defence against forgery."""
    if len(data) <= _BRIEF_SIZE:
        return xxhash.xxh3_128_digest(data)
    # Some versions of xxhash hold the GIL throughout a one-shot digest, which would stop training. `update` never does.
    hasher = xxhash.xxh3_128()
    hasher.update(data)
    return hasher.digest()
