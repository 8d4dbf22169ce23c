"""What another tool's file may ask of us, and the error for one that can't be understood. See docs/other-formats.md."""

import contextlib
import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

from relight._base.boxes import Shape
from relight._base.errors import CorruptCheckpointError

MAX_PICKLE = 2 << 30  # bytes
MAX_HEADER = 100 << 20  # bytes of JSON, or of a zip's directory
MAX_DIMENSIONS = 64
MAX_REPEATS = 5_000_000  # values that a component gains when everything it shares is written out


def max_expansion(stored: int) -> int:
    """How many bytes may come of `stored` bytes, through views that repeat elements or a compressed pickle."""
    return 64 * stored + (256 << 20)


def checked_shape(sizes: Any) -> Shape:
    if len(sizes) > MAX_DIMENSIONS:
        raise ValueError(f"a tensor has more than {MAX_DIMENSIONS} dimensions")
    extent = 1
    for n in sizes:
        # Even an empty tensor needs strides that fit 64 bits.
        if type(n) is not int or n < 0 or (extent := extent * (n or 1)) >= 1 << 58:
            raise ValueError("a tensor has an impossible shape")
    return tuple(sizes)


def damaged(path: str, problem: str) -> CorruptCheckpointError:
    return CorruptCheckpointError(
        f"{path} is damaged: {problem}. Copy or download it again, or use another checkpoint."
    )


@contextlib.contextmanager
def parsing(path: str) -> Iterator[None]:
    """Code in here takes a file's values to be what they should, and raises a built-in error where they aren't."""
    try:
        yield
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise damaged(path, str(error)[:300].rstrip(".")) from error
    except (TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError, struct.error) as error:
        raise damaged(path, f"its structure is not what its format requires ({type(error).__name__})") from error
