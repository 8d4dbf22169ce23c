"""A state whose every value follows from one number, its stamp, so that a mix of two saves shows."""

import collections
import warnings

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Shard

import relight
from relight._native import schema
from relight._storage import LOCK, SUPERSEDED, locate

WIDTH = 70_000  # floats: enough for preallocation and direct I/O


class MixError(AssertionError):
    """Something loaded, and it isn't what any one save held."""


def new_state(stamp=0, width=WIDTH, mesh=None):
    """With a `mesh`, it has a sharded tensor too."""
    model = nn.ParameterDict({"large": nn.Parameter(torch.empty(width)), "small": nn.Parameter(torch.empty(9))})
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    for parameter in model.values():
        optimizer.state[parameter]["momentum_buffer"] = torch.empty_like(parameter)
    state = {"model": model, "optimizer": optimizer, "frozen": torch.arange(100.0), "stamp": stamp}
    if mesh:
        state["sharded"] = DTensor.from_local(torch.empty(1000), mesh, [Shard(0)])
    return restamp(state, stamp)


@torch.no_grad()
def restamp(state, stamp):
    for number, tensor in enumerate(_tensors(state)):
        torch.add(torch.arange(len(tensor)), stamp * 8 + number, out=tensor)
    if "sharded" in state:
        state["sharded"].to_local().fill_(stamp)
    state["stamp"] = stamp
    return state


def stamp_of(state):
    """Of a live state, or of what `relight.load` gives."""
    tensors = _tensors(state)
    stamp = int(tensors[0][0].nan_to_num(-1, -1, -1)) // 8
    right = len(tensors) == 4 and state["stamp"] == stamp and torch.equal(state["frozen"], torch.arange(100.0))
    right = right and all(torch.equal(t, torch.arange(len(t)) + float(stamp * 8 + n)) for n, t in enumerate(tensors))
    if (sharded := state.get("sharded")) is not None:
        right = right and bool(((sharded.to_local() if isinstance(sharded, DTensor) else sharded) == stamp).all())
    if not right:
        raise MixError(f"stamp {state['stamp']} came with tensors that start with {[t[0].item() for t in tensors]}")
    return stamp


def _tensors(state):
    model, optimizer = (x if isinstance(x, dict) else x.state_dict() for x in (state["model"], state["optimizer"]))
    moments = [optimizer["state"][key]["momentum_buffer"] for key in optimizer["param_groups"][0]["params"]]
    return [model["large"], model["small"], *moments]


def stamps_in(place):
    """Of every checkpoint there, oldest first. Each has to load, with no warning of a damaged one."""
    with warnings.catch_warnings(action="error", category=relight.CheckpointWarning):
        return [stamp_of(relight.load(checkpoint, rank=0)) for checkpoint in relight.list_checkpoints(place)]


def debris_in(place):
    """The files that are part of no checkpoint, by the attempt that wrote them."""
    folder, found = locate(place), collections.defaultdict(list)
    entries = folder.entries()
    own = schema.decode_root(folder.read(schema.ROOT, 1 << 20), "").attempt if schema.ROOT in entries else ""
    for name, entry in entries.items():
        if entry.is_folder:
            found |= debris_in(folder.path_of(name))
        elif name not in (schema.ROOT, LOCK, SUPERSEDED) and schema.attempt_of(name) != own:
            found[schema.attempt_of(name)].append(name)
    return dict(found)
