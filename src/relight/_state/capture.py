"""Turns live state into a JSON tree for each component and a list of tensors, none of which is copied yet."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import msgspec
import torch

from relight._base import tree_codec
from relight._base.tree import Node, PerRank
from relight._base.tree_codec import refuse
from relight._source.stored_tensors import StoredTensor
from relight._state import values
from relight._state.adapter_interface import AdapterTable
from relight._state.component_graph import ComponentGraph
from relight._state.tensor_tables import Outline, Roster, Signature, Table, outline
from relight._torch import devices, dtypes, marks, tensors
from relight._torch.sharding import Sharded, as_sharded

# What stands for a tensor in the JSON: the tag "tensor", then its id, dtype, shape and type of device. It is a plain
# tuple because a save makes one for every tensor while training waits.
Leaf = tuple[str, str, str, tuple[int, ...], str]
Data = torch.Tensor | Sharded | StoredTensor

_STRIDED = torch.strided
_PLAIN_DTYPES = {dtype: dtypes.NAMES[dtype] for dtype in dtypes.TO_SAFETENSORS}


@dataclasses.dataclass
class Captured:
    """The state at one moment, described but not copied. Training must not change its tensors while it is in use.

    The three lists run in parallel, with one item for each distinct tensor. Tied tensors share an item.

    Attributes:
        graph: How the components relate.
        trees: The JSON of each component, in which a leaf stands for each tensor.
        leaves: The description of each tensor.
        data: Each tensor itself. It is a `StoredTensor` when another checkpoint is being converted.
        components: The name of the first component in which each tensor appears.
    """

    graph: ComponentGraph
    trees: dict[str, bytes] = dataclasses.field(default_factory=dict)
    leaves: list[Leaf] = dataclasses.field(default_factory=list)
    data: list[Data] = dataclasses.field(default_factory=list)
    components: list[str] = dataclasses.field(default_factory=list)


class _EncodedTable(NamedTuple):
    """What encoding a table gave. It holds no tensor, so that the cache keeps none alive."""

    signature: Signature
    text: msgspec.Raw
    leaves: list[Leaf]
    ids: frozenset[str]
    positions: list[int]  # Of each leaf's tensor in the table's outline.


class _EncodedRoster(NamedTuple):
    entries: list[Any] | dict[Any, Any]
    text: msgspec.Raw


@dataclasses.dataclass
class EncodingCache:
    """What the last save encoded, by path. Whoever saves repeatedly keeps one. No two captures may use it at once."""

    tables: dict[str, _EncodedTable] = dataclasses.field(default_factory=dict)
    rosters: dict[str, _EncodedRoster] = dataclasses.field(default_factory=dict)
    warned: set[str] = dataclasses.field(default_factory=set)  # The warnings that earlier saves have given.


def capture(
    state: Mapping[str, Any],
    adapters: AdapterTable,
    graph: ComponentGraph | None = None,
    *,
    rehearsal: bool = False,
    cache: EncodingCache | None = None,
) -> Captured:
    """Describes each component of `state`, and raises `UnsupportedValueError` for what can't be stored.

    Without a `graph`, optimizers can't name their parameters, and store their state by position. A `rehearsal` only
    looks for what can't be stored, and allows meta tensors, which a restore may yet fill.
    """
    captured = Captured(graph or ComponentGraph({}))
    encoder = TensorEncoder(captured, adapters, rehearsal, cache)
    for name, component in state.items():
        captured.trees[name] = msgspec.json.encode(encoder.encode(component, name))
        new_tensors = len(captured.leaves) - len(captured.components)
        captured.components += [name] * new_tensors
    return captured


class TensorEncoder(tree_codec.Encoder):
    """Extends the JSON encoder to tensors, torch's and NumPy's types, and objects that have an adapter.

    It appends each distinct tensor that it meets to the `Captured` that it was given, and updates the cache. It owns
    the index by which it tells that a tensor is tied to an earlier one.
    """

    def __init__(
        self, captured: Captured, adapters: AdapterTable, rehearsal: bool = False, cache: EncodingCache | None = None
    ) -> None:
        super().__init__()
        self._captured = captured
        self._adapters = adapters
        self._rehearsal = rehearsal
        self._cache = cache
        self._ids: set[str] = set()
        # An item is a position in the lists of `Captured`. Tensors that have no address are indexed by identity.
        self._first_item_at: dict[int, int] = {}
        self._later_items_at: dict[int, list[int]] = {}  # Other views that begin at the same address.
        encode_tensor = TensorEncoder._marked_or_plain_tensor if marks.in_use() else TensorEncoder._plain_tensor
        self._by_type = self._by_type | {torch.Tensor: encode_tensor, torch.Size: _encode_size}

    def other(self, value: Any, path: str) -> Any:
        if isinstance(value, Roster):
            return self._roster(value, path)
        if isinstance(value, Table):
            return self._table(value, path)
        if isinstance(value, torch.dtype):
            return ["dtype", dtypes.NAMES[value]]
        if isinstance(value, torch.device):
            return ["device", str(value)]
        if isinstance(value, StoredTensor):
            return self._leaf_by_identity(value, id(value), path)
        if isinstance(value, PerRank):
            return self.encode(value.first, path)
        return self._instance(value, path)

    def _marked_or_plain_tensor(self, value: torch.Tensor, path: str) -> Any:
        return self.other(value, path) if marks.of(value) else self._plain_tensor(value, path)

    def _plain_tensor(self, value: torch.Tensor, path: str) -> Any:
        """Encodes a value whose type is exactly `torch.Tensor`.

        Thousands of these make up a save's stall. So the usual one, which is dense and at a new address, is handled
        here without a further call, though that repeats some of `_add_leaf`.
        """
        dtype = _PLAIN_DTYPES.get(value.dtype)
        if value.is_cpu:
            device = "cpu"
        elif value.is_cuda:
            device = "cuda"
        else:
            return self.other(value, path)
        if not dtype or value.layout is not _STRIDED or value.requires_grad or value.is_nested:
            return self.other(value, path)
        address = value.data_ptr()
        if address in self._first_item_at or path in self._ids:
            return self.other(value, path)
        leaf = ("tensor", path, dtype, value.shape, device)
        self._ids.add(path)
        self._first_item_at[address] = len(self._captured.leaves)
        self._captured.leaves.append(leaf)
        self._captured.data.append(value)
        return leaf

    def _table(self, table: Table, path: str) -> Any:
        """Encodes a table, or uses the last save's JSON again if the table has the same signature."""
        if self._cache is None:
            return self.encode(table.rows, path)
        current = outline(table.rows)
        if current is None:
            return self.encode(table.rows, path)
        # The JSON of a table that is tied to something outside it depends on more than the table.
        is_tied_to_earlier = not self._first_item_at.keys().isdisjoint(current.signature.addresses)
        if is_tied_to_earlier:
            return self.encode(table.rows, path)
        cached = self._cache.tables.get(path)
        if cached and cached.signature == current.signature and self._ids.isdisjoint(cached.ids):
            self._add_cached_leaves(cached, current)
            return cached.text
        first_item = len(self._captured.leaves)
        text = self._json(table.rows, path)
        encoded = self._cacheable(current, text, first_item)
        if encoded:
            self._cache.tables[path] = encoded
        return text

    def _add_cached_leaves(self, cached: _EncodedTable, current: Outline) -> None:
        """Records a table's tensors as encoding it would have. `map` does that with no Python code for each."""
        addresses = map(current.signature.addresses.__getitem__, cached.positions)
        self._first_item_at.update(zip(addresses, itertools.count(len(self._captured.leaves))))
        self._ids |= cached.ids
        self._captured.leaves += cached.leaves
        self._captured.data += map(current.tensors.__getitem__, cached.positions)

    def _cacheable(self, table: Outline, text: msgspec.Raw, first_item: int) -> _EncodedTable | None:
        """The cache's entry for a table that has just been encoded, or None if its tensors can't simply be replayed."""
        leaves = self._captured.leaves[first_item:]
        data = self._captured.data[first_item:]
        position_of = {id(tensor): position for position, tensor in enumerate(table.tensors)}
        positions = [position_of[id(tensor)] for tensor in data if id(tensor) in position_of]
        each_is_stored_as_it_is = len(positions) == len(data)
        each_address_is_stored_once = len(data) == len(set(table.signature.addresses))
        if not (each_is_stored_as_it_is and each_address_is_stored_once):
            return None
        ids = frozenset(tensor_id for _, tensor_id, _, _, _ in leaves)
        return _EncodedTable(table.signature, text, leaves, ids, positions)

    def _roster(self, roster: Roster, path: str) -> msgspec.Raw:
        if self._cache is None:
            return self._json(roster.entries, path)
        cached = self._cache.rosters.get(path)
        if cached is None or cached.entries != roster.entries:
            cached = _EncodedRoster(roster.entries, self._json(roster.entries, path))
            self._cache.rosters[path] = cached
        return cached.text

    def _json(self, value: Any, path: str) -> msgspec.Raw:
        """Encodes a value all the way to text, which msgspec later copies into the tree as it is."""
        return msgspec.Raw(msgspec.json.encode(self.encode(value, path)))

    def _instance(self, value: Any, path: str) -> Any:
        # What the user has registered comes before relight's own ways to store a class.
        if values.kind_of(value) != "registered":
            if isinstance(value, torch.Tensor | Sharded):
                return self._tensor(value, path)
            adapter = self._adapters.find(value)
            if adapter:
                return self.encode(adapter.capture(value, path, self._captured.graph), path)
        node = values.lower(value, path)
        if node is None:
            return super().other(value, path)  # It refuses the value.
        return self.encode(node, path)

    def _tensor(self, value: Any, path: str) -> Any:
        """Encodes a tensor of any kind, or a `Sharded`."""
        mark = marks.checked(value, path)
        sharded = mark.view(value) if mark else as_sharded(value, path)
        if sharded:
            return self._sharded(sharded, path)
        if torch.nn.parameter.is_lazy(value):
            refuse(path, "a lazy parameter that has no shape yet", "Run one forward pass first.")
        if isinstance(value, torch.nn.Parameter) or value.requires_grad:
            name = "Parameter" if isinstance(value, torch.nn.Parameter) else "Tensor"
            return self.encode(Node("parameter", name, value.detach(), {"requires_grad": value.requires_grad}), path)
        if not tensors.is_dense(value):
            return self.encode(tensors.take_apart(value, path), path)
        self._require_values(value, path)
        return self._leaf_by_address(value, path)

    def _sharded(self, sharded: Sharded, path: str) -> Leaf:
        for _, shard in sharded.shards:
            self._require_values(shard, path)
        # A rank with an empty shard can't tell a tie by address, and every rank has to see the same ties.
        return self._leaf_by_identity(sharded, sharded.identity or id(sharded), path)

    def _leaf_by_identity(self, data: Sharded | StoredTensor, identity: int, path: str) -> Leaf:
        """Returns the leaf of an earlier tensor with this identity, or else adds a new one."""
        if identity not in self._first_item_at:
            self._first_item_at[identity] = len(self._captured.leaves)
            self._add_leaf(data, path, data.device)
        return self._captured.leaves[self._first_item_at[identity]]

    def _leaf_by_address(self, tensor: torch.Tensor, path: str) -> Leaf:
        """Returns the leaf of an earlier tensor that views the same memory in the same way, or else adds a new one."""
        address = devices.address(tensor) if tensor.numel() else 0
        new_item = len(self._captured.leaves)
        if address and address in self._first_item_at:
            later_items = self._later_items_at.setdefault(address, [])
            for item in (self._first_item_at[address], *later_items):
                if self._is_alias(item, tensor):
                    return self._captured.leaves[item]
            later_items.append(new_item)
        elif address:
            self._first_item_at[address] = new_item
        return self._add_leaf(tensor, path, tensor.device.type)

    def _is_alias(self, item: int, tensor: torch.Tensor) -> bool:
        # The leaf has the true dtype, while the captured tensor may be a view of its bits.
        _, _, dtype, _, _ = self._captured.leaves[item]
        earlier = self._captured.data[item]
        if dtype != dtypes.NAMES[tensor.dtype] or not isinstance(earlier, torch.Tensor):
            return False
        return devices.is_same_view(earlier, tensor)

    def _add_leaf(self, data: Data, path: str, device: str) -> Leaf:
        # Two values can have one path, as under the keys 1 and "1", but each needs an id of its own.
        tensor_id = path
        copies = 1
        while tensor_id in self._ids:
            copies += 1
            tensor_id = f"{path}~{copies}"
        leaf = ("tensor", tensor_id, dtypes.NAMES[data.dtype], tuple(data.shape), device)
        if isinstance(data, torch.Tensor):
            data = tensors.as_bits(data)
        self._ids.add(tensor_id)
        self._captured.leaves.append(leaf)
        self._captured.data.append(data)
        return leaf

    def _require_values(self, tensor: torch.Tensor, path: str) -> None:
        if tensor.is_meta and not self._rehearsal:
            refuse(path, "a tensor on the meta device", "Restore or initialise it first.")


def _encode_size(encoder: tree_codec.Encoder, size: torch.Size, path: str) -> list[Any]:
    return ["size", *size]


# How to decode the tags that `TensorEncoder` adds. "tensor" is left out, since each reader has its own meaning for it.
DECODERS: dict[str, Callable[..., Any]] = {
    "size": lambda *sizes: torch.Size(sizes),
    "dtype": dtypes.BY_NAME.__getitem__,
    "device": lambda name: torch.device(str(name)),
}
