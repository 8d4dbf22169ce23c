"""Storage for `torch.distributed.checkpoint`'s `save`, `async_save` and `load`. See docs/integrations.md."""

import dataclasses
import io
import secrets
import time
import uuid
import warnings
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    StorageMeta,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import (
    LoadItemType,
    LoadPlan,
    LoadPlanner,
    ReadItem,
    SavePlan,
    SavePlanner,
    WriteItem,
)
from torch.distributed.checkpoint.storage import StorageReader, StorageWriter, WriteResult

from relight._api.checkpoint import StorageOptions, find, source_of
from relight._api.saver import Saver, SaveRequest
from relight._api.single_folder import SingleFolder
from relight._base.boxes import Box
from relight._base.errors import CheckpointWarning, RunConflictError, StorageError
from relight._base.text import shorten
from relight._base.tree import PerRank, walk
from relight._foreign.component_names import with_int_keys
from relight._foreign.pickles.plain_tree import plain
from relight._foreign.tools.dcp import nested
from relight._integrations import dcp_buffers, dcp_keys
from relight._integrations.lost_classes import lost_classes, picklable, warn_of_lost_classes
from relight._native import commits
from relight._native.commits import Commit
from relight._native.committer import Label
from relight._native.stager import SaveSettings
from relight._ranks.world import DEFAULT_TIMEOUT, World, checked_timeout
from relight._source.source import Source
from relight._source.stored_tensors import Request, StoredTensor
from relight._state import values
from relight._state.components import components_of
from relight._storage import Location, locate
from relight._torch import devices
from relight._torch.sharding import Sharded, as_sharded

__all__ = ["Reader", "Writer"]


class _Located:
    """What the writer and the reader share: a path that DCP may replace with its `checkpoint_id`."""

    def __init__(self, path: Location | None, storage_options: StorageOptions) -> None:
        self._storage_options = storage_options
        self._path: Location | None = None
        self.reset(path)

    def reset(self, checkpoint_id: Location | None = None) -> None:
        if checkpoint_id is not None:
            locate(checkpoint_id, self._storage_options)
            self._path = checkpoint_id

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Location) -> bool:
        try:
            locate(checkpoint_id)
        except (TypeError, ValueError):
            return False
        return True

    def _location(self) -> Location:
        if self._path is None:
            raise ValueError(f"Give the {type(self).__name__} a path, or pass checkpoint_id=.")
        return self._path


class _Orders(NamedTuple):
    """What the coordinator tells each rank.

    Attributes:
        members: The ranks that take part in the save.
        session: A name that tells this save's meeting from any other.
        uneven: The paths of the dicts whose keys differ between ranks.
    """

    members: list[int]
    session: str
    uneven: set[dcp_keys.Path]


