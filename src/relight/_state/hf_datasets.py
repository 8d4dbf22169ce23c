"""Detects and works around the habits of Hugging Face's streaming datasets that would spoil a resume."""

from collections.abc import Iterator
from typing import Any


def is_stream(value: Any) -> bool:
    """Whether `value` is a streaming dataset. It goes by an attribute, to avoid importing `datasets`."""
    return "_starting_state_dict" in getattr(value, "__dict__", ())


def forget_loaded_state(dataset: Any) -> None:
    """Clears a loaded state, which a streaming dataset keeps for good and would start every later pass from."""
    for stream in _streams(dataset):
        stream.load_state_dict({})


def has_shuffle_buffer(dataset: Any) -> bool:
    """Whether a streaming dataset shuffles through a buffer, whose waiting samples its state leaves out."""
    return any(_shuffles(stream._ex_iterable) for stream in _streams(dataset))


def _streams(dataset: Any) -> Iterator[Any]:
    """The streaming datasets among `dataset` and its attributes."""
    attributes = getattr(dataset, "__dict__", {}).values()
    return filter(is_stream, (dataset, *attributes))


def _shuffles(stage: Any) -> bool:
    """Whether a stage of a dataset's pipeline, or any stage that feeds it, has a shuffle buffer."""
    if stage is None:
        return False
    if type(stage).__name__ == "BufferShuffledExamplesIterable":
        return True
    inputs = [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]
    return any(map(_shuffles, inputs))
