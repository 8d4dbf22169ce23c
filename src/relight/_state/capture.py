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
from relight._state.tensor_tables import Roster, Table, outline
from relight._torch import devices, dtypes, tensors
from relight._torch.sharding import Sharded, as_sharded

Leaf = tuple[str, str, str, tuple[int, ...], str]  # "tensor", its id, dtype, shape and type of device
Data = torch.Tensor | Sharded | StoredTensor

_STRIDED = torch.strided
_PLAIN_DTYPES = {dtype: dtypes.NAMES[dtype] for dtype in dtypes.TO_SAFETENSORS}


@dataclasses.dataclass
class Captured:
    """`leaves`, `data` and `components` have an item for each distinct tensor."""

    graph: ComponentGraph
    trees: dict[str, bytes] = dataclasses.field(default_factory=dict)
    leaves: list[Leaf] = dataclasses.field(default_factory=list)
    data: list[Data] = dataclasses.field(default_factory=list)
    components: list[str] = dataclasses.field(default_factory=list)


class _Seen(NamedTuple):
    """What encoding a table gave. It holds no tensor."""

    facts: tuple[Any, ...]
    text: msgspec.Raw
    leaves: list[Leaf]
    ids: frozenset[str]
    positions: list[int]  # of each leaf's tensor in the table


@dataclasses.dataclass
class EncodingCache:
    """What the last save encoded, by path. Whoever saves repeatedly keeps one."""

    tables: dict[str, _Seen] = dataclasses.field(default_factory=dict)
    rosters: dict[str, tuple[Any, msgspec.Raw]] = dataclasses.field(default_factory=dict)


def capture(
    state: Mapping[str, Any],
    adapters: AdapterTable,
    graph: ComponentGraph | None = None,
    *,
    rehearsal: bool = False,
    cache: EncodingCache | None = None,
) -> Captured:
    """A rehearsal only looks for what can't be stored, and allows meta tensors, which a restore may yet fill."""
    captured = Captured(graph or ComponentGraph({}))
    encoder = TensorEncoder(captured, adapters, rehearsal, cache)
    for name, component in state.items():
        captured.trees[name] = msgspec.json.encode(encoder.encode(component, name))
        captured.components += [name] * (len(captured.leaves) - len(captured.components))
    return captured


