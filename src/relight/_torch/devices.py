"""What is asked of a tensor wherever it lives, and copies within host memory. `transfers.py` has the other copies."""

import contextlib
import ctypes
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from relight._base.cores import own_cores
from relight._base.memory import HUGE_PAGE, prefer_huge_pages
from relight._base.parallel import run_each
from relight._torch import streams, xla

_LARGE_TENSOR = 1 << 17  # torch copies anything with fewer bytes than this on one thread.
_LONGEST_MOVE = 32 << 20  # A tensor with more bytes than this is shared out among threads.
_MOST_THREADS = 8


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor's values lie in its memory as they are, in row-major order and with no gaps."""
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def is_raw(tensor: torch.Tensor) -> bool:
    """Whether the tensor's values are simply the `nbytes` bytes of host memory at `data_ptr()`."""
    return tensor.is_cpu and is_plain(tensor)


def address(tensor: torch.Tensor) -> int:
    """Returns where the tensor's first element is, or 0 on a device whose tensors have no address."""
    return 0 if tensor.is_xla else tensor.data_ptr()  # type: ignore[attr-defined]


def addresses(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Returns the `address` of each. Training waits for this, so it runs no Python code for each if it needn't."""
    return list(map(address if xla.is_imported() else torch.Tensor.data_ptr, tensors))


def is_same_view(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors that have the same `address` and dtype show the same values in the same order."""
    return (
        a.shape == b.shape
        and a.stride() == b.stride()
        and a.device == b.device
        and a.is_conj() == b.is_conj()
        and a.is_neg() == b.is_neg()
    )


def is_available(device_type: str) -> bool:
    """Whether this process can put a tensor on a kind of device, such as "cuda"."""
    if device_type == "cpu":
        return True
    if device_type == "xla":
        return xla.in_use()
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator is not None and accelerator.type == device_type


def mark_changed(tensors: Sequence[torch.Tensor]) -> None:
    """Tells autograd, and caches that watch version counters, of writes that went around torch."""
    torch.autograd.graph.increment_version([tensor for tensor in tensors if not tensor.is_inference()])


@contextlib.contextmanager
def inference_mode(enabled: bool) -> Iterator[None]:
    """Works like `torch.inference_mode`, except that `enabled=False` doesn't turn gradients on."""
    wants_gradients = torch.is_grad_enabled() and not enabled
    with torch.inference_mode(enabled), torch.set_grad_enabled(wants_gradients):
        yield


def versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Returns each tensor's version counter, which most in-place changes raise. An inference tensor has none."""
    try:
        return list(map(operator.attrgetter("_version"), tensors))
    except RuntimeError:
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def synchronize(devices: Iterable[torch.device]) -> None:
    """Waits until the devices have done all the work that was queued on them."""
    for device in devices:
        if streams.has_streams(device):
            torch.get_device_module(device).synchronize(device)
        elif device.type == "xla":
            xla.run_pending(device)


def untouched(tensor: torch.Tensor) -> torch.Tensor:
    """Asks for huge pages for a new, empty tensor, and returns it. With small ones, faults cost more than a copy."""
    if tensor.nbytes >= HUGE_PAGE and tensor.is_cpu:
        prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


class _Move(NamedTuple):
    """The arguments of one `memmove`."""

    target: int
    source: int
    size: int


def copy_on_host(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """Copies each source into its target. All are on the host, and the targets must be contiguous.

    Large tensors go by `memmove` on threads of our own. torch would use OpenMP, to which torchrun leaves only one
    thread, and whose spinning threads crawl on a busy host. The other tensors go to torch in a single call.
    """
    # There may be thousands of small tensors, so the lists are copied whole and the few large ones are taken out.
    small_targets = list(targets)
    small_sources = list(sources)
    large = [index for index, target in enumerate(targets) if target.nbytes >= _LARGE_TENSOR and is_raw(sources[index])]
    moves: list[_Move] = []
    for index in reversed(large):
        moves += _plan_moves(small_targets.pop(index), small_sources.pop(index))
    moves.sort(key=lambda move: move.size, reverse=True)  # With the longest first, the threads end together.
    run_each(lambda move, _: ctypes.memmove(*move), moves, min(_MOST_THREADS, own_cores()))
    if small_targets:
        with torch.no_grad():
            torch._foreach_copy_(small_targets, small_sources)


def _plan_moves(target: torch.Tensor, source: torch.Tensor) -> list[_Move]:
    size = target.nbytes
    return [
        _Move(target.data_ptr() + offset, source.data_ptr() + offset, min(_LONGEST_MOVE, size - offset))
        for offset in range(0, size, _LONGEST_MOVE)
    ]
