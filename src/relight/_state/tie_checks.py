"""Checks that live tensors which share memory can all get the values that the checkpoint has for them."""

import torch

from relight._base.errors import StateMismatchError
from relight._source.source import Source
from relight._source.stored_tensors import StoredTensor
from relight._state.findings import Findings
from relight._state.tensor_targets import TensorTargets


def report_unequal_ties(source: Source, targets: TensorTargets, findings: Findings) -> None:
    """Compares the stored tensors that go to one live tensor, before anything is changed.

    Some tools store a tied weight once for each of its names. If the copies differ, the live tie would lose one.
    """
    for tie in targets.ties:
        if not _are_equal(source, tie.first, tie.second):
            findings.mismatch(tie.path, "tied to another tensor in the live state, but stored with other values")


def check_overlapping_targets(source: Source, targets: TensorTargets) -> None:
    """Raises if reading one tensor has overwritten a part of another. Call it after the reads.

    Views of one buffer can each keep their values only if they overlapped in the same way when they were saved.
    """
    for span in targets.overlapping():
        for box, expected in source.stream(span.stored):
            live = span.target.detach()[box.slices()].cpu().resolve_conj().resolve_neg()
            if not _have_same_bits(live, expected.to(live.dtype)):
                raise StateMismatchError(
                    f"A live tensor of shape {list(span.target.shape)} shares memory with another, but the checkpoint "
                    "has different values for the two. Give each its own memory, with clone()."
                )


def _are_equal(source: Source, first: StoredTensor, second: StoredTensor) -> bool:
    if first.dtype != second.dtype or first.shape != second.shape:
        return False
    slabs = zip(source.stream(first), source.stream(second), strict=False)
    return all(_have_same_bits(ours, theirs) for (_, ours), (_, theirs) in slabs)


def _have_same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Compares bytes and not numbers, so that NaN equals itself."""
    return torch.equal(_bytes(first), _bytes(second))


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1).contiguous().view(torch.uint8)
