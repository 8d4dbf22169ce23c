"""Makes a digest of each value that a save would store, so that two runs can be compared without keeping either."""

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

# A dict with these keys is the state of one of our loaders.
_LOADER_KEYS = {"setup", "epoch", "position"}


def of_state(state: Mapping[str, Any]) -> dict[str, bytes]:
    """Returns a digest of each value in `state`, by its path.

    They are made from the very trees that a save writes, so that nothing stored can escape them.
    """
    captured = rehearse(state, ADAPTERS)
    tensor_digests = {}
    for leaf, data in zip(captured.leaves, captured.data, strict=True):
        _tag, tensor_id, *_ = leaf
        tensor_digests[tensor_id] = of_tensor(data)

    def describe_tensor(tensor_id: str, dtype: str, shape: list[int], _device: str) -> str:
        return f"{dtype}{shape} {tensor_digests[tensor_id]}"

    decoders = DECODERS | {"tensor": describe_tensor}
    digests: dict[str, bytes] = {}
    for name, encoded in captured.trees.items():
        tree = tree_codec.decode(msgspec.json.decode(encoded), decoders)
        for path, text in _texts(tree, name):
            # A path can come more than once, and its digest then covers all of its texts.
            earlier = digests.get(path, b"")
            digests[path] = xxhash.xxh3_64_digest(earlier + text.encode(errors="surrogatepass"))
    return digests


def _texts(value: Any, path: str) -> Iterator[tuple[str, str]]:
    """Yields the path of each value in a tree, with a text that is the same in any run in which the value is."""
    if isinstance(value, Node):
        yield path, repr(value.info.get("shape"))
    if isinstance(value, dict) and value.keys() >= _LOADER_KEYS:
        # The rest of a loader's state may hold generators that the script neither seeds nor uses.
        value = {"epoch": value["epoch"], "position": value["position"]}
    below = list(children(value))
    if below:
        for key, child in below:
            yield from _texts(child, join(path, key))
    elif isinstance(value, set | frozenset):
        # The order of a set differs from process to process.
        yield path, repr(sorted(map(repr, value)))
    elif type(value) is int:
        # Python refuses to write a very long integer in decimal.
        yield path, hex(value)
    else:
        yield path, repr(value)


def of_generators() -> dict[str, str]:
    """Returns a digest of each global generator, by its name."""
    return {name: xxhash.xxh3_64_hexdigest(repr(state).encode()) for name, state in generators.capture().items()}


def of_tensor(data: Any) -> str:
    """Returns a digest of the bytes that this rank holds of a dense tensor or a `Sharded` one."""
    parts = [shard for _, shard in data.shards] if isinstance(data, Sharded) else [data]
    digest = xxhash.xxh3_64()
    for part in parts:
        if part.numel() > 0 and not part.is_meta:
            digest.update(_bytes_of(part))
    return digest.hexdigest()


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    plain = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    # A view as bytes needs a last stride of 1, which `flatten` doesn't promise for a tensor of one element.
    flat = plain.as_strided((plain.numel(),), (1,))
    return flat.view(torch.uint8).numpy().data
