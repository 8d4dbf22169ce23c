"""Host memory for bulk copies: aligned buffers, raw addresses, huge pages, and a pause for the garbage collector.

The first write to a page makes the kernel map it. With small pages, those faults cost more than a copy into them does,
which is why we ask for huge ones.
"""

import contextlib
import ctypes
import functools
import gc
import mmap
import sys
from collections.abc import Callable, Iterator

ALIGNMENT = 4096  # Direct I/O needs addresses, offsets and lengths to be multiples of this.
HUGE_PAGE = 2 << 20

# Each is None where the system doesn't have it. `mmap` has no name for the second.
_MADV_HUGEPAGE: int | None = getattr(mmap, "MADV_HUGEPAGE", None)
_MADV_WIPEONFORK = 18 if sys.platform == "linux" else None


def round_up(size: int, unit: int = ALIGNMENT) -> int:
    return (size + unit - 1) // unit * unit


def allocate(size: int) -> memoryview:
    """Returns at least `size` zeroed, page-aligned bytes, on huge pages where there are any.

    A forked child, such as a loader's worker, doesn't inherit their contents.
    """
    memory = mmap.mmap(-1, round_up(max(size, 1)), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # A child gets the range wiped, not unmapped, because its copy of the `mmap` object will unmap the range itself.
    for advice in (_MADV_HUGEPAGE, _MADV_WIPEONFORK):
        if advice is not None:
            with contextlib.suppress(OSError):
                memory.madvise(advice)
    return memoryview(memory)


def touch(memory: memoryview) -> None:
    """Has the kernel map the pages of new memory now, so that a copy into it takes no faults. Other threads run on."""
    ctypes.memset(address_of(memory), 0, len(memory))


def address_of(memory: memoryview) -> int:
    """Returns the address of the first byte of a writable buffer."""
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def view_of(address: int, size: int) -> memoryview:
    """Returns a view of the bytes at an address. The caller must keep their owner alive while the view is used."""
    array_type = ctypes.c_char * size
    return memoryview(array_type.from_address(address)).cast("B")


def prefer_huge_pages(address: int, size: int) -> None:
    """Asks that memory which someone else allocated, and hasn't touched yet, be faulted in as huge pages."""
    start = round_up(address, HUGE_PAGE)
    whole_pages = (address + size - start) // HUGE_PAGE
    if whole_pages > 0 and _MADV_HUGEPAGE is not None:
        madvise = _load_madvise()
        madvise(start, whole_pages * HUGE_PAGE, _MADV_HUGEPAGE)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Turns Python's garbage collector off inside the block, for code that makes thousands of short-lived objects.

    With torch imported, each full collection that those would set off costs more than the code itself.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@functools.cache
def _load_madvise() -> Callable[[int, int, int], int]:
    """Returns the C library's `madvise`. Python's own works only on memory that an `mmap` object owns."""
    function = ctypes.CDLL(None).madvise
    function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return function
