"""Follows the loaders of Lightning's training and validation loops, and puts them back where they were.

Lightning and the script go on seeing the script's own loaders. Only the iterators come from relight.
"""

import collections
import contextlib
import copy
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader

from relight._base.errors import StateMismatchError
from relight._data.dataset_generators import DatasetGenerators
from relight._data.generators import GLOBAL
from relight._data.loader import Loader
from relight._data.order_sources import OrderSources, has_state
from relight._data.resumable import resumable
from relight._integrations.lightning.overrides import Method, override
from relight._state.adapters import third_party_loaders
from relight._torch import generators


class Follower:
    """Stands for one of the script's loaders in Lightning's iterator, and is the iterator of its pass too."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self._source = loader  # What the batches come from.
        self._keeper: Any = None  # What knows the place.
        self._problem: str | None = None
        self._batches: Iterator[Any] = iter(())
        self._position = 0
        self._has_ended = False
        # Whether the next `iter()` is to leave things as they are, because a resume sees to the pass.
        self.is_held = False

        if third_party_loaders.matches(loader) and isinstance(loader, DataLoader):
            self._keeper = third_party_loaders.StatefulDataLoader(loader)
        elif has_state(loader):
            self._keeper = loader
        else:
            try:
                self._source = self._keeper = resumable(loader)
            except (TypeError, ValueError) as error:
                self._problem = f"the place of a {type(loader).__name__} can't be stored: {error}"

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> "Follower":
        if not self.is_held:
            self._batches = iter(self._source)
            self._position = 0
            self._has_ended = False
        self.is_held = False
        return self

    def __next__(self) -> Any:
        try:
            batch = next(self._batches)
        except StopIteration:
            self._has_ended = True
            raise
        self._position += 1
        return batch

    def place(self, *, goes_on: bool) -> dict[str, Any]:
        """Returns what `go_to` needs. `goes_on` says whether Lightning will ask this pass for another batch."""
        state = None
        if isinstance(self._keeper, Loader):
            if not goes_on:
                self._keeper._close_pass()
            state = self._keeper.state_dict()
        elif self._keeper is not None:
            state = copy.deepcopy(self._keeper.state_dict())
        return {"state": state, "position": self._position, "has_ended": self._has_ended, "length": self._length()}

    def go_to(self, place: Mapping[str, Any] | None, *, goes_on: bool) -> list[str]:
        """Moves to a stored place, or with None, starts anew. Returns why that isn't exact."""
        self._batches = iter(())
        self.is_held = goes_on
        try:
            reasons = self._load(place)
        except StateMismatchError as error:
            return [self._start_again(place, str(error).partition(". ")[0], goes_on=goes_on)]
        assert place is not None
        self._position = place["position"]
        self._has_ended = place["has_ended"]
        is_ours = isinstance(self._keeper, Loader)
        # Another tool's loader applies its state in the next pass, so it is given one even if that is to be dropped.
        if not self._has_ended and (goes_on or not is_ours):
            self._batches = iter(self._source)
            if is_ours:
                self._keeper._count_as_begun()
        return reasons

    def _load(self, place: Mapping[str, Any] | None) -> list[str]:
        if place is None:
            raise StateMismatchError("no place is stored for this loader on this rank")
        if self._keeper is None or place["state"] is None:
            raise StateMismatchError(self._problem or "the place of a loader wasn't stored")
        reasons: list[str] = []
        if hasattr(self._keeper, "_relight_check"):
            reasons = self._keeper._relight_check(place["state"])
        elif getattr(self.loader, "num_workers", 0):
            reasons = [f"{type(self.loader).__name__} may not store its workers' generators, for random augmentation"]
        self._keeper.load_state_dict(place["state"])
        return reasons

    def _start_again(self, place: Mapping[str, Any] | None, problem: str, *, goes_on: bool) -> str:
        if not goes_on:
            return problem
        self._batches = iter(self._source)
        self._position = 0
        self._has_ended = False
        if place is None or place["length"] is None or place["length"] != self._length():
            return f"{problem}, so the rest of this epoch comes from the start of a new pass"
        collections.deque(itertools.islice(self, place["position"]), maxlen=0)
        return f"{problem}, so the batches that were used are passed over by count"

    def _length(self) -> int | None:
        try:
            return len(self)
        except (TypeError, NotImplementedError):
            return None