class Writer(_Located, StorageWriter):
    """A `storage_writer` for `dcp.save` and `dcp.async_save` that writes a relight checkpoint.

    Top-level `step` and `epoch` become the checkpoint's.

    Args:
        path: A folder or a bucket's URL. It may be left out if DCP is given `checkpoint_id=`.
        overwrite: Whether to replace, atomically, a checkpoint that is already there. If not, the save fails.
        compress: Whether to compress the files, without loss.
        timeout: How many seconds to wait for another rank, its write included.
        storage_options: Credentials and other settings for a bucket.

    Attributes:
        save_id: On the coordinator, what tells the last finished save from any other. A `Reader` reports the same.

    Example:
        import torch.distributed.checkpoint as dcp

        dcp.save({"model": model, "step": 500}, storage_writer=relight.dcp.Writer("checkpoints/warm"))
    """

    def __init__(
        self,
        path: Location | None = None,
        *,
        overwrite: bool = True,
        compress: bool = False,
        timeout: float = DEFAULT_TIMEOUT,
        storage_options: StorageOptions = None,
    ) -> None:
        super().__init__(path, storage_options)
        self._overwrite = overwrite
        self._compress = compress
        self.save_id: str | None = None
        self._timeout = checked_timeout(timeout)
        self._items: list[WriteItem] | None = None

    def storage_meta(self) -> StorageMeta:
        return StorageMeta(checkpoint_id=self._path)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._location()
        if not kwargs.get("use_collectives", True) and dist.is_initialized() and dist.get_world_size() > 1:
            raise ValueError("The ranks commit one checkpoint together, so use_collectives=False can't be used.")

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        # DCP is about to drop the items that several ranks have. We need them all, in case their values differ.
        self._items = list(plan.items) if plan.usable else None
        return dataclasses.replace(plan, storage_data=dist.get_rank() if dist.is_initialized() else 0)

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        folder = locate(self._location(), self._storage_options)
        if not self._overwrite and commits.is_checkpoint(folder):
            raise RunConflictError(f"A checkpoint already exists at {folder}. Pass overwrite=True to replace it.")
        paths = [plan.planner_data.values() for plan in plans if isinstance(plan.planner_data, dict)]
        orders = _Orders([plan.storage_data for plan in plans], secrets.token_hex(8), dcp_keys.uneven_dicts(paths))
        return [dataclasses.replace(plan, storage_data=orders) for plan in plans]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> torch.futures.Future[list[WriteResult]]:
        began = time.perf_counter()
        orders: _Orders = plan.storage_data
        folder = locate(self._location(), self._storage_options)
        with World.among(orders.members, orders.session, self._timeout).meet("save") as meeting:
            state = {name: with_int_keys(part) for name, part in _planned_state(self._items, planner).items()}
            label = Label(step=_count_in(state, "step"), epoch=_count_in(state, "epoch"))
            if orders.uneven:
                state = dcp_keys.with_parts_marked(state, orders.uneven)
            components = components_of(state, changing=False)
        request = SaveRequest(components=components, label=label, is_live=False, began=began)
        Saver(SaveSettings(compress=self._compress)).save(request, SingleFolder(folder), meeting)
        return _finished([])

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        """Only labels what `dcp.save` returns, because `write_data` ends when the ranks have committed."""
        self.save_id = commits.read_commit(locate(self._location(), self._storage_options)).root.attempt
        metadata.storage_meta = StorageMeta(checkpoint_id=self._path, save_id=self.save_id)


def _count_in(state: dict[str, Any], key: str) -> int | None:
    count = state.get(key)
    return count if type(count) is int and count >= 0 else None


def _planned_state(items: list[WriteItem] | None, planner: Any) -> dict[str, Any]:
    """This rank's values, nested again. Only tensors go through the planner, which would pickle anything else."""
    if not hasattr(planner, "state_dict"):
        raise TypeError(f"{type(planner).__name__} has no state_dict to save from. Derive it from DefaultSavePlanner.")
    if items is None:  # a planner that caches its plans leaves out an unchanged one
        items = create_default_local_save_plan(planner.state_dict, planner.is_coordinator).items
    flat: dict[str, Any] = {}
    for item in items:
        key = item.index.fqn
        data = item.tensor_data
        if data is None:
            flat[key] = dcp_buffers.as_data(planner.lookup_object(item.index))
            continue
        tensor = planner.resolve_data(item).detach()
        if data.chunk.sizes == data.size and not as_sharded(planner.state_dict.get(key), key):
            flat[key] = tensor
            continue
        sharded = flat.setdefault(key, Sharded(tensor.dtype, tuple(data.size), [], 0, tensor.device.type))
        if tensor.numel():
            sharded.shards.append((Box(tuple(data.chunk.offsets), tuple(data.chunk.sizes)), tensor))
    return nested(flat, getattr(planner, "mappings", {}))


