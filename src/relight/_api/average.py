"""`relight.average`: the mean of several checkpoints' weights, computed as it is written."""

import math
import numbers
import os
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, TypeGuard

import numpy as np
import torch

from relight._api.checkpoint import StorageOptions, open_source
from relight._api.convert import Converted, label_of
from relight._api.restore import per_rank_paths
from relight._api.saver import Saver, SaveRequest
from relight._api.side_files import CheckpointFiles, tree_of_files
from relight._api.single_folder import SingleFolder
from relight._base.boxes import Box, slabs
from relight._base.errors import CheckpointWarning, RunConflictError, StateMismatchError, UnsupportedValueError
from relight._base.text import shorten
from relight._base.tree import Node, Opaque, map_tree, walk
from relight._native import commits
from relight._native.stager import SaveSettings
from relight._ranks.world import World
from relight._source.metadata import FILES
from relight._source.source import Damage, Source
from relight._source.stored_tensors import Piece, Request, StoredTensor
from relight._storage import Location, locate
from relight._torch import dtypes

_BATCH = 1 << 21  # elements that are summed at once
_NOT_ELEMENTWISE = ("sparse", "quantized", "subclass")  # The mean of their parts isn't their mean.


def average(
    checkpoints: Iterable[Location],
    destination: Location,
    *,
    weights: Iterable[float] | None = None,
    component: str = "model",
    storage_options: StorageOptions = None,
) -> Converted:
    """Writes the mean of one component over several checkpoints, of any formats and layouts. It is never collective.

    The sums are in float64, and the memory that this takes doesn't depend on the size of the model. Tensors that aren't
    floating-point, and any other values, are those of the last checkpoint. So are the step and the config.

    Args:
        checkpoints: Paths or `Checkpoint`s.
        destination: The folder or URL for the new relight checkpoint. It must not hold one already.
        weights: A number for each checkpoint. They are divided by their sum. By default they are all equal.
        component: The name of the component to average.
        storage_options: Credentials and other settings for a bucket.

    Returns:
        A `Converted`.

    Raises:
        StateMismatchError: The checkpoints differ in their tensors' names, shapes or dtypes. The message lists those.

    Example:
        with relight.Checkpointer("runs/averaged", {"model": model}) as checkpointer:
            for step in range(1, 6):
                train_on(dataset[step])
                checkpointer.save(step)

        relight.average(relight.list_checkpoints("runs/averaged")[-3:], "mean")
        relight.restore({"model": model}, "mean")
    """
    if isinstance(checkpoints, str | os.PathLike):
        raise TypeError("average takes a list of checkpoints, such as relight.list_checkpoints(run)[-5:]")
    sources = [open_source(checkpoint, storage_options) for checkpoint in checkpoints]
    if not sources:
        raise ValueError("there are no checkpoints to average")
    mean = _MeanSource(sources, _checked_weights(weights, len(sources)), component)
    folder = locate(destination, storage_options)
    if commits.is_checkpoint(folder):
        raise RunConflictError(f"{folder} holds a checkpoint, so nothing was written. Name a new folder.")

    last = sources[-1]
    label = label_of(last, step=last.step, epoch=last.epoch, metrics={}, partial=False)
    state = mean.contents()
    publications = {name: publication for name, publication in last.publications().items() if name in state}
    if files := tree_of_files(CheckpointFiles(last), publications):
        state[FILES] = files
    request = SaveRequest(components=state, label=label, is_live=False, source=mean)
    saver = Saver(SaveSettings())
    saver.save(request, SingleFolder(folder), World(collective=False).meet("average"))
    for note in mean.notes:
        warnings.warn(note, CheckpointWarning, stacklevel=2)
    return Converted(folder.location, "relight", saver.costs.last.bytes, tuple(mean.notes))


def _checked_weights(weights: Iterable[float] | None, count: int) -> list[float]:
    if weights is None:
        return [1.0] * count
    if isinstance(weights, Mapping | Set) or not isinstance(weights, Iterable):
        raise ValueError(f"weights must be a list with a number for each checkpoint, not {weights!r}")
    given = [weight.item() if _is_one_number(weight) else weight for weight in weights]
    if len(given) != count:
        raise ValueError(f"there are {count} checkpoints, but {len(given)} weights")
    are_numbers = all(isinstance(weight, numbers.Real) for weight in given)
    if not are_numbers or not math.isfinite(sum(given)) or sum(given) == 0:
        raise ValueError(f"weights must be finite numbers whose sum isn't 0, not {given}")
    return [float(weight) for weight in given]


