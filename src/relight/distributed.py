"""The few things that a training script needs from its ranks.

Each function works in a single process, in a process group on any back end, and among XLA replicas.

`gather`, `synchronize_rng` and `wait_for_everyone` are collective: every rank must call them, in the same order. They
run on the default process group, under its timeout. If that group has NCCL only, call `torch.cuda.set_device` first,
or pass `device_id=` to `init_process_group`.

A *tree* is any nest of lists, tuples, named tuples, mappings and dataclasses. It comes back with those types.

Example:
    from relight.distributed import gather, is_main_process

    scores = gather(model(torch.randn(8, 4)))
    if is_main_process():
        print(scores.mean())
"""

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
from relight._ranks import collectives, marking
from relight._torch import generators, wrappers

__all__ = [
    "gather",
    "is_main_process",
    "mark_sharded",
    "send_to_device",
    "set_seed",
    "synchronize_rng",
    "unwrap_model",
    "wait_for_everyone",
]

_Tree = TypeVar("_Tree")
_Tensor = TypeVar("_Tensor", bound=torch.Tensor)


def set_seed(seed: int, *, per_rank: bool = False) -> None:
    """Seeds the global generators of `random`, NumPy, torch and every accelerator.

    It is not collective. If `torch_xla` has been imported, this starts its runtime, so call it inside the function
    that you give to `torch_xla.launch`.

    Args:
        seed: An integer from 0 to 2**63 - 1.
        per_rank: If True, this process's rank is added to `seed`, so that each rank draws other numbers.

    Raises:
        TypeError: `seed` is not an integer.
        ValueError: `seed` is out of range.

    Example:
        from relight.distributed import set_seed

        set_seed(0)  # Every rank draws the same initial weights.
        layer = torch.nn.Linear(4, 8)
        set_seed(0, per_rank=True)  # From here on, each rank draws its own dropout masks.
    """
    value = operator.index(seed)
    if not 0 <= value < 2**63:
        raise ValueError(f"seed must be from 0 to 2**63 - 1, not {seed}.")
    if per_rank:
        value += collectives.rank()
    generators.seed(value)


def synchronize_rng() -> None:
    """Gives every rank the global generators of rank 0. Every rank must call it.

    It covers `random`, NumPy, torch and each accelerator that is in use. A rank that can't set one of them, or that
    uses one which rank 0 doesn't, says so in a `relight.CheckpointWarning`.

    Example:
        from relight.distributed import synchronize_rng

        synchronize_rng()
        order = torch.randperm(len(dataset))  # This is the same on every rank.
    """
    # A first collective may wake the group's device, whose generator then has to be among those captured.
    wait_for_everyone()
    # A state may hold integers that are too large for MessagePack, so the states travel as a Python literal.
    message = repr(generators.capture()) if is_main_process() else ""
    from_rank_0 = collectives.exchange(message.encode())[0]
    notes = generators.restore(ast.literal_eval(from_rank_0.decode()))
    if notes:
        warning = f"Rank {collectives.rank()} differs from rank 0. {' '.join(notes)}"
        warnings.warn(warning, CheckpointWarning, stacklevel=2)


def gather(tree: _Tree) -> _Tree:
    """Joins each tensor of `tree` with those of the other ranks along dimension 0, in the order of the ranks.

    Every rank must call it, and every rank gets the result. If the trees don't match, every rank raises.

    A `relight.DataLoader` pads its last batch by default, so evaluate with `pad=False` to gather each sample once.

    Args:
        tree: A dense tensor, or a nest of lists, tuples, named tuples, mappings and dataclasses that holds some. A
            tensor's first dimension may differ between ranks, and may be 0. A 0-d tensor counts as one row. None,
            numbers, strings and bytes pass through, and must be the same on every rank: to gather a number, wrap it
            in a tensor.

    Returns:
        A tree with the same containers. Its tensors are new, have no gradients, and are on the devices of the
        originals.

    Raises:
        TypeError: A leaf is of another kind, such as a NumPy array, a sparse tensor or a `DTensor`.
        ValueError: The ranks' trees differ in their keys, plain values, dtypes, or dimensions after the first.

    Example:
        from relight.distributed import gather

        scores = model(torch.randn(8, 4))
        results = gather({"scores": scores, "loss": scores.mean()})
        print(results["loss"].mean())  # `results["loss"]` has one element for each rank.
    """
    leaves = _leaves_by_path(tree)
    descriptions = _exchange_descriptions(leaves)
    _check_alike(descriptions)
    # Every rank follows the order of rank 0, so that a mapping may be ordered differently on each.
    for path, description in descriptions[0].items():
        if description.is_tensor:
            leaves[path] = _gather_tensor(leaves[path], [of_rank[path] for of_rank in descriptions])
    gathered: _Tree = _map(lambda path, _: leaves[path], tree)
    return gathered


