"""A simulated accelerator, "sim", with two devices, lazy streams, events, graphs, pinned memory and a generator.

torch can't forget a device, so it is installed only in a process of its own, such as a rank:

    def job():
        device = simulator.install()
        with simulator.counting() as counts:
            relight.save({"x": torch.ones(4, device=device)}, path)
        return counts["bytes to host"]

    assert ranks.run(1, job) == [16]

Mark such a test with `simulator.needed`. Modules, optimizers, DTensors and DDP work on it, and FSDP doesn't.
"""

import collections
import contextlib

import pytest
import torch
from torch.utils import backend_registration

from support.simulator import operators, runtime

_set_up = getattr(backend_registration, "_setup_privateuseone_for_python_backend", None)
needed = pytest.mark.skipif(
    _set_up is None or torch.accelerator.current_accelerator() is not None,
    reason="needs a torch that can take a device written in Python, and is built for no other accelerator",
)


def install(index=0):
    """Adds the device to torch, once, makes number `index` the current one, and returns it."""
    if not hasattr(torch, runtime.NAME):
        _set_up(runtime.NAME, runtime)
        runtime.make_default_streams()
        operators.register()
        # Autograd's own threads know of only one device, and of none of our streams.
        torch.autograd.set_multithreading_enabled(False)
    runtime.set_device(index)
    return torch.device(runtime.NAME, index)


@contextlib.contextmanager
def counting():
    """Gives a `Counter` that, after the block, has what all threads asked of the device within it.

    It counts "bytes to host", "bytes to device", "blocking copies", "queued copies", "syncs", "kernels", "streams",
    "pins" and "pins on <a thread's name>", and has the bytes of the "largest allocation", temporaries included.
    """
    result = collections.Counter()
    runtime.counts.clear()
    try:
        yield result
    finally:
        result.update(runtime.counts)
