"""The one lazy interface to a checkpoint of any format. Restoring, converting and inspecting use nothing else."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from relight._base.boxes import Box, slabs
from relight._source.metadata import Origin
from relight._source.read_scheduler import read_requests
from relight._source.stored_tensors import DataFile, Request, StoredTensor

SLAB = 32 << 20  # bytes of a tensor to hold at once when streaming it


class Damage(NamedTuple):
    file: str
    problem: str
    tensors: tuple[str, ...] = ()


class Source(ABC):
    """An opened checkpoint that has read no tensor and holds no open file.

    Its trees are those of `relight._base.tree`, with a `StoredTensor` for each dense tensor. Callers don't change
    them.
    """

    format: str
    path: str
    components: tuple[str, ...]
    step: int | None = None
    epoch: int | None = None
    metrics: Mapping[str, float] = {}
    config: Any = None
    history: Sequence[Mapping[str, Any]] = ()
    partial = False
    world_size: int | None = None  # of the job that saved it, where ranks have state of their own
    can_resume_exactly = False  # whether it holds a run's whole state, so that no part of it is a guess
    records_classes = False  # whether it names the class of each stateful object, and holds none of its functions
    strips_wrapper_names = True  # whether its reader takes a leading "module." off a model's keys
    has_own_keys = True  # whether `contents` is laid out as another tool did it, and not by component
    checksums = False  # whether `damage` can tell a changed value
    classes: Sequence[str] = ()  # what its pickles refer to
    notes: Sequence[str] = ()  # what a run that resumes from it should know; each makes the resume inexact

    def __init__(self) -> None:
        self._touched: set[DataFile] = set()

    @abstractmethod
    def tree(self, component: str, rank: int | None = None) -> Any:
        """A component as `rank` saved it. With None, what differs between ranks is wrapped in `PerRank`."""

    def contents(self, rank: int | None = None) -> Any:
        """What `load` returns. Another tool's format gives it under that tool's own keys."""
        return {name: self.tree(name, rank) for name in self.components}

    def generators(self, rank: int) -> dict[str, Any] | None:
        """The global generators' states on a rank, as `relight._torch.generators` takes them."""
        return None

    def gradients(self, rank: int | None) -> dict[str, Any] | None:
        """Pending gradients by parameter path."""
        return None

    def origin(self) -> Origin | None:
        """How another tool laid it out, if one did."""
        return None

    @abstractmethod
    def damage(self) -> Iterator[Damage]:
        """Reads every byte, and yields what is wrong."""

    def fill(self, requests: Sequence[Request]) -> None:
        """Reads in parallel and in bounded memory. Ask for many at once: neighbours in a file share a read."""
        self._touched |= read_requests(requests)

    def finish(self) -> None:
        """Ends a series of fills. What they gave can be trusted only once this returns."""
        while self._touched:
            self._touched.pop().finish()

    def stream(self, stored: StoredTensor, box: Box | None = None) -> Iterator[tuple[Box, torch.Tensor]]:
        """A tensor of any size as slabs, in row-major order."""
        for slab in slabs(box or Box.whole(stored.shape), SLAB // stored.dtype.itemsize):
            values = torch.empty(slab.size, dtype=stored.dtype, device="cpu")
            self.fill([Request(stored, slab, values)])
            yield slab, values