class _LoopData:
    """The loaders of one loop. It notes the circumstances in which Lightning last asked the script for them."""

    _RELOAD_EPOCH: str
    _SHOULD_RELOAD: str

    def __init__(self, loop: Any) -> None:
        self._loop = loop
        self._followers: list[Any] = []
        self._loaded: dict[str, Any] | None = None
        override(loop, "setup_data", self._set_up)

    def release(self) -> None:
        """Leaves Lightning's objects as they would be without relight, and lets the workers go."""
        combined = self._loop._combined_loader
        if combined is not None and vars(combined).pop("_relight_data", None):
            combined.__class__ = type(combined).__base__
        self._followers = []
        self._loaded = None

    def load_as_before(self, loaded: Mapping[str, Any] | None) -> None:
        """Asks the script for its loaders with the generators, and in the epoch, that the saved run did."""
        loop = self._loop
        trainer = loop.trainer
        if loaded is None:
            loop._combined_loader = None
            return
        counters = trainer.fit_loop.epoch_progress.current
        now = counters.state_dict()
        if trainer.reload_dataloaders_every_n_epochs:
            counters.completed = loaded["epoch"]
            loop._combined_loader = None
        generators.restore(loaded["generators"])
        loop.setup_data()
        counters.load_state_dict(now)
        setattr(loop, self._RELOAD_EPOCH, loaded["reload_epoch"])

    def open(self, combined: Any, original: Method) -> None:
        """Stands in for `iter(combined)`."""
        own_loaders = combined._flattened
        combined._flattened = self._followers
        try:
            original(combined)
        finally:
            combined._flattened = own_loaders

    def before_batch(self) -> None:
        """Called before Lightning takes a batch from its loaders."""

    def _set_up(self, original: Method) -> None:
        loop = self._loop
        will_load = loop._combined_loader is None or getattr(loop, self._SHOULD_RELOAD)
        if not will_load:
            return
        loaded = {"epoch": loop.trainer.current_epoch, "generators": generators.capture()}
        original()
        if loop._combined_loader is not None:
            self._loaded = loaded | {"reload_epoch": getattr(loop, self._RELOAD_EPOCH)}
            self._after_loading()

    def _after_loading(self) -> None:
        pass

    def _follow(self, wanted: Method = lambda _: True) -> None:
        combined = self._loop._combined_loader
        # A loader that the script returns again keeps its follower, and so its persistent workers.
        known = {id(each.loader): each for each in self._followers if isinstance(each, Follower)}
        self._followers = []
        for loader in combined.flattened:
            if wanted(loader):
                loader = known.pop(id(loader)) if id(loader) in known else Follower(loader)
            self._followers.append(loader)
        if "_relight_data" not in vars(combined):
            own_class: type = type(combined)
            combined.__class__ = _followed_subclass(own_class)
        combined._relight_data = self

    def _own_followers(self) -> list[Follower]:
        return [each for each in self._followers if isinstance(each, Follower)]

    def _go_to(self, places: list[Any] | None, *, goes_on: bool) -> list[str]:
        followers = self._own_followers()
        if places is None or len(places) != len(followers):
            places = [None] * len(followers)
        reasons = []
        for follower, place in zip(followers, places, strict=True):
            reasons += follower.go_to(place, goes_on=goes_on)
        return reasons


class ValidationData(_LoopData):
    """Follows those validation loaders that carry something from one pass to the next.

    Generators and samplers with state do, and so do persistent workers. Even the fact that those have been started
    counts, since the pass that starts them draws a seed.
    """

    _RELOAD_EPOCH = "_last_val_dl_reload_epoch"
    _SHOULD_RELOAD = "_should_reload_val_dl"

    def place(self) -> dict[str, Any]:
        """Returns the place between two validations."""
        return {"loaded": self._loaded, "loaders": [each.place(goes_on=False) for each in self._own_followers()]}

    def go_to(self, place: Mapping[str, Any], *, is_own: bool) -> list[str]:
        trainer = self._loop.trainer
        if place["loaded"] and not trainer.enable_validation:
            return ["the saved fit had a validation, and this one has none"]
        trainer.validating = True
        self.load_as_before(place["loaded"])
        trainer.training = True
        if place["loaded"] is None or not is_own:
            return []
        return self._go_to(place["loaders"], goes_on=False)

    def _after_loading(self) -> None:
        self._follow(_carries_state)


