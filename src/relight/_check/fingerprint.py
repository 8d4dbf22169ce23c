"""A digest of each value that a save would store."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import torch
import xxhash

from relight._api.adapter_table import ADAPTERS
from relight._base import tree_codec
from relight._base.tree import Node, children, join
from relight._state.capture import DECODERS
from relight._state.components import rehearse
from relight._torch import generators
from relight._torch.sharding import Sharded


def of_state(state: Mapping[str, Any]) -> dict[str, bytes]:
    """Made from the very trees that a save writes, so that nothing stored can escape it."""
    captured = rehearse(state, ADAPTERS)
    tensors = {leaf[1]: of_tensor(data) for leaf, data in zip(captured.leaves, captured.data, strict=True)}
    decoders = DECODERS | {"tensor": lambda name, dtype, shape, _: f"{dtype}{shape} {tensors[name]}"}
    digests: dict[str, bytes] = {}
    for name, text in captured.trees.items():
        for path, value in _values(tree_codec.decode(msgspec.json.decode(text), decoders), name):
            digests[path] = xxhash.xxh3_64_digest(digests.get(path, b"") + value.encode(errors="surrogatepass"))
    return digests


def _values(value: Any, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, Node):
        yield path, repr(value.info.get("shape"))
    if isinstance(value, dict) and {"setup", "epoch", "position"} <= value.keys():
        # One of our loaders. The rest may hold the states of generators that the script neither seeds nor uses.
        value = {key: value[key] for key in ("epoch", "position")}
    if below := list(children(value)):
        for key, child in below:
            yield from _values(child, join(path, key))
    elif isinstance(value, set | frozenset):
        yield path, repr(sorted(map(repr, value)))
    else:
        yield path, hex(value) if type(value) is int else repr(value)


def of_generators() -> dict[str, str]:
    return {name: xxhash.xxh3_64_hexdigest(repr(state).encode()) for name, state in generators.capture().items()}


def of_tensor(data: Any) -> str:
    """Of this rank's part of a dense tensor."""
    digest = xxhash.xxh3_64()
    for part in [shard for _, shard in data.shards] if isinstance(data, Sharded) else [data]:
        if part.numel() and not part.is_meta:
            flat = part.detach().cpu().resolve_conj().resolve_neg().contiguous().as_strided((part.numel(),), (1,))
            digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()