def _is_one_number(weight: Any) -> TypeGuard[torch.Tensor]:
    return isinstance(weight, torch.Tensor) and weight.numel() == 1


class _MeanTensor(StoredTensor):
    """The mean of one tensor from each checkpoint. It is in no file, so only its `_MeanSource` can read it."""

    def __init__(self, terms: Sequence[StoredTensor]) -> None:
        self.terms = terms
        self.dtype = terms[-1].dtype
        self.shape = terms[-1].shape

    def boxes(self) -> Sequence[Box]:
        return [Box.whole(self.shape)]

    def pieces(self, box: Box) -> Sequence[Piece]:
        raise AssertionError("a mean is computed, and lies in no file")


class _MeanSource(Source):
    """A checkpoint of one component, whose floating-point tensors are computed from other checkpoints on demand."""

    format = "relight"

    def __init__(self, sources: Sequence[Source], weights: Sequence[float], component: str) -> None:
        super().__init__()
        self.path = "the average"
        self.components = (component,)
        self._sources = sources
        self._weights = weights
        self._mutex = threading.Lock()
        with torch.inference_mode(False):  # The writer's threads are outside the caller's inference mode.
            self._sums = torch.empty(2 * _BATCH, dtype=torch.float64, device="cpu")  # Complex numbers need both halves.
            self._terms = torch.empty_like(self._sums)
        trees = [_component_of(source, component) for source in sources]
        self.notes: list[str] = _notes_on(sources, trees, component)
        terms = _match([_tensors_by_path(tree, component) for tree in trees], [source.path for source in sources])
        means = {id(each[-1]): _MeanTensor(each) for each in terms if _is_averaged(each[-1])}
        if not means:
            self.notes.append(f"{component} has no floating-point tensor, so nothing was averaged.")
        self._tree = map_tree(lambda value: means.get(id(value), value), trees[-1])

    def tree(self, component: str, rank: int | None = None) -> Any:
        return self._tree

    def damage(self) -> Iterator[Damage]:
        for source in self._sources:
            yield from source.damage()

    def fill(self, requests: Sequence[Request]) -> None:
        with self._mutex:  # The writer's threads take turns, so that there is only one batch in memory.
            self._fill(requests)

    def _fill(self, requests: Sequence[Request]) -> None:
        self._sources[-1].fill([request for request in requests if not isinstance(request.stored, _MeanTensor)])
        batch: list[Request] = []
        size = 0
        for stored, box, target in requests:
            if not isinstance(stored, _MeanTensor):
                continue
            for slab in slabs(box, _BATCH):
                if size + slab.numel > _BATCH:
                    self._sum(batch)
                    batch = []
                    size = 0
                batch.append(Request(stored, slab, target[slab.slices(box)]))
                size += slab.numel
        self._sum(batch)

    def finish(self) -> None:
        for source in self._sources:
            source.finish()

    def _sum(self, batch: Sequence[Request]) -> None:
        sums = [total.zero_() for total in _wide_views(self._sums, batch)]
        terms = list(_wide_views(self._terms, batch))
        for number, (source, weight) in enumerate(zip(self._sources, self._weights, strict=True)):
            if weight == 0:  # Its NaN would otherwise spread.
                continue
            reads = []
            for (mean, box, _), term in zip(batch, terms, strict=True):
                assert isinstance(mean, _MeanTensor)
                reads.append(Request(mean.terms[number], box, term))
            source.fill(reads)
            for total, term in zip(sums, terms, strict=True):
                total += term.mul_(weight)
        for request, total in zip(batch, sums, strict=True):
            request.target.copy_(total.div_(sum(self._weights)))


def _wide_views(memory: torch.Tensor, batch: Sequence[Request]) -> Iterator[torch.Tensor]:
    """A part of `memory` for each request, with the size of its box, as float64 or complex128."""
    start = 0
    for stored, box, _ in batch:
        part = memory[start : start + 2 * box.numel]  # An even start keeps complex numbers aligned.
        if stored.dtype.is_complex:
            yield part.view(torch.complex128).view(box.size)
            start += 2 * box.numel
        else:
            yield part[: box.numel].view(box.size)
            start += box.numel + box.numel % 2


def _is_averaged(tensor: StoredTensor) -> bool:
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex


