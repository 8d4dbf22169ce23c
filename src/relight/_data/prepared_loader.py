"""The loaders that `accelerator.prepare` returns, as components.

The script goes on iterating Accelerate's own object, so that object's passes are led through a `Tracker`.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from relight._base.errors import UnsupportedValueError
from relight._data.loader import Loader
from relight._data.order_sources import OrderSources
from relight._data.replayed_loader import Replayed
from relight._state.adapter_interface import AdapterTable
from relight._state.capture import capture
from relight._state.component_graph import contents
from relight._torch import accelerate_internals

_REMEDY = "; call relight.accelerate.state(accelerator) once before the loop"
_FOLLOWERS: "weakref.WeakKeyDictionary[Any, weakref.ref[Loader]]" = weakref.WeakKeyDictionary()


def is_prepared(value: Any) -> bool:
    # `type` sees through their `__class__`, which claims to be torch's.
    return any(
        c.__name__ == "DataLoaderAdapter" and c.__module__.startswith("accelerate.") for c in type(value).__mro__
    )


def track(loader: Any) -> Loader:
    """What knows a loader's place. For a prepared one that nothing follows yet, a `Tracker` is put in."""
    return loader if isinstance(loader, Loader) else _follower(loader, Tracker)


def track_all(state: Mapping[str, Any]) -> None:
    """Puts a `Tracker` into each prepared loader of `state` that nothing follows yet. This changes its class."""
    for value in _values_in(state):
        if is_prepared(value):
            track(value)


def loaders_in(state: Mapping[str, Any]) -> list[Loader]:
    """The loaders of `state` that know their place. It changes nothing, so an untracked loader is left out."""
    loaders = []
    for value in _values_in(state):
        if isinstance(value, Loader):
            loaders.append(value)
        elif is_prepared(value) and value in _FOLLOWERS and (follower := _FOLLOWERS[value]()) is not None:
            loaders.append(follower)
    return loaders


def _values_in(state: Mapping[str, Any]) -> Iterator[Any]:
    for name, component in state.items():
        for _, value in contents(component, name):
            yield value


def wrap(loader: Any) -> Loader:
    """For `resumable`. A loader has one follower, or each would skip the batches that were used."""
    return _follower(loader, Replayed)


def _follower(loader: Any, make: Callable[[Any], Loader]) -> Loader:
    follower = _FOLLOWERS[loader]() if loader in _FOLLOWERS else None
    if follower is None:
        follower = make(loader)
        _FOLLOWERS[loader] = weakref.ref(follower)
    return follower


@functools.cache
def _tracked(cls: type) -> type:
    return type(cls.__name__, (cls,), {"__iter__": lambda loader: iter(loader._relight_tracker)})


