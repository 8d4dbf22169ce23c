"""What the two kinds of `resumable` loader share."""

from collections.abc import Mapping, Sized
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset

from relight._data.generator_log import GeneratorLog
from relight._data.generators import read_state, write_state
from relight._data.loader import Loader
from relight._data.order_sources import OrderSources
from relight._data.worker_pool import require_order

GAPS = (
    "the {} shared the global generators with the training loop for too long to be replayed draw for draw, so an "
    "order that depends on them differs; give it a generator of its own, or use relight.DataLoader"
)


class Wrapper(Loader):
    """Keeps what lives in the training process: the samplers, their generators, and what a pass drew from those."""

    def __init__(self, loader: Any, *, checked: bool = False) -> None:
        super().__init__(loader)
        self._dataset = getattr(loader, "dataset", None)
        self._parts = OrderSources(loader, self._dataset)
        self._journal = GeneratorLog(self._parts.generators, checked=checked)
        # Accelerate's loaders claim to be torch's, and keep a real one inside.
        self._inner = [part for part in self._parts.all if issubclass(type(part), torch.utils.data.DataLoader)]
        for inner in self._inner:
            require_order(inner)

    def __len__(self) -> int:
        return len(self._loader)

    def set_epoch(self, epoch: int) -> None:
        """Also tells the samplers and the dataset, which otherwise stay at the epoch that the script gives them."""
        super().set_epoch(epoch)
        if self.position == 0:
            self._parts.set_epoch(epoch)

    def _setup(self) -> dict[str, Any]:
        return {
            "kind": f"a resumable() loader, {type(self).__name__.lower()}",
            "the number of ranks": dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1,
            "num_workers": sum(inner.num_workers for inner in self._inner),
            "batch_size": getattr(getattr(self._loader, "batch_sampler", None), "batch_size", None),
            "the dataset's length": len(self._dataset) if self._is_map_style() else None,  # type: ignore[arg-type]
            "what it is made of": self._parts.describe(),
        }

    def _is_map_style(self) -> bool:
        return isinstance(self._dataset, Sized) and not isinstance(self._dataset, IterableDataset)

    def _place(self) -> dict[str, Any]:
        return {
            "parts": self._parts.state_dict(),
            "generators": [read_state(generator) for generator in self._parts.generators.own],
            "journal": self._journal.state_dict(),
        }

    def _go_to(self, state: Mapping[str, Any]) -> None:
        self._journal.load_state_dict(state["journal"])
        self._parts.load_state_dict(state["parts"], opened=self._journal.calls > 0)
        for generator, stored in zip(self._parts.generators.own, state["generators"], strict=True):
            write_state(generator, stored)

    def _rewind(self) -> None:
        self._parts.close()
        self._journal.clear()
