"""The simulated device's module, `torch.sim`, which has the names and the habits of `torch.cuda`.

A stream runs nothing until something waits for it, so code that leaves out a wait reads stale values every time.
"""

import collections
import contextlib
import functools
import struct
import sys
import threading

import torch

NAME = "sim"
DEVICES = 2

counts = collections.Counter()  # See `simulator.counting`.
contexts = set()  # The devices on which this process would have a CUDA context.
pinned = {}  # The size of each page-locked range, by its address.
reserved = [0] * DEVICES
waits = set()  # The lines of the library that have waited for the device, or had one stream wait for another.
left_out = set()  # The lines for which doing so has no effect.

_HELPERS = ("relight._torch.streams", "relight._torch.devices")

_running = threading.RLock()
_streams = []  # The default ones come first.
_generators = [[0, 0] for _ in range(DEVICES)]  # A seed, and how many operations have drawn from it.
_graph = None  # The graph that is being captured.


class _Current(threading.local):
    """As with CUDA, every thread begins on device 0 and on the default streams."""

    def __init__(self):
        self.device = 0
        self.streams = {}


_current = _Current()


def _index(device=None):
    if device is not None and not isinstance(device, int):
        device = torch.device(device).index
    return _current.device if device is None else device


def _call_runtime():
    """A call that names no device makes a context on the thread's current one."""
    contexts.add(_current.device)


def _ordering(function):
    """Marks a call that orders work. Where the library makes one, it is noted in `waits`, and may be left out."""

    @functools.wraps(function)
    def noted(*args, **kwargs):
        place = _place_in_library(sys._getframe(1))
        if place:
            waits.add(place)
        if place not in left_out:
            function(*args, **kwargs)

    return noted


def _place_in_library(frame):
    """The line of relight that wants a wait, above the helpers that only pass the wish on."""
    while (name := frame.f_globals.get("__name__", "")) in _HELPERS:
        frame = frame.f_back
    return f"{name}:{frame.f_lineno}" if name.startswith("relight.") else None


class Stream:
    def __init__(self, device=None):
        self.device = torch.device(NAME, _index(device))
        self._queue = collections.deque()
        self._sent = 0
        self._ran = 0
        _streams.append(self)
        counts["streams"] += 1

    def put(self, work):
        contexts.add(self.device.index)
        if _graph and _graph.stream is self:
            _graph.works.append(work)
            return
        with _running:
            self._queue.append(work)
            self._sent += 1

    def mark(self):
        """Returns a function that runs what has been queued so far."""
        sent = self._sent

        def run():
            with _running, torch.no_grad():
                while self._ran < sent:
                    self._ran += 1
                    self._queue.popleft()()

        return run

    @_ordering
    def synchronize(self):
        counts["syncs"] += 1
        self.mark()()

    def query(self):
        return self._ran == self._sent

    @_ordering
    def wait_stream(self, other):
        self.put(other.mark())

    @_ordering
    def wait_event(self, event):
        self.put(event.run)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event


class Event:
    def __init__(self, **options):
        self.run = lambda: None

    def record(self, stream=None):
        self.run = (stream or current_stream()).mark()

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    @_ordering
    def synchronize(self):
        _call_runtime()
        counts["syncs"] += 1
        self.run()


class CUDAGraph:
    """Work that is recorded once and queued many times, with no Python in between, as in a CUDA graph."""

    def __init__(self):
        self.stream = None
        self.works = []

    def replay(self):
        for work in self.works:
            current_stream().put(work)


@contextlib.contextmanager
def graph(captured):
    global _graph
    synchronize()
    captured.stream = Stream()
    _graph = captured
    try:
        with stream(captured.stream):
            yield
    finally:
        _graph = None


def is_current_stream_capturing():
    return _graph is not None and _graph.stream is current_stream()


def make_default_streams():
    _streams.clear()
    for index in range(DEVICES):
        Stream(index)


def current_stream(device=None):
    index = _index(device)
    return _current.streams.get(index, _streams[index])


def set_device(device):
    _current.device = _index(device)
    contexts.add(_current.device)


def set_stream(chosen):
    if chosen.device.index != _current.device:
        set_device(chosen.device)
    _current.streams[chosen.device.index] = chosen


@contextlib.contextmanager
def device(chosen):
    before = _current.device
    set_device(chosen)
    try:
        yield
    finally:
        _current.device = before  # torch goes back without making a context.


@contextlib.contextmanager
def stream(chosen):
    """Like torch's, it ends by setting the stream of the device that was current, which makes a context there."""
    before = [current_stream(chosen.device), current_stream()]
    set_stream(chosen)
    try:
        yield
    finally:
        for earlier in before:
            set_stream(earlier)


@_ordering
def synchronize(device=None):
    counts["syncs"] += 1
    index = _index(device)
    contexts.add(index)
    for each in list(_streams):
        if each.device.index == index:
            each.mark()()


class _HostMemory:
    """The two calls of `torch.cuda.cudart()` that page-lock memory. Each returns an error code."""

    @staticmethod
    def cudaHostRegister(address, size, flags):
        _call_runtime()
        if any(start < address + size and address < start + length for start, length in list(pinned.items())):
            return 712
        pinned[address] = size
        counts["pins"] += 1
        counts[f"pins on {threading.current_thread().name}"] += 1
        return 0

    @staticmethod
    def cudaHostUnregister(address):
        _call_runtime()
        return 0 if pinned.pop(address, None) else 713


def cudart():
    return _HostMemory


def is_pinned(address, size):
    """As with CUDA, a copy that begins in a page-locked range must end in the same one."""
    for start, length in list(pinned.items()):
        if start <= address < start + length:
            if address + size > start + length:
                raise RuntimeError("sim error: invalid argument")
            return True
    return False


def next_generator(device):
    """A host generator for one operation. As with CUDA, the device's own moves on when the operation is queued."""
    state = _generators[_index(device)]
    state[1] += 1
    return torch.Generator().manual_seed(hash(tuple(state)) % 2**32)


def manual_seed_all(seed):
    for state in _generators:
        state[:] = [seed, 0]


def get_rng_state(device=None):
    return torch.tensor(list(struct.pack("QQ", *_generators[_index(device)])), dtype=torch.uint8)


def set_rng_state(state, device=None):
    _generators[_index(device)][:] = struct.unpack("QQ", bytes(state.tolist()))


def memory_reserved(device=None):
    return reserved[_index(device)]


def current_device():
    return _current.device


def device_count():
    return DEVICES


def init():
    pass


def is_available():
    return True


def is_initialized():
    return True


def _is_in_bad_fork():
    return False