class _Untracked:
    """A prepared loader with the `__iter__` that Accelerate gave it."""

    def __init__(self, loader: Any) -> None:
        self.loader, self._iter = loader, type(loader).__iter__

    def __iter__(self) -> Iterator[Any]:
        batches: Iterator[Any] = self._iter(self.loader)
        return batches

    def __len__(self) -> int:
        return len(self.loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("loader", "set_epoch", "state_dict"):  # or it would count as a part
            raise AttributeError(name)
        return getattr(self.loader, name)


class Tracker(Replayed):
    """Its epoch is Accelerate's `iteration`.

    A pass that began before there was a tracker has no journal to replay. What is left of it is stored instead.
    """

    def __init__(self, loader: Any) -> None:
        running = accelerate_internals.running_pass(loader)
        if not running:
            accelerate_internals.forget_early_start(loader.base_dataloader)
        self._seedable = [part for part in OrderSources(loader).all if type(part).__name__ == "SeedableRandomSampler"]
        for sampler in self._seedable:  # it would make one in its first pass, and seeds it for each
            sampler.generator = sampler.generator or torch.Generator()
        super().__init__(_Untracked(loader))
        self._prepared, self._epoch = loader, loader.iteration
        self._joined: Callable[[], Any] = weakref.ref(running) if running else lambda: None
        self._rest: Mapping[str, Any] | None = None
        loader._relight_tracker = self
        # Plain assignment would meet Accelerate's `__class__` property.
        vars(object)["__class__"].__set__(loader, _tracked(type(loader)))  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        self._catch_up()
        if self._begun:  # Accelerate doesn't count an abandoned pass
            self._start_epoch(self._epoch)
        return super().__iter__()

    def state_dict(self) -> dict[str, Any]:
        self._catch_up()
        state = super().state_dict() | {"rest": self._rest}
        if accelerate_internals.is_running(running := self._joined()):
            state["rest"] = _storable(accelerate_internals.rest_of(running))
            state["position"] = self._position if self._opened else accelerate_internals.position(running)
            # Finding the rest runs the sampler to its end, which draws from its generators.
            state |= self._place()
        return state

    @property
    def epoch(self) -> int:
        if not self._opened:
            self._catch_up()
        return self._epoch

    def _catch_up(self) -> None:
        """The script may have called the loader's own `set_epoch`, or a pass that we didn't lead may have ended."""
        abandoned = self._rest is not None and self._begun and self._joined() is None
        if abandoned or self._epoch != self._prepared.iteration:
            self._start_epoch(self._prepared.iteration)

    def _place(self) -> dict[str, Any]:
        return super()._place() | {"seeds": [sampler.initial_seed for sampler in self._seedable]}

    def _go_to(self, state: Mapping[str, Any]) -> None:
        super()._go_to(state)
        self._rest = state.get("rest")
        for sampler, seed in zip(self._seedable, state.get("seeds", ()), strict=False):
            sampler.initial_seed = seed

    def _rewind(self) -> None:
        super()._rewind()
        self._rest, self._joined = None, lambda: None

    def _notes(self, state: Mapping[str, Any]) -> list[str]:
        notes, rest = super()._notes(state), state.get("rest")
        late = "relight first saw this loader in the middle of a pass, "
        if rest is not None and "keys" not in rest:
            notes.append(f"{late}so the used batches are skipped by count, and a random order differs{_REMEDY}")
        elif rest and rest["keys"] and self.num_workers:
            notes.append(f"{late}so any random augmentation in its workers differs in the rest of it{_REMEDY}")
        return notes

    def _open(self) -> Iterator[Any]:
        if self._rest is None:
            return super()._open()
        rest, base = self._rest, self._prepared.base_dataloader
        if "keys" in rest and not rest["batches"]:
            return self._end_of_pass()
        running: Iterator[Any] = iter(self._loader)
        with self._parts.generators.borrowed():
            if "keys" in rest:
                batches = list(map(_batch_class(base), rest["batches"])) if rest["mapping"] else rest["batches"]
                accelerate_internals.open_once_as(base, accelerate_internals.continued(base, batches, rest["keys"]))
            else:
                next(itertools.islice(running, self._position - 1, None), None)
        self._joined = weakref.ref(running)
        return running

    def _end_of_pass(self) -> Iterator[Any]:
        self._prepared.iteration += 1
        yield from ()


def _storable(rest: tuple[list[Any], list[Any]] | None) -> dict[str, Any]:
    """Empty if only the position can be stored."""
    if rest is None:
        return {}
    batches, keys = rest
    mapping = any(isinstance(batch, Mapping) and not isinstance(batch, dict) for batch in batches)
    stored = {"batches": [dict(batch) for batch in batches] if mapping else batches, "mapping": mapping, "keys": keys}
    try:
        capture(stored, AdapterTable())
    except UnsupportedValueError:
        return {}
    return stored


def _batch_class(loader: Any) -> type:
    """A tokenizer's batch is a mapping of its own class, which only making one can tell."""
    keys = next(iter(loader.batch_sampler or loader.sampler))
    return type(next(accelerate_internals.continued(loader, [], [keys])))
