"""Everything that touches XLA devices (TPUs).

Importing `torch_xla` patches torch, so we use it only once the program has imported it.

XLA's tensors are lazy: operations are recorded, and run as one graph at the next `sync()`. That call also begins a new
*step* with a new seed, so a save that called it would change the random numbers that follow.
"""

import collections
import sys
import threading
from collections.abc import Mapping
from typing import Any

import torch

_MOST_RANDOM_OPS = 100_000  # `set_generator` gives up after replaying this many random operations of one step.


def is_imported() -> bool:
    return "torch_xla" in sys.modules


def _library() -> Any:
    if not is_imported():
        raise RuntimeError("this process has not imported torch_xla.")
    return sys.modules["torch_xla"]


def in_use() -> bool:
    """Whether the runtime is up. Almost any other question would start it."""
    return is_imported() and bool(_library()._XLAC._xla_runtime_is_initialized())


def get_generator() -> dict[str, int]:
    """Returns the generator's state, which is two seeds.

    "seed" is that of the step, from which the next step's is derived. "running" begins as the same number, and each
    random operation within the step advances it.
    """
    library = _library()
    running = _running_seed()
    signed_seed = library._XLAC._get_base_seed_as_tensor(str(library.device())).item()
    state = {"seed": signed_seed % 2**64, "running": running}
    set_generator(state)  # Asking for the step's seed has rewound the running one.
    return state


def set_generator(state: Mapping[str, int]) -> None:
    """Sets both seeds of a state from `get_generator`. Raises `RuntimeError` if the running one can't be reached."""
    library = _library()
    library.manual_seed(state["seed"])
    # There is no setter for the running seed. Random ops move it as they are traced, and these are never run.
    scratch = torch.empty(1, device=library.device())
    for _ in range(_MOST_RANDOM_OPS):
        if _running_seed() == state["running"]:
            return
        torch.rand_like(scratch)
    raise RuntimeError("its running seed doesn't follow from the step's seed in this version of torch_xla.")


def generator_at(seed: int) -> dict[str, int]:
    """Returns the generator's state at the start of a step that has this seed."""
    return {"seed": int(seed), "running": int(seed)}


def _running_seed() -> int:
    return int(_library().core.xla_model.get_rng_state())


def run_pending(device: torch.device) -> None:
    """Computes every lazy tensor in one graph, as `sync()` does, but without beginning a step with a new seed."""
    _library()._XLAC._xla_sync_live_tensors(str(device), [], wait=True)


class HostCopies:
    """Keeps whole copies on the host of the last few XLA tensors that were asked for. Any thread may call `of`.

    A writer takes a tensor piece by piece, and slicing it on the device would compile a program for each piece.
    """

    def __init__(self) -> None:
        self._recent: collections.deque[tuple[torch.Tensor, torch.Tensor]] = collections.deque(maxlen=3)
        self._lock = threading.Lock()

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the copy of `tensor`, and makes it if it isn't among the recent ones."""
        with self._lock:
            for original, copy in self._recent:
                if original is tensor:
                    return copy
            copy = tensor.cpu()
            self._recent.append((tensor, copy))
            return copy


def replicas() -> int:
    """Returns the number of XLA's processes, or 1 if its runtime isn't up."""
    if not in_use():
        return 1
    return int(_library().runtime.world_size())


def ordinal(local: bool) -> int:
    """Returns this replica's rank, within its host or among all."""
    runtime = _library().runtime
    return int(runtime.local_ordinal() if local else runtime.global_ordinal())


def all_gather(row: torch.Tensor) -> torch.Tensor:
    """Returns every replica's row, end to end, on the host. It leaves the generator as it was."""
    library = _library()
    generator = get_generator()
    # Replicas must all run the same graph, so nothing that is pending may become part of this one.
    library.sync()
    rows: torch.Tensor = library.core.xla_model.all_gather(row.to(library.device()))
    library.sync()
    set_generator(generator)  # Each sync has begun a step with a new seed.
    return rows.cpu()
