"""Makes one tree of the trees that different ranks saved for a component.

Ranks hold different parts of models and optimizers, so those are joined. Anything else that differs is per-rank.
"""

import collections
from collections.abc import Sequence
from typing import Any

from relight._base.tree import Node, PerRank, empty_like

JOINED = ("module", "optimizer")


def merge(trees: list[Any], is_own: bool) -> Any:
    """One tree for `trees`. If `is_own`, the first is the reading rank's own, and wins wherever they differ."""
    first = trees[0]
    if len(trees) == 1:
        return first
    if all(type(tree) is type(first) for tree in trees):
        if isinstance(first, Node) and all(_alike(tree, first) for tree in trees):
            return _node(trees, is_own)
        if isinstance(first, dict):
            if _can_unite(trees):
                return _union(trees, is_own)
        elif type(first) in (list, tuple, collections.deque):
            if all(len(tree) == len(first) for tree in trees):
                return _sequence(trees, is_own)
        elif all(_is_equal(tree, first) for tree in trees):
            return first
    if is_own or isinstance(first, PerRank):
        return first
    return PerRank(first)


def _is_equal(a: Any, b: Any) -> bool:
    both_are_nan = a != a and b != b
    return bool(a == b or both_are_nan)


def _can_unite(dicts: list[dict[Any, Any]]) -> bool:
    """Whether each key that only some of the ranks have holds a model or an optimizer."""
    common = set(dicts[0]).intersection(*dicts)
    return all(key in common or _is_joined(value) for each in dicts for key, value in each.items())


def _sequence(sequences: list[Any], is_own: bool) -> Any:
    first = sequences[0]
    items = [merge(list(column), is_own) for column in zip(*sequences, strict=True)]
    if type(first) is collections.deque:
        return collections.deque(items, first.maxlen)
    return type(first)(items)


def _alike(a: Node, b: Node) -> bool:
    return a.kind == b.kind and (a.name == b.name or a.kind == "module")  # pipeline stages may be of any class


def _is_joined(value: Any) -> bool:
    return isinstance(value, Node) and value.kind in JOINED


def _union(trees: list[dict[Any, Any]], is_own: bool) -> dict[Any, Any]:
    """A dict with every rank's keys."""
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
    first = nodes[0]
    states = [node.state for node in nodes]
    if first.kind == "module":
        return Node(first.kind, first.name, _union(states, is_own), _joined_facts(nodes, states))
    if first.kind == "optimizer" and len({len(state["param_groups"]) for state in states}) == 1:
        shapes = {key: shape for node in reversed(nodes) for key, shape in node.info["shapes"].items()}
        return Node(
            first.kind,
            first.name,
            _optimizer(states, is_own),
            _joined_facts(nodes, [node.info["shapes"] for node in nodes]) | {"shapes": shapes},
        )
    if all(node.info == first.info for node in nodes):
        return Node(first.kind, first.name, merge(states, is_own), first.info)
    return first if is_own else PerRank(first)


def _joined_facts(nodes: list[Node], keys_by_node: list[Any]) -> dict[str, Any]:
    """The first node's facts, and what the others say about the parameters that it doesn't have."""
    facts = dict(nodes[0].info)
    known = {*keys_by_node[0], *facts.get("frozen", ())}
    for node, keys in zip(nodes[1:], keys_by_node[1:], strict=True):
        frozen = [key for key in node.info.get("frozen", ()) if key not in known]
        if frozen:
            facts["frozen"] = [*facts.get("frozen", ()), *frozen]
        orders = {key: order for key, order in node.info.get("orders", {}).items() if key not in known}
        if orders:
            facts["orders"] = facts.get("orders", {}) | orders
        known.update(keys, frozen)
    return facts


def _parameter_group(groups: Sequence[dict[str, Any]], is_own: bool) -> dict[str, Any]:
    settings = []
    names: dict[Any, str] = {}
    for group in groups:
        settings.append({key: value for key, value in group.items() if key not in ("params", "param_names")})
        names.update(zip(group["params"], group.get("param_names", ()), strict=False))
    keys = list(dict.fromkeys(key for group in groups for key in group["params"]))
    merged = _union(settings, is_own) | {"params": keys}
    if keys and len(names) == len(keys):
        merged["param_names"] = [names[key] for key in keys]
    return merged


def _optimizer(states: list[dict[str, Any]], is_own: bool) -> dict[str, Any]:
    """An optimizer's state dict with every rank's parameters."""
    columns = zip(*(state["param_groups"] for state in states), strict=True)
    groups = [_parameter_group(column, is_own) for column in columns]
    rest = _union([{k: v for k, v in state.items() if k not in ("state", "param_groups")} for state in states], is_own)
    return {"state": _union([state["state"] for state in states], is_own), "param_groups": groups} | rest
