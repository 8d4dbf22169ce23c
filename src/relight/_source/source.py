"""The one lazy interface to a checkpoint of any format. Restoring, converting and inspecting use nothing else."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from relight._base.boxes import Box, slabs
from relight._ranks.host_links import HostLinks
from relight._source.metadata import Origin
from relight._source.publications import Publication, decode_publications
from relight._source.read_scheduler import read_requests
from relight._source.side_files import PUBLICATIONS, StoredFiles
from relight._source.stored_tensors import DataFile, Request, StoredTensor

SLAB = 32 << 20  # How many bytes of a tensor are held at once when it is streamed.


class Damage(NamedTuple):
    """One thing that is wrong with a file of a checkpoint."""

    file: str
    problem: str
    tensors: tuple[str, ...] = ()  # The paths of the tensors that it affects, where those are known.


class Source(ABC):
    """An opened checkpoint that has read no tensor and holds no open file.

    Its trees are those of `relight._base.tree`, with a `StoredTensor` for each dense tensor. Callers don't change
    them. To get values, a caller passes requests to `fill`, and calls `finish` before it trusts what was read. An
    export calls `fill` from several threads at once. Everything else is for one thread at a time, and the reading
    threads start and end inside `fill`.

    Attributes:
        format: The name of the format, for display. To decide what to do, ask the flags below instead.
        path: Where the checkpoint is, for messages.
        components: The names of the top-level parts of the state, such as "model" and "optimizer".
        aliases: Another tool's own keys, which `tree` takes too, each with the components that it holds.
        step: The training step at which it was saved, if it says.
        epoch: The epoch in which it was saved, if it says.
        metrics: The numbers that were recorded with it.
        config: The user's settings that were saved with it.
        history: Its record of the earlier stages of the run.
        partial: Whether it was saved with only some of the run's components.
        unfinished: A sentence on what it lacks, if its save was cut short. What it does hold can still be read.
        world_size: The number of ranks that saved it, in formats where ranks have state of their own.
        lost_ranks: Those of them whose own state is missing, because it is on another node.
        can_resume_exactly: Whether the format holds a run's whole state, so that no part of a resume is a guess.
        records_classes: Whether it names the class of each stateful object, and holds none of its functions.
        strips_wrapper_names: Whether its reader takes a leading "module." off a model's keys.
        has_own_keys: Whether `contents` is laid out as another tool did it, and not by component.
        checksums: Whether `damage` can tell that a value has changed.
        classes: The classes and functions that its pickles refer to.
        notes: What a run that resumes from it should know. Each note makes the resume inexact.
    """

    format: str
    path: str
    components: tuple[str, ...]
    aliases: Mapping[str, Sequence[str]] = {}
    step: int | None = None
    epoch: int | None = None
    metrics: Mapping[str, float] = {}
    config: Any = None
    history: Sequence[Mapping[str, Any]] = ()
    partial = False
    unfinished: str | None = None
    world_size: int | None = None
    lost_ranks: Sequence[int] = ()
    can_resume_exactly = False
    records_classes = False
    strips_wrapper_names = True
    has_own_keys = True
    checksums = False
    classes: Sequence[str] = ()
    notes: Sequence[str] = ()

    def __init__(self) -> None:
        self._unfinished: set[DataFile] = set()  # The files that were read since the last `finish`.
        self._links: HostLinks | None = None

    @abstractmethod
    def tree(self, component: str, rank: int | None = None) -> Any:
        """Returns a component as `rank` saved it. With None, what differs between ranks is wrapped in `PerRank`."""

    def contents(self, rank: int | None = None) -> Any:
        """Returns the whole tree, as `load` gives it. Another tool's format keeps that tool's own keys."""
        return {name: self.tree(name, rank) for name in self.components}

    def generators(self, rank: int) -> dict[str, Any] | None:
        """Returns the states of a rank's global generators, if saved, as `relight._torch.generators` takes them."""
        return None

    def gradients(self, rank: int | None) -> dict[str, Any] | None:
        """Returns the gradients that were waiting for an optimizer step, by parameter path, if they were saved."""
        return None

    def origin(self) -> Origin | None:
        """Returns how another tool laid the checkpoint out, or None if no other tool did."""
        return None

    def side_files(self) -> StoredFiles:
        """Returns the files that are kept with the checkpoint, such as a tokenizer. `fill` reads them."""
        return StoredFiles()

    def publications(self) -> dict[str, Publication]:
        """Returns how the library of each model would save it, by component, where the checkpoint tells that."""
        stored = self.side_files().stored.get(PUBLICATIONS)
        return decode_publications(self.read_bytes(stored), self.path) if stored else {}

    @abstractmethod
    def damage(self) -> Iterator[Damage]:
        """Reads every byte, and yields what is wrong."""

    def were_held(self, parts: Sequence[tuple[StoredTensor, Box]], rank: int) -> bool:
        """Tells whether `rank` held all these boxes when they were saved. Where that isn't known, it says True."""
        return all(stored.was_held(box, rank) for stored, box in parts)

    def fill(self, requests: Sequence[Request]) -> None:
        """Fills the target of each request, in parallel and in bounded memory.

        Pass many requests at once, because neighbours in a file share a read.
        """
        self._unfinished |= read_requests(requests, self._links)

    def share_reads(self, links: HostLinks | None) -> None:
        """While `links` are open, what the fills of a host's ranks have in common is read only once."""
        self._links = links

    def finish(self) -> None:
        """Ends a series of fills. What they gave can be trusted only once this returns."""
        while self._unfinished:
            self._unfinished.pop().finish()

    def read_bytes(self, stored: StoredTensor) -> bytes:
        """Reads and checks one side file."""
        return self._read_whole(stored).numpy().tobytes()

    def stream(self, stored: StoredTensor) -> Iterator[tuple[Box, torch.Tensor]]:
        """Yields a tensor of any size in row-major order as slabs of at most `SLAB` bytes."""
        most_elements = SLAB // stored.dtype.itemsize
        for slab in slabs(Box.whole(stored.shape), most_elements):
            values = torch.empty(slab.size, dtype=stored.dtype, device="cpu")
            self.fill([Request(stored, slab, values)])
            yield slab, values

    def _read_whole(self, stored: StoredTensor) -> torch.Tensor:
        """Reads and checks one small tensor right away."""
        values = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
        self.fill([Request(stored, Box.whole(stored.shape), values)])
        self.finish()
        return values
