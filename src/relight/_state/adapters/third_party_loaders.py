"""The adapter for torchdata's `StatefulDataLoader` and Hugging Face's streaming datasets.

Their own `state_dict` and `load_state_dict` fall a little short of an exact resume, so each is wrapped in a class
that mends them, and then treated as any other stateful object. The names of those classes are stored in checkpoints.
"""

import random
from typing import Any

import numpy as np
import torch

from relight._base.tree import Node
from relight._state import hf_datasets
from relight._state.adapter_interface import Planner
from relight._state.adapters import stateful
from relight._state.component_graph import ComponentGraph
from relight._state.thunks import Action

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


def plan_restore(live: Any, stored: Any, path: str, planner: Planner) -> Action:
    return stateful.plan_restore(_mended(live), stored, path, planner)


def _mended(live: Any) -> "StreamingDataset | StatefulDataLoader":
    if hf_datasets.is_stream(live):
        return StreamingDataset(live)
    return StatefulDataLoader(live)


class StatefulDataLoader:
    """Gets state into and out of torchdata's loader without starting it or drawing from the global generators."""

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
        # An earlier restore may have left its override of this method on the instance.
        vars(self._loader).pop("_get_iterator", None)
        if state:
            self._loader._get_iterator = self._reopen

    def _reopen(self) -> Any:
        """Makes the first iterator after a restore, and leaves the global generators as they were.

        The unbroken run drew this iterator's seed before the save, so the resumed run must not draw it again.
        """
        del self._loader._get_iterator
        python_state = random.getstate()
        numpy_state = np.random.get_state(legacy=False)
        with torch.random.fork_rng(devices=[]):
            iterator = self._loader._get_iterator()
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        return iterator

    def _relight_check(self, state: Any) -> list[str]:
        if not state:  # The loader hadn't started, so nothing can have been lost.
            return []
        notes = []
        if hf_datasets.has_shuffle_buffer(self._loader.dataset):
            notes.append(_LOST_BUFFER)
        if self._loader.num_workers:
            notes.append(
                "StatefulDataLoader doesn't store its workers' generators, so any random augmentation differs; "
                "relight.DataLoader and relight.resumable do"
            )
        return notes


class StreamingDataset:
    """Loads a state into a streaming dataset so that it takes effect at once, whatever its epoch."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def state_dict(self) -> Any:
        return self._dataset.state_dict()

    def load_state_dict(self, state: Any) -> None:
        # The dataset ignores a state from another epoch than its own.
        self._dataset.set_epoch(state.get("epoch", self._dataset.epoch))
        self._dataset.load_state_dict(state)
        # Until this has run, which iterating does, a save would store the start of the data.
        self._dataset._prepare_ex_iterable_for_iteration()

    def _relight_check(self, state: Any) -> list[str]:
        return [_LOST_BUFFER] if hf_datasets.has_shuffle_buffer(self._dataset) else []