class TrainingData(_LoopData):
    """Follows the training loaders.

    Attributes:
        awaits_resume: Whether the pass that Lightning opens as it loads them would only be thrown away.
    """

    _RELOAD_EPOCH = "_last_train_dl_reload_epoch"
    _SHOULD_RELOAD = "_should_reload_train_dl"

    def __init__(self, fit_loop: Any) -> None:
        super().__init__(fit_loop)
        self.awaits_resume = False
        # Lightning reads one batch ahead in loaders without a length. This is the place from before it last did.
        self._before_read_ahead: dict[str, Any] | None = None
        # This is called when the loaders are final, just before their first pass opens.
        override(fit_loop, "_load_combined_loader_states", self._before_first_pass)

    def before_batch(self) -> None:
        if self._reads_ahead():
            self._before_read_ahead = self._pass_place(goes_on=True) | {"generators": GLOBAL.get()}

    def place(self, *, goes_on: bool) -> dict[str, Any]:
        """Returns the place. `goes_on` says whether Lightning will take more batches from the current pass."""
        if goes_on and self._reads_ahead():
            assert self._before_read_ahead
            place = self._before_read_ahead
        else:
            place = self._pass_place(goes_on=goes_on)
        return place | {"loaded": self._loaded, "fetched": self._loop._data_fetcher.fetched}

    def go_to(self, place: Mapping[str, Any], *, is_own: bool) -> list[str]:
        """Moves to a stored place, and returns why that isn't exact. `is_own` says that this rank stored it."""
        fetcher = self._loop._data_fetcher
        reasons = self._go_to(place["loaders"] if is_own else None, goes_on=place["goes_on"])
        if not place["goes_on"]:
            return reasons
        combined = self._loop._combined_loader
        fetcher.iterator = iter(combined)
        fetcher.reset()
        combined._iterator._idx = place["index"]
        if len(place["consumed"]) == len(self._followers):
            combined._iterator._consumed = list(place["consumed"])
        if self._reads_ahead():
            if "generators" in place:
                GLOBAL.check(place["generators"])
                GLOBAL.set(place["generators"])
            with contextlib.suppress(StopIteration):
                fetcher.batches.append(next(fetcher))
        fetcher.fetched = place["fetched"]
        return reasons

    def _before_first_pass(self, original: Method) -> None:
        original()
        self._follow()
        for follower in self._own_followers():
            follower.is_held = self.awaits_resume

    def _reads_ahead(self) -> bool:
        fetcher = self._loop._data_fetcher
        return fetcher.length is None and hasattr(fetcher, "batches")

    def _pass_place(self, *, goes_on: bool) -> dict[str, Any]:
        iterator = self._loop._combined_loader._iterator
        return {
            "goes_on": goes_on,
            "loaders": [follower.place(goes_on=goes_on) for follower in self._own_followers()],
            "index": iterator._idx,
            "consumed": list(getattr(iterator, "_consumed", ())),
        }


def _carries_state(loader: Any) -> bool:
    if not isinstance(loader, DataLoader):
        return isinstance(loader, Loader)
    has_generators = bool(DatasetGenerators(loader.dataset, loader.collate_fn).live())
    return loader.persistent_workers or has_generators or OrderSources(loader).have_state


@functools.cache
def _followed_subclass(cls: Any) -> type:
    """A subclass of Lightning's `CombinedLoader`. Python looks for the methods of iteration on the class."""

    def open_pass(combined: Any) -> Any:
        combined._relight_data.open(combined, cls.__iter__)
        return combined

    def next_batch(combined: Any) -> Any:
        combined._relight_data.before_batch()
        return cls.__next__(combined)

    return type(cls.__name__, (cls,), {"__iter__": open_pass, "__next__": next_batch})
