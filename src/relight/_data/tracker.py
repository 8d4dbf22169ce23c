"""Keeps the place of a loader that Accelerate has prepared, while the script goes on iterating Accelerate's object."""

import functools
import itertools
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from relight._base.errors import UnsupportedValueError
from relight._data.order_sources import OrderSources
from relight._data.replayed_loader import Replayed
from relight._state.adapter_interface import AdapterTable
from relight._state.capture import capture
from relight._torch import accelerate_internals


class Tracker(Replayed):
    """Sits inside a prepared loader, whose passes it leads and whose `iteration` it takes as its epoch.

    Making one changes the loader's class to a subclass whose `__iter__` is the tracker's. From then on the loader
    owns the tracker. The name of this class is stored in checkpoints.

    A pass that began before there was a tracker has no `GeneratorLog` to replay. The tracker joins such a pass, and
    stores its rest instead: the batches that were read ahead, and the keys of those after them. Where those can't be
    had, the rest is an empty dict, and a resume skips the used batches by count.
    """

    def __init__(self, loader: Any) -> None:
        running = accelerate_internals.running_pass(loader)
        if running is None:
            accelerate_internals.forget_early_start(loader.base_dataloader)
        self._seedable_samplers = _seedable_samplers(loader)
        for sampler in self._seedable_samplers:
            # It would make a generator in its first pass, too late for `OrderSources` to find. Making it now
            # changes no order, since the sampler seeds it for each pass.
            sampler.generator = sampler.generator or torch.Generator()
        super().__init__(_Untracked(loader))
        self._prepared = loader
        self._epoch = loader.iteration
        # Accelerate's generator for a pass that has no log. The reference is weak, so that leaving the loop ends it.
        self._joined: weakref.ref[Iterator[Any]] | None = None
        if running is not None:
            self._joined = weakref.ref(running)
        # The rest of such a pass, as it was restored from a checkpoint.
        self._rest: Mapping[str, Any] | None = None
        _lead_passes(loader, self)

    def __iter__(self) -> Iterator[Any]:
        self._catch_up()
        return super().__iter__()

    def skip(self, n: int) -> None:
        """Passes over the next `n` batches, as `Loader.skip` does."""
        self._catch_up()
        joined = self._joined_pass()
        if n > 0 and joined is not None and not self._opened and accelerate_internals.is_running(joined):
            # This pass doesn't come through the tracker, and Accelerate counts its batches and its end.
            n -= sum(1 for _ in itertools.islice(joined, n))
            self._catch_up()
        super().skip(n)

    def state_dict(self) -> dict[str, Any]:
        """Returns the loader's place, with the rest of a pass that began before there was a tracker."""
        self._catch_up()
        state = super().state_dict()
        state["rest"] = self._rest
        joined = self._joined_pass()
        if accelerate_internals.is_running(joined):
            state["rest"] = _storable_rest(joined)
            if not self._opened:
                # The batches of this pass didn't come through the tracker, so only Accelerate has counted them.
                state["position"] = accelerate_internals.position(joined)
            # Finding the rest ran the sampler to its end, which drew from its generators.
            state.update(self._place())
        return state

    @property
    def epoch(self) -> int:
        """The 0-based number of the current pass. It is Accelerate's count, which a `break` doesn't raise."""
        if not self._opened:
            self._catch_up()
        return self._epoch

    def _epoch_after_break(self) -> int:
        # Accelerate doesn't count an abandoned pass, so the same epoch starts again.
        return self._epoch

    def _joined_pass(self) -> Iterator[Any] | None:
        if self._joined is None:
            return None
        return self._joined()

    def _catch_up(self) -> None:
        """Follows what happened out of the tracker's sight.

        The script may have called the prepared loader's own `set_epoch`, or a joined pass may have ended or been left.
        """
        restored_rest_was_left = self._rest is not None and self._begun and self._joined_pass() is None
        if restored_rest_was_left or self._epoch != self._prepared.iteration:
            self._start_epoch(self._prepared.iteration)

    def _place(self) -> dict[str, Any]:
        return {**super()._place(), "seeds": [sampler.initial_seed for sampler in self._seedable_samplers]}

    def _go_to(self, state: Mapping[str, Any]) -> None:
        super()._go_to(state)
        self._rest = state.get("rest")
        for sampler, seed in zip(self._seedable_samplers, state.get("seeds", ()), strict=False):
            sampler.initial_seed = seed

    def _rewind(self) -> None:
        super()._rewind()
        self._rest = None
        self._joined = None

    def _notes(self, state: Mapping[str, Any]) -> list[str]:
        notes = super()._notes(state)
        rest = state.get("rest")
        if rest is None:
            return notes
        if "keys" not in rest:
            notes.append(_joined_late_note("the used batches are skipped by count, and a random order differs"))
        elif rest["keys"] and self.num_workers:
            notes.append(_joined_late_note("any random augmentation in its workers differs in the rest of it"))
        return notes

    def _open(self) -> Iterator[Any]:
        rest = self._rest
        if rest is None:
            return super()._open()
        has_keys = "keys" in rest
        if has_keys and not rest["batches"]:
            # Accelerate reads one batch ahead, so with none in hand the save came at the last one.
            return self._end_of_pass()
        running: Iterator[Any] = iter(self._loader)
        with self._sources.generators.borrowed():
            if has_keys:
                _continue_with(self._prepared.base_dataloader, rest)
            else:
                _skip(running, self._position)
        self._joined = weakref.ref(running)
        return running

    def _end_of_pass(self) -> Iterator[Any]:
        """Yields no batch, and when asked for one, counts the pass as Accelerate would have at its end."""
        self._prepared.iteration += 1
        yield from ()