class TensorEncoder(tree_codec.Encoder):
    def __init__(
        self, captured: Captured, adapters: AdapterTable, rehearsal: bool = False, cache: EncodingCache | None = None
    ) -> None:
        super().__init__()
        self._captured, self._rehearsal, self._cache = captured, rehearsal, cache
        self._adapters = adapters
        self._ids: set[str] = set()
        self._at: dict[int, int] = {}  # the first item at each address, or each other kind of tensor by `id`
        self._later: dict[int, list[int]] = {}
        self._by_type = self._by_type | {torch.Tensor: TensorEncoder._usual, torch.Size: lambda e, v, p: ["size", *v]}

    def _usual(self, value: torch.Tensor, path: str) -> Any:
        """Thousands of these make a save's stall, so a dense tensor at a new address takes no further call."""
        if (
            (dtype := _PLAIN_DTYPES.get(value.dtype))
            and (device := "cpu" if value.is_cpu else "cuda" if value.is_cuda else None)
            and value.layout is _STRIDED
            and not (value.requires_grad or value.is_nested)
            and (address := value.data_ptr()) not in self._at
            and path not in self._ids
        ):
            leaf = ("tensor", path, dtype, value.shape, device)
            self._ids.add(path)
            self._at[address] = len(self._captured.leaves)
            self._captured.leaves.append(leaf)
            self._captured.data.append(value)
            return leaf
        return self.other(value, path)

    def _table(self, rows: dict[Any, Any], path: str) -> Any:
        leaves, data, first = self._captured.leaves, self._captured.data, len(self._captured.leaves)
        table = None if self._cache is None else outline(rows)
        if self._cache is None or table is None or not self._at.keys().isdisjoint(table.addresses):
            return self.encode(rows, path)
        seen = self._cache.tables.get(path)
        if seen and seen.facts == table.facts and self._ids.isdisjoint(seen.ids):
            self._ids |= seen.ids
            self._at.update(zip(map(table.addresses.__getitem__, seen.positions), itertools.count(first)))
            leaves += seen.leaves
            data += map(table.tensors.__getitem__, seen.positions)
            return seen.text
        text = msgspec.Raw(msgspec.json.encode(self.encode(rows, path)))
        where = {id(tensor): position for position, tensor in enumerate(table.tensors)}
        positions = [where[id(tensor)] for tensor in data[first:] if id(tensor) in where]
        if len(positions) == len(data) - first == len(set(table.addresses)):  # each is stored as it is, and once
            ids = frozenset(leaf[1] for leaf in leaves[first:])
            self._cache.tables[path] = _Seen(table.facts, text, leaves[first:], ids, positions)
        return text

    def _roster(self, entries: Any, path: str) -> msgspec.Raw:
        seen = self._cache.rosters if self._cache else {}
        if path not in seen or seen[path][0] != entries:
            seen[path] = entries, msgspec.Raw(msgspec.json.encode(self.encode(entries, path)))
        return seen[path][1]

    def other(self, value: Any, path: str) -> Any:
        if isinstance(value, Roster):
            return self._roster(value.entries, path)
        if isinstance(value, Table):
            return self._table(value.rows, path)
        if isinstance(value, torch.dtype):
            return ["dtype", dtypes.NAMES[value]]
        if isinstance(value, torch.device):
            return ["device", str(value)]
        if isinstance(value, StoredTensor):
            return self._by_identity(value, id(value), path)
        if isinstance(value, PerRank):
            return self.encode(value.first, path)
        return self._instance(value, path)

    def _instance(self, value: Any, path: str) -> Any:
        if values.kind_of(value) != "registered":
            if isinstance(value, torch.Tensor | Sharded):
                return self._tensor(value, path)
            if adapter := self._adapters.find(value):
                return self.encode(adapter.capture(value, path, self._captured.graph), path)
        return self.encode(values.lower(value, path) or super().other(value, path), path)

    def _tensor(self, value: Any, path: str) -> Any:
        if sharded := as_sharded(value, path):
            return self._sharded(sharded, path)
        if torch.nn.parameter.is_lazy(value):
            refuse(path, "a lazy parameter that has no shape yet", "Run one forward pass first.")
        if isinstance(value, torch.nn.Parameter) or value.requires_grad:
            name = "Parameter" if isinstance(value, torch.nn.Parameter) else "Tensor"
            return self.encode(Node("parameter", name, value.detach(), {"requires_grad": value.requires_grad}), path)
        if not tensors.is_dense(value):
            return self.encode(tensors.take_apart(value, path), path)
        self._require_values(value, path)
        return self._by_address(value, path)

    def _sharded(self, sharded: Sharded, path: str) -> Leaf:
        for _, shard in sharded.shards:
            self._require_values(shard, path)
        # A rank with an empty shard can't tell a tie by address, and every rank has to see the same ties.
        return self._by_identity(sharded, sharded.identity or id(sharded), path)

    def _by_identity(self, data: Sharded | StoredTensor, identity: int, path: str) -> Leaf:
        if identity not in self._at:
            self._at[identity] = len(self._captured.leaves)
            self._add(data, path, data.device)
        return self._captured.leaves[self._at[identity]]

    def _by_address(self, tensor: torch.Tensor, path: str) -> Leaf:
        """The leaf of an exact alias, or else a new one."""
        leaves, data = self._captured.leaves, self._captured.data
        if tensor.numel() and (address := devices.address(tensor)):
            if address not in self._at:
                self._at[address] = len(leaves)
            else:
                later = self._later.setdefault(address, [])
                for item in (self._at[address], *later):
                    other, same_dtype = data[item], leaves[item][2] == dtypes.NAMES[tensor.dtype]
                    if same_dtype and isinstance(other, torch.Tensor) and devices.is_same_view(other, tensor):
                        return leaves[item]
                later.append(len(leaves))
        return self._add(tensor, path, tensor.device.type)

    def _add(self, data: Data, path: str, device: str) -> Leaf:
        name, copies = path, 1
        while name in self._ids:
            copies += 1
            name = f"{path}~{copies}"
        leaf = ("tensor", name, dtypes.NAMES[data.dtype], tuple(data.shape), device)
        self._ids.add(name)
        self._captured.leaves.append(leaf)
        self._captured.data.append(tensors.as_bits(data) if isinstance(data, torch.Tensor) else data)
        return leaf

    def _require_values(self, tensor: torch.Tensor, path: str) -> None:
        if tensor.is_meta and not self._rehearsal:
            refuse(path, "a tensor on the meta device", "Restore or initialise it first.")


# The tags that `TensorEncoder` adds, less "tensor", whose meaning depends on the reader.
DECODERS: dict[str, Callable[..., Any]] = {
    "size": lambda *sizes: torch.Size(sizes),
    "dtype": dtypes.BY_NAME.__getitem__,
    "device": lambda name: torch.device(str(name)),
}
