"""Names the master weights of a 16-bit run in stage 0, which DeepSpeed stores by position alone.

A group's order need not be the model's. But each 16-bit weight is its master rounded, so their values pair them up.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from relight._base.boxes import boxes_of_range
from relight._foreign.pickles.plain_tree import unwrapped
from relight._foreign.tools.deepspeed.optimizer import ZeroOptimizer
from relight._source.read_scheduler import read_requests
from relight._source.stored_tensors import Request, StoredTensor

_SAMPLE = 4096  # how many of a weight's first elements are compared


class NamedMasters(NamedTuple):
    """The master weights and the optimizer's state dict, both by parameter name."""

    weights: dict[str, StoredTensor]
    optimizer: dict[str, Any]
    alike: list[str]  # the weights that their values couldn't tell from another, so that the model's order decided


class UnnamedMasterError(Exception):
    """A master weight rounds to none of the model's weights."""


def name_masters(model_file: dict[str, Any]) -> NamedMasters:
    """Reads a little of every weight to find its master.

    Raises:
        UnnamedMasterError: They don't pair up.
    """
    wrapper = model_file["optimizer"]
    inner = wrapper["optimizer_state_dict"]
    candidates = _Candidates(model_file)
    if "fp32_groups_flat" in wrapper:
        # This is stage 1 on a single rank in all but name.
        shapes = [candidates.take_flat(unwrapped(vector)) for vector in wrapper["fp32_groups_flat"]]
        rank = {"single_partition_of_fp32_groups": wrapper["fp32_groups_flat"], "base_optimizer_state": inner}
        zero = ZeroOptimizer({"param_shapes": shapes}, [rank])
        return NamedMasters(zero.master_weights(), zero.state_dict(), candidates.alike)

    masters = [unwrapped(master) for group in wrapper["fp32_groups"] for master in group]
    names = [candidates.take(master, 0, is_flat=False) for master in masters]
    state = {names[position]: entry for position, entry in inner["state"].items()}
    groups = [group | {"params": [names[position] for position in group["params"]]} for group in inner["param_groups"]]
    optimizer = inner | {"state": state, "param_groups": groups}
    return NamedMasters(dict(zip(names, masters, strict=True)), optimizer, candidates.alike)


class _Candidates:
    """The model's weights for which no master has been found yet, in the model's order."""

    def __init__(self, model_file: dict[str, Any]) -> None:
        self.alike: list[str] = []
        first_names: dict[StoredTensor, str] = {}
        buffers = set(model_file["buffer_names"])
        for name, value in model_file["module"].items():
            is_weight = isinstance(value, StoredTensor) and value.dtype.is_floating_point and value.nbytes
            if is_weight and name not in buffers:
                first_names.setdefault(value, name)
        self._weights = {name: weight for weight, name in first_names.items()}
        samples = _read_samples(list(first_names), 0)
        self._samples = {name: _raw_bytes(sample) for name, sample in zip(self._weights, samples, strict=True)}

    def take_flat(self, vector: StoredTensor) -> dict[str, tuple[int, ...]]:
        """Returns the shapes, by name, of the weights whose masters lie end to end in `vector`."""
        weights = dict(self._weights)
        shapes = {}
        offset = 0
        while offset < vector.shape[0]:
            name = self.take(vector, offset, is_flat=True)
            shapes[name] = weights[name].shape
            offset += math.prod(shapes[name])
        return shapes

    def take(self, master: StoredTensor, offset: int, is_flat: bool) -> str:
        """Returns the name of the weight whose master starts at that offset."""
        (sample,) = _read_samples([master], offset)
        room = math.prod(master.shape) - offset
        rounded = {dtype: _raw_bytes(sample.to(dtype)) for dtype in {weight.dtype for weight in self._weights.values()}}
        matches = []
        for name, weight in self._weights.items():
            fits = math.prod(weight.shape) <= room if is_flat else weight.shape == master.shape
            if fits and rounded[weight.dtype].startswith(self._samples[name]):
                matches.append(name)
        if not matches:
            raise UnnamedMasterError
        if len(matches) > 1:
            self.alike += [name for name in matches if name not in self.alike]
        del self._weights[matches[0]]
        return matches[0]


def _read_samples(tensors: Sequence[StoredTensor], offset: int) -> list[torch.Tensor]:
    """Reads some elements of each flattened tensor. Nothing is restored from them, so their checksums can wait."""
    samples = []
    requests = []
    for tensor in tensors:
        stop = min(offset + _SAMPLE, math.prod(tensor.shape))
        samples.append(torch.empty(stop - offset, dtype=tensor.dtype, device="cpu"))
        boxes = list(boxes_of_range(tensor.shape, offset, stop))
        for box, target in zip(boxes, samples[-1].split([box.numel for box in boxes]), strict=True):
            requests.append(Request(tensor, box, target.view(box.size)))
    read_requests(requests)
    return samples


def _raw_bytes(values: torch.Tensor) -> bytes:
    return values.view(torch.uint8).numpy().tobytes()