class _Untracked:
    """A prepared loader with the `__iter__` that Accelerate gave it, which is what a tracker iterates."""

    def __init__(self, loader: Any) -> None:
        # `OrderSources` finds the prepared loader through the name of this attribute.
        self.loader = loader
        self._original_iter = type(loader).__iter__

    def __iter__(self) -> Iterator[Any]:
        batches: Iterator[Any] = self._original_iter(self.loader)
        return batches

    def __len__(self) -> int:
        return len(self.loader)

    def __getattr__(self, name: str) -> Any:
        # With `set_epoch` or `state_dict`, `OrderSources` would handle the loader twice. `loader` is only asked for
        # here while a copy is being made, and forwarding it would never end.
        if name.startswith("_") or name in ("loader", "set_epoch", "state_dict"):
            raise AttributeError(name)
        return getattr(self.loader, name)


def _seedable_samplers(loader: object) -> list[Any]:
    """Returns those of Accelerate's samplers in `loader` that shuffle by their `initial_seed` and the epoch."""
    return [source for source in OrderSources(loader).all if type(source).__name__ == "SeedableRandomSampler"]


def _lead_passes(loader: Any, tracker: Tracker) -> None:
    """Makes `iter(loader)` return `iter(tracker)`. Python looks for `__iter__` on the class, so that must change."""
    loader._relight_tracker = tracker
    # Plain assignment would meet Accelerate's own `__class__` property.
    class_descriptor = vars(object)["__class__"]
    loader_class: type = type(loader)
    class_descriptor.__set__(loader, _tracked_subclass(loader_class))


@functools.cache
def _tracked_subclass(cls: type) -> type:
    return type(cls.__name__, (cls,), {"__iter__": lambda loader: iter(loader._relight_tracker)})


def _joined_late_note(consequence: str) -> str:
    return (
        f"relight first saw this loader in the middle of a pass, so {consequence}; "
        "call relight.accelerate.state(accelerator) once before the loop"
    )


def _storable_rest(joined: Iterator[Any] | None) -> dict[str, Any]:
    """Returns what is left of a joined pass, or an empty dict if that can't be found or can't be stored."""
    rest = accelerate_internals.drain_rest(joined)
    if rest is None:
        return {}
    batches, keys = rest
    # A tokenizer's batch is a mapping of its own class, which is stored as a plain dict.
    has_own_class = any(isinstance(batch, Mapping) and not isinstance(batch, dict) for batch in batches)
    if has_own_class:
        batches = [dict(batch) for batch in batches]
    stored = {"batches": batches, "mapping": has_own_class, "keys": keys}
    try:
        # This is only a trial, so that a batch which can't be stored doesn't fail the whole save.
        capture(stored, AdapterTable())
    except UnsupportedValueError:
        return {}
    return stored


def _continue_with(torch_loader: DataLoader[Any], rest: Mapping[str, Any]) -> None:
    """Has the next pass of the torch loader inside a prepared one give the stored `rest`."""
    batches = rest["batches"]
    if rest["mapping"]:
        batch_class = _batch_class(torch_loader)
        batches = [batch_class(batch) for batch in batches]
    continued = accelerate_internals.continued(torch_loader, batches, rest["keys"])
    accelerate_internals.open_once_as(torch_loader, continued)


def _batch_class(torch_loader: DataLoader[Any]) -> type:
    """Returns the class of the loader's batches, which only making one can tell."""
    keys = next(iter(torch_loader.batch_sampler or torch_loader.sampler))
    batch = next(accelerate_internals.continued(torch_loader, [], [keys]))
    return type(batch)


def _skip(batches: Iterator[Any], count: int) -> None:
    """Reads `count` batches and throws them away."""
    next(itertools.islice(batches, count - 1, None), None)
