"""Decides where each stored tensor is read to: into the live one if it can be, and otherwise into a new one."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from relight._base.boxes import Box, Shape
from relight._source.source import Source
from relight._source.stored_tensors import Request, StoredTensor
from relight._state import values
from relight._state.component_graph import ComponentGraph
from relight._state.findings import Findings
from relight._state.marked_shards import OwnParts
from relight._state.restore_options import Device, RestoreOptions
from relight._state.thunks import Thunk, given
from relight._torch import devices, dtypes, marks, tensors
from relight._torch.sharding import Sharded, as_sharded, distribute_like, is_dtensor, local_part

_SPARE = 64 << 20  # The bytes that a restore may hold twice.

# What makes two targets the same memory: an address, dtype, shape, strides and device, or failing that an `id`.
# It is a plain tuple because one is made for every tensor.
_Identity = tuple[int, torch.dtype, torch.Size, tuple[int, ...], torch.device] | int


class Tie(NamedTuple):
    """Two stored tensors that go to one live tensor, and so have to be equal."""

    path: str
    first: StoredTensor
    second: StoredTensor


class Span(NamedTuple):
    """The range of addresses that reading a stored tensor into its target writes to."""

    start: int
    stop: int
    stored: StoredTensor
    target: torch.Tensor


class TensorTargets:
    """Owns the list of reads of one restore, and knows which live memory each of them fills. It reads nothing itself.

    A target is the tensor that a stored one is read into. The first stored tensor that is planned for a live tensor
    claims it, so that a tied weight is read once.
    """

    def __init__(self, source: Source, graph: ComponentGraph, options: RestoreOptions, findings: Findings) -> None:
        self._source = source
        self._graph = graph
        self._options = options
        self._findings = findings
        self._requests: list[Request] = []
        self._claims: dict[_Identity, tuple[StoredTensor, Any]] = {}  # The stored tensor and its target.
        self._claimed_tensors: list[torch.Tensor] = []
        self._ties: list[Tie] = []
        self._replacements: dict[int, torch.Tensor] = {}  # What each meta or lazy tensor will become, by its `id`.
        self._new_tensors: dict[tuple[int, Device], torch.Tensor] = {}  # By the `id` of the stored one, and device.
        self._strides: dict[int, Shape] = {}  # What some tensors had when they were saved, by the `id` of the stored.
        self._spare_bytes = _SPARE
        self._own_parts = OwnParts() if marks.in_use() else None

    @property
    def requests(self) -> Sequence[Request]:
        """Every read that has been planned."""
        return self._requests

    @property
    def claimed_tensors(self) -> list[torch.Tensor]:
        """The live tensors that are filled in place, in the order they were planned. Callers don't change the list."""
        return self._claimed_tensors

    @property
    def ties(self) -> Sequence[Tie]:
        return self._ties

    def plan_dense(
        self, live: Any, stored: StoredTensor, path: str, owner: torch.Tensor | None, in_place: bool
    ) -> Thunk:
        """Plans a dense or sharded live tensor whose shape and dtype are fixed. See `Planner.plan_tensor`."""
        if owner is None:
            owner = live
        if self._own_parts and (mark := marks.checked(live, path)):
            if stored.shape != mark.shape:
                self._findings.mismatch(path, f"stored {list(stored.shape)}, live {list(mark.shape)} on all its ranks")
                self._findings.advise("If the ranks saved their shards unmarked, restore before calling mark_sharded.")
                return lambda: live
            stored = self._own_parts.of(stored, live)
        is_lazy = torch.nn.parameter.is_lazy(live)
        if not is_lazy and tuple(live.shape) != stored.shape:
            self._findings.mismatch(path, f"stored {list(stored.shape)}, live {list(live.shape)}")
            return lambda: live
        if live.dtype != stored.dtype:
            change = f"stored {dtypes.NAMES[stored.dtype]}, live {dtypes.NAMES[live.dtype]}"
            if self._options.strict:
                self._findings.mismatch(path, change)
                return lambda: live
            self._findings.inexact(f"{path}: {change}; it was cast")
        self._findings.fits()
        lacks_memory = isinstance(live, torch.Tensor) and (is_lazy or live.is_meta or tensors.overlaps_itself(live))
        if lacks_memory:
            return self._plan_replacement(live, stored, path, owner)
        target = live if in_place else self._empty_like(live, live.dtype)
        self._claim_and_request(target, stored, path)
        return lambda: target

    def plan_companion(self, parameter: torch.Tensor, live: Any, stored: StoredTensor, is_cast: bool) -> Thunk:
        """Plans optimizer state or a gradient, which gets the device, strides and sharding of its parameter.

        With `is_cast`, it gets the parameter's dtype too.
        """
        is_ordinary = (
            type(parameter) is torch.nn.Parameter and parameter.layout is torch.strided and not parameter.is_meta
        )
        has_exceptions = is_cast or self._own_parts or self._replacements or self._strides
        if live is None and is_ordinary and not has_exceptions and parameter.shape == stored.shape:
            # A new optimizer asks this thousands of times. It is a short cut through the rest.
            new = devices.untouched(torch.empty_like(parameter, dtype=stored.dtype))
            self._requests.append(Request(stored, Box.whole(stored.shape), new))
            return lambda: new
        if self._own_parts:
            stored = self._own_parts.of(stored, parameter)
        if live is not None and not is_cast and self.try_in_place(live, stored):
            return lambda: live
        parameter = self.restored_form(parameter)
        if self._strides and id(stored) in self._strides and not is_cast and not is_dtensor(parameter):
            return given(self.new_target(stored, device=self._real_device(parameter)))
        if not torch.nn.parameter.is_lazy(parameter) and parameter.shape == stored.shape:
            target = self._empty_like(parameter, parameter.dtype if is_cast else stored.dtype)
            self._request(target, stored)
            return lambda: target
        target = self.new_target(stored, device=self._real_device(parameter))
        if is_dtensor(parameter) and stored.shape:
            target = distribute_like(parameter, target, replicate=True)
        if is_cast:
            return lambda: target.to(parameter.dtype)
        return lambda: target

    def try_in_place(self, live: Any, stored: StoredTensor) -> bool:
        """Plans to read into `live` if it suits and nothing else has claimed it. Returns whether it gets `stored`."""
        if self._own_parts:
            stored = self._own_parts.of(stored, live)
        if not _can_hold(live, stored):
            return False
        if self._strides and not is_dtensor(live) and self._strides.get(id(stored), live.stride()) != live.stride():
            return False
        claim = self._claims.get(_identity(live))
        if claim:
            claimant, _ = claim
            return claimant is stored
        self._claim_and_request(live, stored, "")
        return True

    def new_target(self, stored: StoredTensor, like: Any = None, device: Device | None = None) -> torch.Tensor:
        """Allocates a tensor and plans to read `stored` into it.

        It goes where `like` is; or else to `device`, to the device in the options, or to the kind that it came from.
        """
        if self._own_parts and (part := self._own_parts.of(stored, like)) is not stored:
            target = self.new_target(part, device=self._real_device(like))
            marks.pass_on(like, target)
            return target
        if like is not None and is_dtensor(like) and tuple(like.shape) == stored.shape:
            target = self._empty_like(like, stored.dtype)
            self._request(target, stored)
            return target
        if isinstance(like, torch.Tensor):
            device = self._real_device(like)
        device = device or self._options.device
        if not device:
            device = stored.device if devices.is_available(stored.device) else "cpu"
        key = (id(stored), device)  # Names that shared a tensor when they were saved go on sharing it.
        if key not in self._new_tensors:
            has_strides = self._strides and id(stored) in self._strides
            target = values.allocate(
                stored, device, self._source.path, self._strides[id(stored)] if has_strides else None
            )
            self._new_tensors[key] = target
            self._requests.append(Request(stored, Box.whole(stored.shape), target))
        return self._new_tensors[key]

    def keep_strides(self, stored: StoredTensor, strides: Shape) -> None:
        """Says which strides `stored` is to have. Call it before planning that tensor."""
        self._strides[id(stored)] = strides

    def reserve_room_for_copy(self, live: Any) -> bool:
        """Takes the room to hold a plain tensor twice out of a small budget. Returns whether there was enough."""
        if type(live) is not torch.Tensor or live.requires_grad or not tensors.is_dense(live):
            return False
        if live.nbytes > self._spare_bytes:
            return False
        self._spare_bytes -= live.nbytes
        return True

    def restored_form(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor itself, or the replacement of a meta or lazy one. A meta one's is allocated on first use."""
        key = id(tensor)
        if key in self._replacements:
            return self._replacements[key]
        if tensor.is_meta and not torch.nn.parameter.is_lazy(tensor):
            self._replacements[key] = self._empty_like(tensor, tensor.dtype)
            return self._replacements[key]
        return tensor

    def add_tie(self, tie: Tie) -> None:
        self._ties.append(tie)

    def has_replacements(self) -> bool:
        return bool(self._replacements)

    def is_claimed(self, live: torch.Tensor) -> bool:
        return _identity(live) in self._claims

    def overlapping(self) -> list[Span]:
        """The targets that may share memory with another, so that reading one could spoil the other."""
        spans = []
        for identity, (stored, target) in self._claims.items():
            if type(identity) is tuple and type(target) in (torch.Tensor, torch.nn.Parameter):
                address = identity[0]
                spans.append(Span(address, address + tensors.extent(target), stored, target))
        spans.sort(key=operator.attrgetter("start"))
        found = set()
        furthest = 0  # The position of the span that reaches furthest, of those before this one.
        reach = 0
        for position, span in enumerate(spans):
            if span.start < reach:
                found |= {furthest, position}
            if span.stop > reach:
                furthest = position
                reach = span.stop
        return [spans[position] for position in sorted(found)]

    def _plan_replacement(self, live: torch.Tensor, stored: StoredTensor, path: str, owner: torch.Tensor) -> Thunk:
        """Plans a meta, lazy or expanded tensor. It is read into new memory, which `owner` then takes over."""
        if id(owner) not in self._replacements and not live.is_meta:
            self._replacements[id(owner)] = torch.empty(stored.shape, dtype=live.dtype, device=self._real_device(live))
        target = self.restored_form(owner)
        is_first_name = self._claim_and_request(target, stored, path)
        if is_first_name:
            return lambda: tensors.become(owner, target)
        return lambda: owner

    def _claim_and_request(self, target: Any, stored: StoredTensor, path: str) -> bool:
        """Plans the read, unless something is being read into `target` already. Returns whether it did."""
        identity = _identity(target)
        if identity in self._claims:
            claimant, _ = self._claims[identity]
            if claimant is not stored:
                self._ties.append(Tie(path, claimant, stored))
            return False
        # The claim also keeps the target alive, so that no other tensor can get its address.
        self._claims[identity] = (stored, target)
        if isinstance(target, torch.Tensor):
            self._claimed_tensors.append(target)
        self._request(target, stored, path)
        return True

    def _request(self, target: Any, stored: StoredTensor, path: str = "") -> None:
        """Queues the reads that fill this rank's part of `target`."""
        # Most targets are plain tensors, and the test of the type spares each of them a call.
        sharded = None if type(target) is torch.Tensor else as_sharded(target, path)
        if sharded is None:
            self._requests.append(Request(stored, Box.whole(stored.shape), target))
        else:
            self._requests += [Request(stored, box, view) for box, view in sharded.shards]

    def _real_device(self, tensor: Any) -> Device:
        """The device of a tensor's local part, or for a meta tensor the device on which it will become real."""
        if not tensor.is_meta:
            return local_part(tensor).device
        if id(tensor) in self._graph.offloaded:
            return "cpu"
        if self._options.device:
            return self._options.device
        return tensor.device_mesh.device_type if is_dtensor(tensor) else "cpu"

    def _empty_like(self, like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """An uninitialised dense tensor with the shape, strides, sharding and real device of `like`."""
        local = local_part(like)
        device = self._real_device(like)
        has_strides = local.layout is torch.strided and (type(local) is torch.Tensor or tensors.is_dense(local))
        if not has_strides:
            return torch.empty(like.shape, dtype=dtype, device=device)
        empty = devices.untouched(torch.empty_like(local, dtype=dtype, device=device, requires_grad=False))
        if local is like:
            return empty
        return distribute_like(like, empty)


def _can_hold(live: Any, stored: StoredTensor) -> bool:
    """Whether `stored` can be read straight into `live`, with no cast and no new memory."""
    if not isinstance(live, torch.Tensor):
        return False
    if not tensors.is_dense(live) and as_sharded(live, "") is None:
        return False
    if torch.nn.parameter.is_lazy(live) or live.dtype != stored.dtype or tuple(live.shape) != stored.shape:
        return False
    return not live.is_meta and live.grad_fn is None and not tensors.overlaps_itself(live)


def _identity(target: Any) -> _Identity:
    if isinstance(target, Sharded):
        return id(target)
    local = local_part(target)
    if tensors.is_dense(local) and local.numel():
        address = devices.address(local)
        if address:
            return (address, local.dtype, local.shape, local.stride(), local.device)
    return id(target)
