"""The objects that decide a loader's order: its samplers, the samplers inside those, and the loaders it wraps."""

import copy
import inspect
import random
from collections.abc import Iterable, Iterator
from typing import Any, TypedDict, TypeVar

import torch.utils.data

from relight._data.generators import GENERATOR_TYPES, AnyGenerator, Generators

T = TypeVar("T")

# The attributes in which loaders and samplers keep the ones that they wrap.
_LINKS = ("base_dataloader", "dataloader", "_dataloader", "loader", "_loader", "batch_sampler", "sampler")
# Where an object with `set_epoch` may keep its epoch. Accelerate's loaders call it `iteration`.
_EPOCH_ATTRIBUTES = ("epoch", "_epoch", "iteration")


class SourcesState(TypedDict):
    """The stored form of `OrderSources`."""

    states: list[Any]  # one for each source that has `state_dict`
    epochs: list[int | None]  # one for each source that has `set_epoch`, or None if it doesn't show its epoch


def has_state(value: Any) -> bool:
    """Whether anyone can ask for its state and give it back. Some streams' methods need facts from their own loader."""
    if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
        return False
    return _accepts(value.state_dict) and _accepts(value.load_state_dict, {})


def _accepts(method: Any, *arguments: object) -> bool:
    try:
        inspect.signature(method).bind(*arguments)
    except TypeError:
        return False
    except ValueError:  # A method that is written in C may have no signature to tell.
        pass
    return True


def tell_epoch(value: object, epoch: int) -> None:
    """Calls the `set_epoch` of a dataset or sampler, if it has one."""
    if hasattr(value, "set_epoch"):
        value.set_epoch(epoch)


class OrderSources:
    """Everything that can be reached from one sampler or loader, and how it all stood when the pass opened.

    A resume draws the pass again from its start. So in the middle of a pass, the state to store is the one from
    when the pass opened, and this class keeps it.

    Attributes:
        all: The samplers and loaders, outermost first.
        generators: The global generators, and those that the samplers and loaders hold as attributes.
    """

    def __init__(self, root: object, dataset: object = None) -> None:
        """Finds the sources under `root`. Of `dataset`, only the epoch is set and stored."""
        self.all = _distinct(_walk(root))
        self.generators = Generators(_distinct(_generators_of(self.all)))
        # Asking a torch loader for its state would start it.
        self._stateful = [
            source for source in self.all if has_state(source) and not isinstance(source, torch.utils.data.DataLoader)
        ]
        self._with_epoch: list[Any] = [source for source in (*self.all, dataset) if hasattr(source, "set_epoch")]
        self._at_opening: SourcesState | None = None

    def describe(self) -> str:
        """Counts what has state. The text is part of a loader's stored setup, so its wording must stay."""
        return (
            f"{len(self.generators.own)} generators, {len(self._stateful)} with state_dict, "
            f"{len(self._with_epoch)} with set_epoch"
        )

    @property
    def have_epochs(self) -> bool:
        """Whether any source, or the dataset, has `set_epoch`."""
        return bool(self._with_epoch)

    @property
    def have_state(self) -> bool:
        """Whether any source has a generator or a `state_dict` of its own."""
        return bool(self.generators.own or self._stateful)

    def set_epoch(self, epoch: int) -> None:
        for source in self._with_epoch:
            source.set_epoch(epoch)

    def open(self) -> None:
        """Notes how the sources stand as a pass opens. If the pass was open before, puts them back as they were."""
        if self._at_opening is None:
            self._at_opening = self.state_dict()
        else:
            self._apply(self._at_opening)

    def close(self) -> None:
        """Ends the pass, so that the sources' live state counts again."""
        self._at_opening = None

    def state_dict(self) -> SourcesState:
        if self._at_opening is not None:
            return self._at_opening
        return {
            "states": [copy.deepcopy(source.state_dict()) for source in self._stateful],
            "epochs": [_epoch_of(source) for source in self._with_epoch],
        }

    def load_state_dict(self, state: SourcesState, *, opened: bool) -> None:
        """Gives the sources a stored state. `opened` says that it is from the opening of a pass that goes on."""
        self._apply(state)
        self._at_opening = state if opened else None

    def _apply(self, state: SourcesState) -> None:
        for source, epoch in zip(self._with_epoch, state["epochs"], strict=True):
            if epoch is not None:
                source.set_epoch(epoch)
        for source, stored in zip(self._stateful, state["states"], strict=True):
            source.load_state_dict(copy.deepcopy(stored))


def _own_attributes(value: object) -> dict[str, Any]:
    """Returns an object's own attributes, without those that a wrapper forwards."""
    return getattr(value, "__dict__", {})


def _walk(source: object) -> Iterator[Any]:
    """Yields `source` and, depth first, all that it wraps. What is reached in two ways comes twice."""
    if source is None:
        return
    yield source
    for link in _LINKS:
        yield from _walk(_own_attributes(source).get(link))


def _distinct(values: Iterable[T]) -> list[T]:
    """Returns each object once, in the order in which they first come. Equal objects count as different."""
    return list({id(value): value for value in values}.values())


def _generators_of(sources: Iterable[object]) -> Iterator[AnyGenerator]:
    for source in sources:
        for value in _own_attributes(source).values():
            # A `SystemRandom` has no state to read.
            if isinstance(value, GENERATOR_TYPES) and not isinstance(value, random.SystemRandom):
                yield value


def _epoch_of(source: object) -> int | None:
    for name in _EPOCH_ATTRIBUTES:
        epoch = getattr(source, name, None)
        if isinstance(epoch, int):
            return epoch
    return None
