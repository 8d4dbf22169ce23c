"""What a training script needs from its ranks. Each function also works in a single process."""

import ast
import collections
import copy
import dataclasses
import math
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import msgspec
import torch

from relight._base.errors import CheckpointWarning
from relight._ranks import collectives
from relight._torch import generators, wrappers

__all__ = [
    "gather",
    "is_main_process",
    "send_to_device",
    "set_seed",
    "synchronize_rng",
    "unwrap_model",
    "wait_for_everyone",
]

_Tree = TypeVar("_Tree")


def set_seed(seed: int, *, per_rank: bool = False) -> None:
    """Seeds `random`, NumPy, torch and every accelerator. `per_rank=True` adds this process's rank to `seed`."""
    if not 0 <= operator.index(seed) < 2**63:
        raise ValueError(f"seed must be from 0 to 2**63 - 1, not {seed}.")
    generators.seed(operator.index(seed) + (collectives.rank() if per_rank else 0))


def synchronize_rng() -> None:
    """Gives every rank the global generators of rank 0. All ranks must call it."""
    wait_for_everyone()  # It may wake the group's device, whose generator then has to be among those captured.
    message = repr(generators.capture()) if is_main_process() else ""
    states = ast.literal_eval(collectives.exchange(message.encode())[0].decode())
    if notes := generators.restore(states):
        warnings.warn(f"Rank {collectives.rank()} differs from rank 0. {' '.join(notes)}", CheckpointWarning, 2)


def gather(tree: _Tree) -> _Tree:
    """Joins each tensor of `tree` with those of the other ranks along dimension 0, in the order of the ranks.

    First dimensions may differ, and a 0-d tensor counts as one row. The results are new tensors without gradients, on
    the devices of the originals. None, numbers and strings pass through if they are the same on every rank.
    All ranks must call it, and all raise if their trees don't match.
    """
    leaves: dict[str, Any] = {}
    _map(leaves.__setitem__, tree)
    message = msgspec.msgpack.encode({path: _describe(leaf) for path, leaf in leaves.items()})
    described = [msgspec.msgpack.decode(part, type=dict[str, _Leaf]) for part in collectives.exchange(message)]
    _check_alike(described)
    # Rank 0's order is everyone's, so mappings may be ordered differently on each.
    for path, first in described[0].items():
        if first.rows is not None:
            leaves[path] = _gather_tensor(leaves[path], [theirs[path] for theirs in described])
    gathered: _Tree = _map(lambda path, _: leaves[path], tree)
    return gathered


def send_to_device(tree: _Tree, device: torch.device | str | int, *, non_blocking: bool = False) -> _Tree:
    """A copy of `tree` with its tensors, and whatever else has a `to` method, on `device`."""
    device = torch.device(device)

    def moves_itself(value: Any) -> bool:
        # A packed sequence is a tuple that keeps one field on the host. A tokenizer's batch would move in place.
        return callable(getattr(value, "to", None)) and not isinstance(value, Mapping | type)

    def send(_: str, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.to(device, non_blocking=non_blocking)
        return leaf.to(device) if moves_itself(leaf) else leaf

    sent: _Tree = _map(send, tree, is_leaf=moves_itself)
    return sent


def unwrap_model(model: torch.nn.Module) -> torch.nn.Module:
    """The module inside DDP, `DataParallel`, FSDP1, `torch.compile` and activation checkpointing, in any order."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    inner: torch.nn.Module = wrappers.unwrap(model)
    return inner


def wait_for_everyone() -> None:
    """Returns when every rank has called it."""
    collectives.exchange(b"")


def is_main_process(local: bool = False) -> bool:
    """Whether this is rank 0, or with `local=True` the first rank on its host."""
    return (collectives.local_rank() if local else collectives.rank()) == 0


def _map(
    function: Callable[[str, Any], Any], tree: Any, is_leaf: Callable[[Any], bool] = lambda _: False, path: str = "tree"
) -> Any:
    """Rebuilds `tree` with its own container types, and `function(path, leaf)` for each leaf."""

    def child(step: str, value: Any) -> Any:
        return _map(function, value, is_leaf, path + step)

    if is_leaf(tree):
        return function(path, tree)
    if isinstance(tree, Mapping):
        return _mapping_like(tree, {key: child(f"[{key!r}]", value) for key, value in tree.items()})
    if isinstance(tree, list | tuple):
        items = [child(f"[{index}]", value) for index, value in enumerate(tree)]
        return getattr(tree, "_make", type(tree))(items)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        rebuilt = copy.copy(tree)
        for field in dataclasses.fields(tree):
            object.__setattr__(rebuilt, field.name, child(f".{field.name}", getattr(tree, field.name)))
        return rebuilt
    return function(path, tree)


def _mapping_like(original: Mapping[Any, Any], items: dict[Any, Any]) -> Mapping[Any, Any]:
    if isinstance(original, dict | collections.UserDict):
        # A copy keeps what a constructor wouldn't be told, such as a defaultdict's factory.
        rebuilt = copy.copy(original)
        for key, value in items.items():
            rebuilt[key] = value
        return rebuilt
    try:
        return type(original)(items)  # type: ignore[call-arg]
    except TypeError:
        return items


class _Leaf(msgspec.Struct, array_like=True):
    """What a rank tells the others about one leaf, before any tensor travels."""

    text: str  # All that must be the same on every rank.
    rows: int | None = None
    device: str = "cpu"
    refused: bool = False


def _describe(leaf: Any) -> _Leaf:
    if leaf is None or isinstance(leaf, int | float | str | bytes):
        return _Leaf(repr(leaf))
    if not isinstance(leaf, torch.Tensor) or hasattr(leaf, "__tensor_flatten__"):
        return _Leaf(f"of type {type(leaf).__name__}", refused=True)
    if leaf.layout != torch.strided or leaf.is_nested or leaf.is_quantized or leaf.is_meta:
        return _Leaf("a sparse, nested, quantized or meta tensor", refused=True)
    rows, *rest = leaf.shape or [1]
    return _Leaf(f"{leaf.dtype} with rows of shape {rest}", rows, leaf.device.type)


def _check_alike(described: Sequence[Mapping[str, _Leaf]]) -> None:
    first = described[0]
    for rank, theirs in enumerate(described):
        for path in {**first, **theirs}:
            if path in theirs and theirs[path].refused:
                raise TypeError(f"gather takes plain dense tensors, but {path} on rank {rank} is {theirs[path].text}.")
            expected, found = (leaves[path].text if path in leaves else "absent" for leaves in (first, theirs))
            if expected != found:
                raise ValueError(
                    f"Can't gather {path}: it is {expected} on rank 0, and {found} on rank {rank}. "
                    "Only the values and the first dimension of tensors may differ between ranks."
                )


def _gather_tensor(tensor: torch.Tensor, described: Sequence[_Leaf]) -> torch.Tensor:
    """Bytes travel, not values, so that no back end has to know the dtype."""
    rest = tensor.shape[1:]
    rows = [leaf.rows or 0 for leaf in described]
    # XLA can't view a tensor as bytes, and ranks with different kinds of device have only the host in common.
    stays = tensor.device.type != "xla" and len({leaf.device for leaf in described}) == 1
    values = torch.empty(tensor.numel(), dtype=tensor.dtype, device=tensor.device if stays else "cpu")
    values.view(tensor.shape).copy_(tensor.detach())
    sizes = [count * math.prod(rest) * tensor.element_size() for count in rows]
    joined = torch.cat(collectives.all_gather(values.view(torch.uint8), sizes))
    return joined.view(tensor.dtype).view(sum(rows), *rest).to(tensor.device)
