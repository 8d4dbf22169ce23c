"""Puts restored values into containers. This is the part of restoring plain data that runs after the reads.

Each `fill_` function takes the live container and a flag `reuse`. With it, the live container is changed and
returned, so that every reference to it sees the restored values. Without it, a new one of the stored type is returned.
"""

import argparse
import collections
from typing import Any

from relight._base.tree import empty_like


def fill_dict(live: Any, stored: dict[Any, Any], items: list[tuple[Any, Any]], reuse: bool) -> Any:
    result = live if reuse else empty_like(stored)
    # A factory that is the user's own function wasn't stored.
    if isinstance(result, collections.defaultdict) and result.default_factory is None:
        result.default_factory = getattr(live, "default_factory", None)
    result.clear()
    for key, value in items:  # Not `update`, with which a Counter would count the pairs.
        result[key] = value
    return result


def fill_sequence(live: Any, stored: Any, items: list[Any], reuse: bool) -> Any:
    """Fills a list, tuple, deque, set or frozenset."""
    if isinstance(stored, tuple | frozenset):
        return type(stored)(items)
    result = live if reuse else empty_like(stored)
    result.clear()
    if isinstance(result, set):
        result.update(items)
    else:
        result.extend(items)
    return result


def fill_namespace(live: Any, fields: dict[str, Any], reuse: bool) -> argparse.Namespace:
    namespace: argparse.Namespace = live if reuse else argparse.Namespace()
    vars(namespace).update(fields)
    return namespace


def fill_instance(live: Any, attributes: dict[str, Any]) -> Any:
    vars(live).update(attributes)
    return live


def can_refill(live: Any, stored: Any) -> bool:
    """Whether a live sequence or set can be changed so that it equals the stored one."""
    if type(live) is not type(stored) or isinstance(live, tuple | frozenset):
        return False
    return getattr(live, "maxlen", None) == getattr(stored, "maxlen", None)