def send_to_device(tree: _Tree, device: torch.device | str | int, *, non_blocking: bool = False) -> _Tree:
    """Moves the tensors of a batch, and whatever else in it has a `to` method, to a device.

    Args:
        tree: A tensor, or a nest of lists, tuples, named tuples, mappings and dataclasses.
        device: Anything that `torch.device` accepts, such as "cuda:0".
        non_blocking: Is passed on to `Tensor.to`. The `to` methods of other objects get only the device.

    Returns:
        A tree with new containers of the same types. A leaf without a `to` method is returned as it is, and so is a
        tensor that is already on `device`.

    Example:
        from relight.distributed import send_to_device

        batch = {"inputs": torch.randn(8, 4), "split": "validation"}
        batch = send_to_device(batch, next(model.parameters()).device)
    """
    device = torch.device(device)

    def send(path: str, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.to(device, non_blocking=non_blocking)
        if _moves_itself(leaf):
            return leaf.to(device)
        return leaf

    sent: _Tree = _map(send, tree, is_leaf=_moves_itself)
    return sent


def unwrap_model(model: torch.nn.Module) -> torch.nn.Module:
    """Returns the module inside DDP, `DataParallel`, FSDP1, `torch.compile` and activation checkpointing.

    The wrappers may be nested in any order. Wrappers around the module's children stay. You don't need this in order
    to save or restore, since relight sees through wrappers by itself.

    Args:
        model: A module, which may or may not be wrapped.

    Returns:
        The innermost module, which is not a copy. That is `model` itself if it isn't wrapped.

    Raises:
        TypeError: `model` is not a `torch.nn.Module`.

    Example:
        from relight.distributed import unwrap_model

        wrapped = torch.nn.DataParallel(model)
        assert unwrap_model(wrapped) is model
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    inner: torch.nn.Module = wrappers.unwrap(model)
    return inner


def mark_sharded(tensor: _Tensor, dim: int, group: Any = None) -> _Tensor:
    """Says that a plain parameter or buffer is this rank's piece of one tensor, and returns it.

    It is then stored and resharded as a `DTensor` is, and its optimizer state and gradient with it. Every rank of
    `group` must call this for the same tensors in the same order, because they tell each other their lengths. The
    mark outlasts `.to()`, `to_empty()`, `deepcopy` and wrapping in DDP. With no process group, it does nothing.

    A tensor that is cut along two dimensions, as experts under tensor parallelism are, is marked once for each.

    Args:
        tensor: The piece. It may be on the meta device, and pieces may differ in length.
        dim: The dimension along which the whole tensor is cut.
        group: The process group, or one-dimensional device mesh, whose ranks hold the pieces in its order. The
            default is all ranks.

    Raises:
        TypeError: `tensor` is no plain tensor.
        ValueError: `dim` is out of range, or the ranks' pieces don't make up one tensor.

    Example:
        from relight.distributed import mark_sharded

        column_parallel = torch.nn.Linear(4, 8)
        mark_sharded(column_parallel.weight, dim=0)
        mark_sharded(column_parallel.bias, dim=0)
    """
    marking.mark_sharded(tensor, dim, group)
    return tensor


def wait_for_everyone() -> None:
    """Returns when every rank has called it. In a single process it returns at once.

    Example:
        from relight.distributed import is_main_process, wait_for_everyone

        if is_main_process():
            torch.save(torch.arange(10), "vocabulary.pt")
        wait_for_everyone()
        vocabulary = torch.load("vocabulary.pt")
    """
    collectives.exchange(b"")


def is_main_process(local: bool = False) -> bool:
    """Tells whether this process is rank 0, for work that only one process should do.

    It is not collective. Under torchrun it is right even before the process group is up.

    Args:
        local: If True, asks whether this is the first rank on its host. The local rank comes from torchrun, MPI,
            Slurm or XLA. Without any of them, all ranks are taken to share one host.

    Returns:
        True on rank 0, or with `local=True` on one rank of each host. In a single process it is True.

    Example:
        from relight.distributed import is_main_process

        if is_main_process():
            print("Training begins.")
    """
    rank = collectives.local_rank() if local else collectives.rank()
    return rank == 0


def _moves_itself(value: Any) -> bool:
    """Whether to call the value's own `to`, and not look inside it.

    A `PackedSequence` needs this: it is a tuple, but one of its fields has to stay on the host. Mappings are left out
    because the `to` of a tokenizer's batch would change the original.
    """
    return callable(getattr(value, "to", None)) and not isinstance(value, Mapping | type)


def _map(
    function: Callable[[str, Any], Any], tree: Any, is_leaf: Callable[[Any], bool] = lambda _: False, path: str = "tree"
) -> Any:
    """Rebuilds `tree` with its own container types, and `function(path, leaf)` in place of each leaf.

    A path reads like the expression that reaches the leaf, as in `tree['scores'][0]`.
    """

    def child(step: str, value: Any) -> Any:
        return _map(function, value, is_leaf, path + step)

    if is_leaf(tree):
        return function(path, tree)
    if isinstance(tree, Mapping):
        return _mapping_like(tree, {key: child(f"[{key!r}]", value) for key, value in tree.items()})
    if isinstance(tree, list | tuple):
        items = [child(f"[{index}]", value) for index, value in enumerate(tree)]
        build = getattr(tree, "_make", type(tree))  # A named tuple takes a list only through `_make`.
        return build(items)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        rebuilt = copy.copy(tree)
        for field in dataclasses.fields(tree):
            mapped = child(f".{field.name}", getattr(tree, field.name))
            object.__setattr__(rebuilt, field.name, mapped)  # The dataclass may be frozen.
        return rebuilt
    return function(path, tree)


def _mapping_like(original: Mapping[Any, Any], items: dict[Any, Any]) -> Mapping[Any, Any]:
    """Returns `items` in a mapping of the original's type, or in a dict if that type can't be built from them."""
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


class _Description(msgspec.Struct, array_like=True):
    """What a rank tells the others about one leaf, before any tensor travels."""

    text: str  # This says all that must be the same on every rank, in words that suit an error message.
    rows: int | None = None
    device: str = "cpu"
    refused: bool = False  # The leaf can't be gathered. The ranks raise only after the exchange, so that all do.

    @property
    def is_tensor(self) -> bool:
        return self.rows is not None


def _leaves_by_path(tree: Any) -> dict[str, Any]:
    leaves: dict[str, Any] = {}
    _map(leaves.__setitem__, tree)
    return leaves


def _exchange_descriptions(leaves: Mapping[str, Any]) -> list[dict[str, _Description]]:
    """Returns, for each rank, the descriptions of its leaves by path. It is collective."""
    own = {path: _describe(leaf) for path, leaf in leaves.items()}
    messages = collectives.exchange(msgspec.msgpack.encode(own))
    return [msgspec.msgpack.decode(message, type=dict[str, _Description]) for message in messages]


def _describe(leaf: Any) -> _Description:
    if leaf is None or isinstance(leaf, int | float | str | bytes):
        return _Description(repr(leaf))
    if not isinstance(leaf, torch.Tensor) or hasattr(leaf, "__tensor_flatten__"):
        return _Description(f"of type {type(leaf).__name__}", refused=True)
    if leaf.layout != torch.strided or leaf.is_nested or leaf.is_quantized or leaf.is_meta:
        return _Description("a sparse, nested, quantized or meta tensor", refused=True)
    rows, *row_shape = leaf.shape or [1]
    return _Description(f"{leaf.dtype} with rows of shape {row_shape}", rows, leaf.device.type)


def _check_alike(descriptions: Sequence[Mapping[str, _Description]]) -> None:
    """Raises unless every rank's leaves can be gathered, and match those of rank 0."""
    first = descriptions[0]
    for rank, theirs in enumerate(descriptions):
        for path in {**first, **theirs}:
            expected = first[path].text if path in first else "absent"
            found = theirs[path].text if path in theirs else "absent"
            if path in theirs and theirs[path].refused:
                raise TypeError(f"gather takes plain dense tensors, but {path} on rank {rank} is {found}.")
            if expected != found:
                raise ValueError(
                    f"Can't gather {path}: it is {expected} on rank 0, and {found} on rank {rank}. "
                    "Only the values and the first dimension of tensors may differ between ranks."
                )


def _gather_tensor(tensor: torch.Tensor, descriptions: Sequence[_Description]) -> torch.Tensor:
    """Joins one tensor across the ranks. It travels as bytes, so that no back end has to know its dtype."""
    # XLA can't view a tensor as bytes, and ranks with different kinds of device have only the host in common.
    device_kinds = {description.device for description in descriptions}
    stays_on_device = tensor.device.type != "xla" and len(device_kinds) == 1
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device=tensor.device if stays_on_device else "cpu")
    flat.view(tensor.shape).copy_(tensor.detach())

    row_shape = tensor.shape[1:]
    row_bytes = math.prod(row_shape) * tensor.element_size()
    row_counts = [description.rows or 0 for description in descriptions]
    sizes = [count * row_bytes for count in row_counts]
    joined = torch.cat(collectives.all_gather(flat.view(torch.uint8), sizes))
    return joined.view(tensor.dtype).view(sum(row_counts), *row_shape).to(tensor.device)