def _has_averaged_tensor(tree: Any) -> bool:
    return any(isinstance(value, StoredTensor) and _is_averaged(value) for _, value in walk(tree))


def _component_of(source: Source, component: str) -> Any:
    if component not in source.components:
        raise StateMismatchError(
            f"{source.path} has no component {component!r}; it has {shorten(source.components)}. Pass component=."
        )
    return source.tree(component)


def _notes_on(sources: Sequence[Source], trees: Sequence[Any], component: str) -> list[str]:
    notes = [f"Of {source.path}: {note}" for source in sources for note in source.notes]
    if differing := [path for tree in trees for path in per_rank_paths({component: tree})]:
        notes.append(f"These differed between ranks, and are rank 0's: {shorten(dict.fromkeys(differing))}.")
    if arrays := [path for path, value in walk(trees[-1], component) if _is_array_left_out(value)]:
        notes.append(f"These NumPy arrays are not averaged, and are the last checkpoint's: {shorten(arrays)}.")
    return notes


def _is_array_left_out(value: Any) -> bool:
    """Whether it is a floating-point array that is stored in some other way than as a floating-point tensor."""
    if isinstance(value, Node) and value.kind == "ndarray" and isinstance(value.state, StoredTensor):
        return not _is_averaged(value.state) and np.lib.format.descr_to_dtype(value.info["dtype"]).kind in "fc"
    return isinstance(value, np.ndarray) and value.dtype.kind in "fc"


def _tensors_by_path(tree: Any, component: str) -> dict[str, StoredTensor]:
    """Returns a component's tensors, and refuses those whose mean would be wrong."""
    tensors: dict[str, StoredTensor] = {}
    for path, value in walk(tree, component):
        if isinstance(value, Node) and value.kind in _NOT_ELEMENTWISE:
            raise UnsupportedValueError(f"{path} is a {value.name} tensor, which can't be averaged. Make it dense.")
        if isinstance(value, Opaque) and _has_averaged_tensor(value):  # Such as the scale of a quantized weight.
            raise UnsupportedValueError(
                f"{path} is a pickled {value.name}, which can't be averaged part by part. Save plain tensors instead."
            )
        if not isinstance(value, StoredTensor):
            continue
        if value.dtype in dtypes.PACKED_FLOATS:
            raise UnsupportedValueError(
                f"{path} is {_dtype_and_shape(value)}, which can't be averaged. Save it unpacked."
            )
        if tensors.setdefault(path, value) is not value:
            raise UnsupportedValueError(f"Two tensors have the path {path}, so they can't be matched. Rename one.")
    return tensors


def _match(found: Sequence[dict[str, StoredTensor]], paths: Sequence[str]) -> list[list[StoredTensor]]:
    """For each tensor of the last checkpoint, the same tensor in every checkpoint. It raises if they don't match."""
    # Safetensors files have only one name of a tied weight, so any of its names will do.
    tied: dict[str, list[str]] = {}
    for tensors in found:
        names_by_tensor: dict[int, list[str]] = {}
        for name, tensor in tensors.items():
            names_by_tensor.setdefault(id(tensor), []).append(name)
        for names in names_by_tensor.values():
            for name in names:
                tied[name] = [*tied.get(name, []), *names]

    matched: dict[int, list[StoredTensor]] = {}
    problems = []
    for name in tied:
        terms = [next((tensors[alias] for alias in (name, *tied[name]) if alias in tensors), None) for tensors in found]
        kinds = [_dtype_and_shape(term) for term in terms]
        if len(set(kinds)) > 1:
            odd = next(number for number, kind in enumerate(kinds) if kind != kinds[-1])
            problems.append(f"{name}: {kinds[odd]} in {paths[odd]}, but {kinds[-1]} in {paths[-1]}")
            continue
        present = [term for term in terms if term is not None]
        if matched.setdefault(id(present[-1]), present) != present:
            problems.append(f"{name}: tied to another tensor in {paths[-1]}, but not in all the others")
    if problems:
        listed = "".join(f"\n  {problem}" for problem in problems)
        raise StateMismatchError(f"These checkpoints can't be averaged, so nothing was written:{listed}")
    return list(matched.values())


def _dtype_and_shape(tensor: StoredTensor | None) -> str:
    if tensor is None:
        return "absent"
    return f"{dtypes.NAMES[tensor.dtype]}{list(tensor.shape)}"
