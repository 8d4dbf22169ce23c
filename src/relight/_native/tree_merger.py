"""Makes one tree of the trees that different ranks saved for a component.

Ranks hold different parts of models and optimizers, so those are joined. Anything else that differs is per-rank.
"""

import collections
from typing import Any

from relight._base.tree import Node, PerRank, empty_like

JOINED = ("module", "optimizer")


def merge(trees: list[Any], is_own: bool) -> Any:
    """If `is_own`, the first tree is the reader's own rank's, and wins wherever they differ."""
    first = trees[0]
    if len(trees) == 1:
        return first
    if all(type(tree) is type(first) for tree in trees):
        if isinstance(first, Node) and all(_alike(tree, first) for tree in trees):
            return _node(trees, is_own)
        if isinstance(first, dict):
            common = set(first).intersection(*trees)
            if all(key in common or _is_joined(value) for tree in trees for key, value in tree.items()):
                return _union(trees, is_own)
        elif type(first) in (list, tuple, collections.deque):
            if all(len(tree) == len(first) for tree in trees):
                items = [merge(list(column), is_own) for column in zip(*trees, strict=True)]
                return (
                    collections.deque(items, first.maxlen) if type(first) is collections.deque else type(first)(items)
                )
        elif all(tree == first or (tree != tree and first != first) for tree in trees):
            return first
    return first if is_own or isinstance(first, PerRank) else PerRank(first)


def _alike(a: Node, b: Node) -> bool:
    return a.kind == b.kind and (a.name == b.name or a.kind == "module")  # pipeline stages may be of any class


def _is_joined(value: Any) -> bool:
    return isinstance(value, Node) and value.kind in JOINED


def _union(trees: list[dict[Any, Any]], is_own: bool) -> dict[Any, Any]:
    merged: dict[Any, Any] = empty_like(trees[0])
    if hasattr(merged, "_metadata"):
        merged._metadata = {k: v for tree in reversed(trees) for k, v in getattr(tree, "_metadata", {}).items()}
    columns: dict[Any, list[Any]] = {}
    for tree in trees:
        for key, value in tree.items():
            columns.setdefault(key, []).append(value)
    for key, column in columns.items():
        merged[key] = merge(column, is_own and key in trees[0])
    return merged


def _node(nodes: list[Node], is_own: bool) -> Any:
    first, states = nodes[0], [node.state for node in nodes]
    if first.kind == "module":
        return Node(first.kind, first.name, _union(states, is_own), first.info)
    if first.kind == "optimizer" and len({len(state["param_groups"]) for state in states}) == 1:
        shapes = {key: shape for node in reversed(nodes) for key, shape in node.info["shapes"].items()}
        return Node(first.kind, first.name, _optimizer(states, is_own), first.info | {"shapes": shapes})
    if all(node.info == first.info for node in nodes):
        return Node(first.kind, first.name, merge(states, is_own), first.info)
    return first if is_own else PerRank(first)


def _optimizer(states: list[dict[str, Any]], is_own: bool) -> dict[str, Any]:
    groups = []
    for column in zip(*(state["param_groups"] for state in states), strict=True):
        settings = [{k: v for k, v in group.items() if k not in ("params", "param_names")} for group in column]
        keys = list(dict.fromkeys(key for group in column for key in group["params"]))
        names = {k: n for group in column for k, n in zip(group["params"], group.get("param_names", ()), strict=False)}
        named = {"param_names": [names[key] for key in keys]} if keys and len(names) == len(keys) else {}
        groups.append(_union(settings, is_own) | {"params": keys} | named)
    rest = _union([{k: v for k, v in state.items() if k not in ("state", "param_groups")} for state in states], is_own)
    return {"state": _union([state["state"] for state in states], is_own), "param_groups": groups} | rest
