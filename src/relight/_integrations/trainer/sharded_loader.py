"""Resumes Trainer's usual loader without reading the samples that it has already given."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from relight._data import prepared_loader
from relight._data.generators import GLOBAL
from relight._data.loader import Loader
from relight._data.rebuilt_loader import Rebuilt
from relight._data.resumable import resumable
from relight._torch.accelerate_internals import open_once_as
from relight._torch.loader_internals import makes_batches_as_torch_does


def with_place(loader: Any) -> Loader:
    """Returns what keeps the place of Trainer's loader. Any but the usual one is left to `resumable`."""
    if not prepared_loader.is_prepared(loader) or type(loader).__name__ != "DataLoaderShard":
        return resumable(loader)
    inner = loader.base_dataloader
    is_plain = type(inner) is DataLoader and makes_batches_as_torch_does(inner)
    leaves_generators_alone = set(loader.rng_types or ()) <= {"generator"}
    if is_plain and leaves_generators_alone and not (isinstance(inner.dataset, IterableDataset) or loader.skip_batches):
        return ShardedLoader(loader)
    return resumable(loader)


class ShardedLoader(Loader):
    """Accelerate's loader over a map-style dataset, with a `Rebuilt` doing the work of the torch loader inside it.

    Accelerate always holds one batch that the loop hasn't had. So the place is that of the `Rebuilt` from just before
    it gave that batch, with the global generators of that moment, and a resume makes that one batch again. The name of
    this class is stored in checkpoints.
    """

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._inner = Rebuilt(loader.base_dataloader)
        self._before_last_batch: dict[str, Any] | None = None

    def __len__(self) -> int:
        return len(self._loader)

    def _setup(self) -> dict[str, Any]:
        return {**self._inner._setup(), "kind": "Accelerate's sharded loader"}

    def _place(self) -> dict[str, Any]:
        # An evaluation may have drawn from the collator's generator since the last batch was made.
        return (self._before_last_batch or self._mark()) | {"dataset_generators": self._inner._dataset_generators.get()}

    def _go_to(self, state: Mapping[str, Any]) -> None:
        self._inner._take_place(state["inner"], refilled=False)
        own = state.get("dataset_generators", {})
        self._inner._dataset_generators.set(own)
        if self._position > 0:
            self._before_last_batch = {
                "inner": state["inner"],
                "generators": state["generators"],
                "dataset_generators": own,
            }

    def _check_generators(self, state: Mapping[str, Any]) -> None:
        self._inner._check_generators(state["inner"])
        self._inner._dataset_generators.check(state.get("dataset_generators", {}))
        GLOBAL.check(state["generators"])

    def _notes(self, state: Mapping[str, Any]) -> list[str]:
        return self._inner._notes(state["inner"])

    def _abandon(self) -> None:
        if self._inner.epoch == self._epoch:  # Otherwise Accelerate has already read it to its end.
            self._inner._abandon()

    def _rewind(self) -> None:
        self._before_last_batch = None
        if self._inner.epoch != self._epoch or self._inner.position > 0:
            self._inner._start_epoch(self._epoch)

    def _open(self) -> Iterator[Any]:
        open_once_as(self._loader.base_dataloader, self._inner_batches())
        batches: Iterator[Any] = iter(self._loader)
        return batches

    def _mark(self) -> dict[str, Any]:
        return {"inner": self._inner.state_dict(), "generators": GLOBAL.get()}

    def _inner_batches(self) -> Iterator[Any]:
        restored = self._before_last_batch
        if restored:
            # Accelerate has just reset the samplers and their generators, as it does for any new pass.
            self._inner._take_place(restored["inner"], refilled=False)
        batches = iter(self._inner)
        try:
            if restored:
                with GLOBAL.borrowed():
                    GLOBAL.set(restored["generators"])
                    batch = next(batches)
                self._inner._dataset_generators.set(restored["dataset_generators"])
                yield batch
            while True:
                self._before_last_batch = self._mark()
                yield next(batches)
        except StopIteration:
            return
