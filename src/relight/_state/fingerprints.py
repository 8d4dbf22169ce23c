"""Digests of the frozen weights that `relight.trainable` leaves out, by which a resume knows its base model."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import xxhash

from relight._source.byte_ranges import content_digests
from relight._state.read_back import dense_parts
from relight._torch import tensors


class _Known(NamedTuple):
    stamp: tensors.Stamp
    digest: bytes


class FrozenWeights:
    """Remembers the digest of each frozen weight, so that it is hashed again only if torch has seen it change."""

    def __init__(self) -> None:
        self._known: dict[str, _Known] = {}

    def fingerprint(self, parameters: dict[str, torch.Tensor], state_dict: dict[str, Any]) -> str:
        """What `fingerprint` gives for the entries of a state dict that are these frozen parameters."""
        known = {}
        for key, value in state_dict.items():
            if key in parameters:
                stamp = tensors.stamp(parameters[key])
                earlier = self._known.get(key)
                known[key] = earlier if earlier and earlier.stamp == stamp else _Known(stamp, _digest(value))
        self._known = known
        return _combined(entry.digest for entry in known.values())


def fingerprint(weights: Iterable[Any]) -> str:
    """A digest of this rank's part of some weights, in their order. Their names don't count, so they may be renamed."""
    return _combined(map(_digest, weights))


def _digest(weight: Any) -> bytes:
    return b"".join(content_digests(dense_parts(weight)))


def _combined(digests: Iterable[bytes]) -> str:
    return xxhash.xxh3_128_hexdigest(b"".join(digests))
