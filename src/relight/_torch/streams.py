"""The streams, events and pinned memory of accelerators, reached through each one's module, such as `torch.cuda`.

Every thread begins with device 0 as its current one, and a call there makes a context of some hundred megabytes on a
GPU that may be another rank's. So each call that a thread of ours can make is inside `on_device`.
"""

import contextlib
import ctypes
import functools
import logging
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from relight._base.memory import address_of

logger = logging.getLogger("relight")

_STREAM_INTERFACE = ("Stream", "stream", "current_stream", "device", "synchronize")
_PINNED_FOR_EVERY_DEVICE = 1  # cudaHostRegisterPortable
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
# torch hands out the same 32 CUDA streams of each priority in turn, and on one that is being captured, our copies would
# become part of the graph. Graphs, NCCL and FSDP use other priorities than this.
_OPTIONS_OF_STREAMS = {"cuda": {"priority": -2}}

_side_streams: dict[torch.device, Any] = {}


@functools.cache
def has_streams(device: torch.device) -> bool:
    """Whether work is queued for the device, so that copies to and from it can go on behind the host's back."""
    module = getattr(torch, device.type, None)
    return device.type not in ("cpu", "xla") and all(hasattr(module, name) for name in _STREAM_INTERFACE)


def side_stream(device: torch.device) -> Any:
    """The one stream for our copies on a device. torch caches memory by stream, so new ones would each hold some."""
    if device not in _side_streams:
        stream = torch.get_device_module(device).Stream(device, **_OPTIONS_OF_STREAMS.get(device.type, {}))
        # Threads that come here together have to leave with the same stream, and `setdefault` is atomic.
        _side_streams.setdefault(device, stream)
    return _side_streams[device]


def follow_current_stream(device: torch.device) -> None:
    """Has the side stream wait for the work that the calling thread has queued so far. The host doesn't wait."""
    side_stream(device).wait_stream(torch.get_device_module(device).current_stream(device))


def wait_for_side_stream(device: torch.device) -> None:
    with on_device(device):
        side_stream(device).synchronize()


@contextlib.contextmanager
def on_device(device: torch.device) -> Iterator[None]:
    """Lets any thread work on a device, even while training captures a graph."""
    with torch.get_device_module(device).device(device), _beside_captures(device):
        yield


@contextlib.contextmanager
def on_side_streams(devices: Iterable[torch.device]) -> Iterator[None]:
    """Inside the block, what this thread asks of the devices is queued on their side streams."""
    with contextlib.ExitStack() as stack:
        for device in devices:
            stack.enter_context(on_device(device))
            stack.enter_context(torch.get_device_module(device).stream(side_stream(device)))
        yield


class Mark:
    """The work that has been queued on some devices' side streams so far. Any thread may wait for it."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._events = {device: _record_event(device) for device in devices}

    def wait(self) -> None:
        for device, event in self._events.items():
            with on_device(device):
                event.synchronize()


def _record_event(device: torch.device) -> Any:
    module = torch.get_device_module(device)
    if not hasattr(module, "Event"):
        return side_stream(device)  # Waiting for all of the stream is right too, and only slower.
    with on_device(device):
        event = module.Event()
        event.record(side_stream(device))
    return event


class Pin:
    """Keeps host memory page-locked, if one of the devices copies faster that way, until it is released or dropped."""

    def __init__(self, memory: memoryview, devices: Iterable[torch.device]) -> None:
        self._release: Callable[[], object] = lambda: None
        device = next(filter(can_pin, devices), None)
        if device is not None and _lock(memory, device):
            finalizer = weakref.finalize(self, _unlock, memory, device, os.getpid())
            finalizer.atexit = False  # At exit a save may still be using the memory.
            self._release = finalizer

    def release(self) -> None:
        self._release()


def can_pin(device: torch.device) -> bool:
    return has_streams(device) and hasattr(torch.get_device_module(device), "cudart")


def _lock(memory: memoryview, device: torch.device) -> bool:
    runtime = torch.get_device_module(device).cudart()
    with on_device(device):
        if int(runtime.cudaHostRegister(address_of(memory), len(memory), _PINNED_FOR_EVERY_DEVICE)) == 0:
            return True
        logger.warning("Could not pin %d bytes, so copies to and from %s will be slower.", len(memory), device)
        # CUDA reports the failure once more, at the next launch. This launch takes it, so that training's doesn't.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device=device)  # Zeros might be set without a launch.
    return False


def _unlock(memory: memoryview, device: torch.device, owner: int) -> None:
    if os.getpid() == owner:  # A forked child can't use the device.
        with on_device(device):
            torch.get_device_module(device).cudart().cudaHostUnregister(address_of(memory))


@contextlib.contextmanager
def _beside_captures(device: torch.device) -> Iterator[None]:
    """By default, CUDA spoils a graph that one thread is capturing if any other thread pins memory or waits."""
    exchange_mode = _load_mode_exchange() if device.type == "cuda" else None
    if exchange_mode is None:
        yield
        return
    mode = ctypes.c_int(_RELAXED)
    exchange_mode(ctypes.byref(mode))
    try:
        yield
    finally:
        exchange_mode(ctypes.byref(mode))


@functools.cache
def _load_mode_exchange() -> Callable[[Any], int] | None:
    """The driver's call that swaps a thread's capture mode for another. torch doesn't offer it."""
    if not torch.version.cuda:
        return None
    try:
        return ctypes.PyDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode
    except (OSError, AttributeError):
        return None