class Reader(_Located, StorageReader):
    """A `storage_reader` for `dcp.load` that reads a checkpoint of any format, from any number of ranks.

    Args:
        path: Any path that `relight.restore` takes. It may be left out if DCP is given `checkpoint_id=`.
        storage_options: Credentials and other settings for a bucket.

    Attributes:
        load_id: What tells this reader's load from any other.

    Example:
        import torch.distributed.checkpoint as dcp

        relight.save({"model": model}, "checkpoints/warm")
        dcp.load({"model": model}, storage_reader=relight.dcp.Reader("checkpoints/warm"))
    """

    def __init__(self, path: Location | None = None, *, storage_options: StorageOptions = None) -> None:
        super().__init__(path, storage_options)

    def reset(self, checkpoint_id: Location | None = None) -> None:
        super().reset(checkpoint_id)
        self.load_id = str(uuid.uuid4())

    def read_metadata(self) -> Metadata:
        found = find(self._location(), self._storage_options)
        save_id = found.root.attempt if isinstance(found, Commit) else None
        source = source_of(found)
        self._identity = (save_id, source.step)  # Another tool's checkpoints in a run differ at least in their steps.
        self._source = source
        rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        contents = source.contents(rank if source.world_size == size else None)
        if source.has_own_keys:  # It answers to relight's names for its parts as well.
            own = _by_key(plain(contents))
            aliases = _by_key({name: source.tree(name) for name in source.components})
        else:
            own = _by_key(contents)
            aliases = {}
        self._stored = {key: value for key, (_, value) in (aliases | own).items()}
        entries = dcp_keys.Entries(_metadata_by_key(own), _metadata_by_key(aliases))
        storage_meta = StorageMeta(checkpoint_id=self._path, save_id=save_id, load_id=self.load_id)
        return Metadata(entries, {key: path for key, (path, _) in own.items()}, storage_meta=storage_meta)

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """`read_metadata` has opened the checkpoint."""

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return dataclasses.replace(plan, storage_data=self._identity)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        if len({plan.storage_data for plan in plans}) > 1:
            raise StorageError(f"The ranks find different checkpoints at {self._source.path}. Name one step's folder.")
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> torch.futures.Future[None]:
        source = self._source
        stored = {item.storage_index.fqn: self._stored[item.storage_index.fqn] for item in plan.items}
        differing = [key for key, value in stored.items() if _differs_between_ranks(value)]
        _warn_of(differing, source, "these differed between the ranks that saved them, and are the first one's")

        tensor_items = [item for item in plan.items if item.type != LoadItemType.BYTE_IO]
        reads = [(item, _read_request(item, stored[item.storage_index.fqn], planner)) for item in tensor_items]
        cast = [item.storage_index.fqn for item, request in reads if request.stored.dtype != request.target.dtype]
        _warn_of(cast, source, "these are cast to the live tensors' dtypes")
        others = _read_all_but_tensors(source, stored)

        requests = [request for _, request in reads]
        devices.mark_changed([request.target for request in requests])
        try:
            source.fill(requests)
        finally:
            source.finish()
        for item, request in reads:
            planner.commit_tensor(item, request.target)
        for item in plan.items:
            if item.type == LoadItemType.BYTE_IO:
                # A planner takes only a pickle. This one is of a value that was read as data, and stays in memory.
                buffer = io.BytesIO()
                torch.save(others[item.storage_index.fqn], buffer)
                buffer.seek(0)
                planner.load_bytes(item, buffer)
        return _finished(None)


def _differs_between_ranks(value: Any) -> bool:
    return any(isinstance(inner, PerRank) for _, inner in walk(value))


def _read_request(item: ReadItem, stored: Any, planner: LoadPlanner) -> Request:
    box = Box(tuple(item.storage_offsets), tuple(item.lengths))
    return Request(_first(stored), box, planner.resolve_tensor(item).detach())


def _read_all_but_tensors(source: Source, stored: dict[str, Any]) -> dict[str, Any]:
    """Reads the values that DCP's own writer would have pickled, by key."""
    others = {key: value for key, value in stored.items() if not isinstance(_first(value), StoredTensor)}
    others = dcp_buffers.with_buffers(others)
    warn_of_lost_classes(lost_classes(others), source.path)
    read: dict[str, Any] = values.materialize(source, picklable(others))
    return read


def _by_key(tree: Any) -> dict[str, tuple[dcp_keys.Path, Any]]:
    """Each leaf of a stored tree and its path, by the dotted key that DCP would give it."""
    return {".".join(map(str, path)): (path, value) for path, value in dcp_keys.leaves(tree) if path}


def _first(value: Any) -> Any:
    return value.first if isinstance(value, PerRank) else value


def _metadata_by_key(leaves: dict[str, tuple[dcp_keys.Path, Any]]) -> dict[str, Any]:
    return {key: _storage_metadata(value) for key, (_, value) in leaves.items()}


def _storage_metadata(value: Any) -> Any:
    if not isinstance(stored := _first(value), StoredTensor):
        return BytesStorageMetadata()
    # One chunk, however it was split: a source reads any box.
    size = torch.Size(stored.shape)
    whole = ChunkStorageMetadata(torch.Size([0] * len(size)), size)
    return TensorStorageMetadata(TensorProperties(stored.dtype), size, [whole])


def _warn_of(keys: list[str], source: Source, what: str) -> None:
    if keys:
        warnings.warn(f"{source.path}: {what}: {shorten(dict.fromkeys(keys))}.", CheckpointWarning, 3)


def _finished(result: Any) -> torch.futures.Future[Any]:
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(result)
    return future
