"""torchdata's `StatefulDataLoader` and Hugging Face's streaming datasets, whose own two methods fall a little short."""

import random
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from relight._base.tree import Node
from relight._state import hf_datasets
from relight._state.adapters import stateful
from relight._state.component_graph import ComponentGraph

if TYPE_CHECKING:
    from relight._state.restore_planner import RestorePlanner

_LOST_BUFFER = (
    "a streaming dataset's state leaves out its shuffle buffer, so the samples that were in it are skipped; "
    "relight.DataLoader resumes it exactly"
)


def matches(live: Any) -> bool:
    return hf_datasets.is_stream(live) or any(
        base.__name__ == "StatefulDataLoader" and base.__module__.startswith("torchdata.")
        for base in type(live).__mro__
    )


def capture(live: Any, path: str, graph: ComponentGraph) -> Node:
    return stateful.capture(_mended(live), path, graph)


def fit(live: Any, stored: Any, path: str, planner: "RestorePlanner") -> Callable[[], None]:
    return stateful.fit(_mended(live), stored, path, planner)


def _mended(live: Any) -> Any:
    return StreamingDataset(live) if hf_datasets.is_stream(live) else StatefulDataLoader(live)


class StatefulDataLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def state_dict(self) -> Any:
        # Asking a loader that hasn't started would start it, ahead of the script's `set_epoch` and seeding.
        if self._loader._iterator is None:
            return self._loader.next_iter_state or {}
        return self._loader.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self._loader.next_iter_state = None
        self._loader.load_state_dict(state)
        vars(self._loader).pop("_get_iterator", None)
        if state:
            self._loader._get_iterator = self._reopen

    def _reopen(self) -> Any:
        """The unbroken run drew this iterator's seed before the save, so it must not be drawn again."""
        del self._loader._get_iterator
        python, numpy = random.getstate(), np.random.get_state(legacy=False)
        with torch.random.fork_rng(devices=[]):
            iterator = self._loader._get_iterator()
        random.setstate(python)
        np.random.set_state(numpy)
        return iterator

    def _relight_check(self, state: Any) -> list[str]:
        notes = [_LOST_BUFFER] if state and hf_datasets.has_shuffle_buffer(self._loader.dataset) else []
        if state and self._loader.num_workers:
            notes.append(
                "StatefulDataLoader doesn't store its workers' generators, so any random augmentation differs; "
                "relight.DataLoader and relight.resumable do"
            )
        return notes


class StreamingDataset:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def state_dict(self) -> Any:
        return self._dataset.state_dict()

    def load_state_dict(self, state: Any) -> None:
        # It ignores a state from another epoch than its own.
        self._dataset.set_epoch(state.get("epoch", self._dataset.epoch))
        self._dataset.load_state_dict(state)
        # Until this has run, which iterating does, a save would store the start of the data.
        self._dataset._prepare_ex_iterable_for_iteration()

    def _relight_check(self, state: Any) -> list[str]:
        return [_LOST_BUFFER] if hf_datasets.has_shuffle_buffer(self._dataset) else []
