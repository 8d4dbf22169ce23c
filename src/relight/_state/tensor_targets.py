"""Decides where each stored tensor is read to: into the live one if it can be, and otherwise into a new one."""

import operator
from typing import Any

import torch

from relight._base.boxes import Box
from relight._base.tree import Node
from relight._source.source import Source
from relight._source.stored_tensors import Request, StoredTensor
from relight._state import values
from relight._state.report import Findings, Thunk
from relight._state.restore_options import Device
from relight._torch import devices, dtypes, tensors
from relight._torch.sharding import Sharded, as_sharded, distribute_like, is_dtensor, local_part

_SPARE = 64 << 20  # bytes that a restore may hold twice


class TensorTargets(Findings):
    def __init__(self, source: Source, device: Device | None, strict: bool) -> None:
        super().__init__()
        self.source, self._device, self._strict = source, device, strict
        self.requests: list[Request] = []
        self.written: list[torch.Tensor] = []  # live tensors that are filled in place
        self.twins: list[tuple[str, StoredTensor, StoredTensor]] = []  # tied in the live state, apart in the stored
        self.futures: dict[int, torch.Tensor] = {}  # what each meta or lazy tensor will become, by its `id`
        self.cast: dict[int, torch.dtype] = {}  # the stored dtype of each live tensor that has another, by its `id`
        self._claims: dict[Any, tuple[StoredTensor, Any]] = {}
        self._spare = _SPARE
        self._fresh: dict[tuple[int, Device], torch.Tensor] = {}

    def dense(self, live: Any, stored: StoredTensor, path: str, owner: Any, in_place: bool) -> Thunk:
        """Fits a live tensor whose shape and dtype are given. `owner` is the parameter that it is a view of."""
        lazy = torch.nn.parameter.is_lazy(live)
        if not lazy and tuple(live.shape) != stored.shape:
            self.mismatch(path, f"stored {list(stored.shape)}, live {list(live.shape)}")
            return lambda: live
        if live.dtype != stored.dtype:
            change = f"stored {dtypes.NAMES[stored.dtype]}, live {dtypes.NAMES[live.dtype]}"
            if self._strict:
                self.mismatch(path, change)
                return lambda: live
            self.inexact(f"{path}: {change}; it was cast")
            self.cast[id(live if owner is None else owner)] = stored.dtype
        self.fitted += 1
        if isinstance(live, torch.Tensor) and (lazy or live.is_meta or tensors.overlaps_itself(live)):
            owner = live if owner is None else owner
            if id(owner) not in self.futures and not live.is_meta:
                self.futures[id(owner)] = torch.empty(stored.shape, dtype=live.dtype, device=self._real(live))
            target = self.future(owner)
            if first := self._claim(target, stored, path):
                self._request(target, stored, path)
            return lambda: tensors.become(owner, target) if first else owner
        target = live if in_place else self._empty_like(live, live.dtype)
        if self._claim(target, stored, path):
            self._request(target, stored, path)
        return lambda: target

    def into(self, live: Any, stored: StoredTensor) -> bool:
        """Reads into `live` if it happens to be right for that, and nothing else is being read into it."""
        if not (isinstance(live, torch.Tensor) and (tensors.is_dense(live) or as_sharded(live, "") is not None)):
            return False
        if torch.nn.parameter.is_lazy(live) or (live.dtype, tuple(live.shape)) != (stored.dtype, stored.shape):
            return False
        if live.is_meta or live.grad_fn is not None or tensors.overlaps_itself(live):
            return False
        if earlier := self._claims.get(self._identity(live)):
            return earlier[0] is stored
        self._claim(live, stored, "")
        self._request(live, stored, "")
        return True

    def is_claimed(self, live: torch.Tensor) -> bool:
        return self._identity(live) in self._claims

    def spares_copy(self, live: Any) -> bool:
        """Takes the room to read a plain tensor beside the live one, if there is some left."""
        if type(live) is not torch.Tensor or live.requires_grad or not tensors.is_dense(live):
            return False
        if live.nbytes > self._spare:
            return False
        self._spare -= live.nbytes
        return True

    def overlapping(self) -> list[tuple[StoredTensor, torch.Tensor]]:
        """The targets that may share memory with another, so that reading one could spoil the other."""
        spans = []
        for identity, (stored, target) in self._claims.items():
            if type(identity) is tuple and type(target) in (torch.Tensor, torch.nn.Parameter):
                spans.append((identity[0], identity[0] + tensors.extent(target), stored, target))
        spans.sort(key=operator.itemgetter(0))
        found, reach, furthest = set(), 0, 0
        for number, (start, stop, _, _) in enumerate(spans):
            if start < reach:
                found |= {furthest, number}
            if stop > reach:
                reach, furthest = stop, number
        return [spans[number][2:] for number in sorted(found)]

    def fresh(self, stored: StoredTensor, like: Any = None, device: Device | None = None) -> torch.Tensor:
        """A new tensor: where the live one is, if there is one, or else on the kind of device that it came from."""
        if is_dtensor(like) and tuple(like.shape) == stored.shape:
            return self._filled(self._empty_like(like, stored.dtype), stored)
        if isinstance(like, torch.Tensor):
            device = self._real(like)
        device = device or self._device or (stored.device if devices.is_available(stored.device) else "cpu")
        if (id(stored), device) not in self._fresh:  # names that shared a tensor go on sharing it
            target = self._fresh[id(stored), device] = values.allocate(stored, device, self.source.path)
            self.requests.append(Request(stored, Box.whole(stored.shape), target))
        return self._fresh[id(stored), device]

    def companion(self, parameter: torch.Tensor, live: Any, stored: StoredTensor, cast: bool = False) -> Thunk:
        """Optimizer state or a gradient, with its parameter's device, strides, sharding and, if `cast`, dtype."""
        if live is not None and not cast and self.into(live, stored):
            return lambda: live
        if not torch.nn.parameter.is_lazy(parameter) and parameter.shape == stored.shape:
            target = self._filled(self._empty_like(parameter, parameter.dtype if cast else stored.dtype), stored)
        else:
            target = self.fresh(stored, device=self._real(parameter))
            if is_dtensor(parameter) and stored.shape:
                target = distribute_like(parameter, target, replicate=True)
        return lambda: target

    def future(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor itself, or for a meta or lazy one, the one that will take its place."""
        if id(tensor) not in self.futures and tensor.is_meta and not torch.nn.parameter.is_lazy(tensor):
            self.futures[id(tensor)] = self._empty_like(tensor, tensor.dtype)
        return self.futures.get(id(tensor), tensor)

    def check_composite(self, live: torch.Tensor, stored: Any, path: str) -> bool:
        """Whether a sparse, quantized or subclassed tensor is like the stored one, but for its count of values."""
        mine = None if tensors.is_dense(live) or is_dtensor(live) else tensors.take_apart(live.detach(), path)
        if not (mine and isinstance(stored, Node) and (mine.kind, mine.name) == (stored.kind, stored.name)):
            self.differs(path, stored, f"a {mine.name if mine else 'dense'} tensor")
            return False
        if mine.kind == "nested":
            return True
        parts = stored.state if isinstance(stored.state, dict) else {"values": stored.state}
        shape = stored.info["shape"] if "shape" in stored.info else getattr(parts.get("values"), "shape", ())
        if tuple(shape) != tuple(live.shape):
            self.mismatch(path, f"stored {list(shape)}, live {list(live.shape)}")
        elif mine.kind == "sparse" and getattr(parts.get("values"), "dtype", None) != live.dtype:
            self.differs(path, parts.get("values"), f"a {dtypes.NAMES[live.dtype]} tensor")
        else:
            return True
        return False

    def _real(self, tensor: Any) -> Device:
        if not tensor.is_meta:
            return local_part(tensor).device
        return self._device or (tensor.device_mesh.device_type if is_dtensor(tensor) else "cpu")

    def _empty_like(self, like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if type(like) is torch.nn.Parameter and like.is_cpu and like.layout is torch.strided:  # thousands are
            return devices.untouched(torch.empty_like(like, dtype=dtype, device="cpu"))
        local = local_part(like)
        if (type(local) is not torch.Tensor and not tensors.is_dense(local)) or local.layout is not torch.strided:
            return torch.empty(like.shape, dtype=dtype, device=self._real(like))
        empty = devices.untouched(torch.empty_like(local, dtype=dtype, device=self._real(like), requires_grad=False))
        return distribute_like(like, empty) if local is not like else empty

    def _filled(self, target: torch.Tensor, stored: StoredTensor) -> torch.Tensor:
        self._request(target, stored, "")
        return target

    def _request(self, target: Any, stored: StoredTensor, path: str) -> None:
        sharded = None if type(target) is torch.Tensor else as_sharded(target, path)
        if sharded is None:
            self.requests.append(Request(stored, Box.whole(stored.shape), target))
        else:
            self.requests += [Request(stored, box, view) for box, view in sharded.shards]

    def _claim(self, target: Any, stored: StoredTensor, path: str) -> bool:
        """False if something is being read into it already."""
        identity = self._identity(target)
        if earlier := self._claims.get(identity):
            if earlier[0] is not stored:
                self.twins.append((path, earlier[0], stored))
            return False
        self._claims[identity] = (stored, target)  # and keeps it alive, so that nothing else gets its address
        if isinstance(target, torch.Tensor):
            self.written.append(target)
        return True

    def _identity(self, target: Any) -> Any:
        if isinstance(target, Sharded):
            return id(target)
        local = local_part(target)
        address = devices.address(local) if tensors.is_dense(local) and local.numel() else 0
        return (address, local.dtype, local.shape, local.stride(), local.device) if address else id(target)
