"""The limits on what another tool's file may ask of us, and the error for a file that can't be understood.

docs/other-formats.md lists the limits for users.
"""

import contextlib
import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

import msgspec

from relight._base.boxes import Shape
from relight._base.errors import CorruptCheckpointError

MAX_PICKLE = 2 << 30  # bytes
MAX_HEADER = 100 << 20  # bytes of JSON, or of a zip's directory
MAX_DIMENSIONS = 64
MAX_REPEATS = 5_000_000  # values that a component gains when everything it shares is written out
_MAX_EXTENT = 1 << 58  # elements, chosen so that a stride in bytes still fits 64 bits


def max_expansion(stored: int) -> int:
    """Returns how many bytes `stored` bytes may grow to, through views that repeat elements or through inflation."""
    return 64 * stored + (256 << 20)


def checked_shape(sizes: Any) -> Shape:
    """Returns sizes from a file as a shape, or raises ValueError if no tensor could have that shape."""
    if len(sizes) > MAX_DIMENSIONS:
        raise ValueError(f"a tensor has more than {MAX_DIMENSIONS} dimensions")
    extent = 1
    for size in sizes:
        if type(size) is not int or size < 0:
            raise ValueError("a tensor has an impossible shape")
        extent *= size or 1  # An empty tensor has strides too, so a size of 0 excuses nothing.
        if extent >= _MAX_EXTENT:
            raise ValueError("a tensor has an impossible shape")
    return tuple(sizes)


def damaged(path: str, problem: str) -> CorruptCheckpointError:
    """Makes the error for a damaged file. `problem` is a clause about the file, such as "it is cut short"."""
    return CorruptCheckpointError(
        f"{path} is damaged: {problem}. Copy or download it again, or use another checkpoint."
    )


@contextlib.contextmanager
def parsing(path: str) -> Iterator[None]:
    """Turns the built-in errors that a malformed file causes into a `CorruptCheckpointError` that names `path`.

    Code inside this block may therefore use a file's values as if they had the right types. It reports what it checks
    itself with a ValueError, whose text becomes the `problem` of `damaged`.
    """
    try:
        yield
    except (ValueError, msgspec.DecodeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise damaged(path, str(error)[:300].rstrip(".")) from error
    except (TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError, struct.error) as error:
        raise damaged(path, f"its structure is not what its format requires ({type(error).__name__})") from error
