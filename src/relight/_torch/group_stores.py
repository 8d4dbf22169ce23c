"""Finds the key-value store (c10d's `Store`) through which the ranks of a process group first found each other."""

from typing import Any

import torch.distributed as dist

# A `dist.Store`. That name is missing from builds of torch without distributed support.
Store = Any


def of_group(group: dist.ProcessGroup) -> Store:
    return dist.distributed_c10d._get_process_group_store(group)


def of_default_group() -> Store:
    return dist.distributed_c10d._get_default_store()


def prefixed(store: Store, prefix: str) -> Store:
    """Returns a view of `store` that puts `prefix` before every key."""
    return dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]
