"""Habits of Hugging Face's streaming datasets that would spoil a resume."""

from collections.abc import Iterator
from typing import Any


def is_stream(value: Any) -> bool:
    """Told without importing `datasets`."""
    return "_starting_state_dict" in getattr(value, "__dict__", ())


def forget_loaded_state(dataset: Any) -> None:
    """They keep a loaded state for good, and would start every later pass from it."""
    for stream in _streams(dataset):
        stream.load_state_dict({})


def has_shuffle_buffer(dataset: Any) -> bool:
    """Their state leaves out the samples that wait in the buffer, which a resume from it would never see."""
    return any(_buffers(stream._ex_iterable) for stream in _streams(dataset))


def _streams(dataset: Any) -> Iterator[Any]:
    """The dataset itself or those that it wraps."""
    return filter(is_stream, (dataset, *getattr(dataset, "__dict__", {}).values()))


def _buffers(stage: Any) -> bool:
    if stage is None:
        return False
    inner = [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]
    return type(stage).__name__ == "BufferShuffledExamplesIterable" or any(map(_buffers, inner))
