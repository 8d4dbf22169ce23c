"""Our names for components and parameters, from the names that other tools and their users give them."""

import collections
from collections.abc import Iterable, Mapping
from typing import Any

from relight._base.tree import Opaque, empty_like
from relight._foreign.pickles.plain_tree import unwrapped
from relight._foreign.pickles.tensors import is_tensor
from relight._torch.wrappers import WRAPPER_PARTS


def numbered(name: str, index: int) -> str:
    return f"{name}_{index}" if index else name


def dig(value: Any, *path: Any) -> Any:
    """`value[a][b]...`, or None where a file has something else there."""
    for key in path:
        value = unwrapped(value)
        if isinstance(value, dict):
            value = value.get(key)
        elif isinstance(value, list | tuple) and type(key) is int and -len(value) <= key < len(value):
            value = value[key]
        else:
            return None
    return value


def renamed(stored: Mapping[Any, Any], ours: Mapping[Any, str]) -> dict[str, Any]:
    return {name: stored[key] for name, key in keys_by_name(stored, ours).items()}


def keys_by_name(stored: Mapping[Any, Any], ours: Mapping[Any, str]) -> dict[str, Any]:
    """Keys that aren't in `ours` keep their names, and a part of ours that is None doesn't exist."""
    wanted = {key: name for key, name in ours.items() if stored.get(key) is not None}
    keys: dict[str, Any] = {}
    for position, key in enumerate(stored):
        if key in ours and key not in wanted:
            continue
        name = wanted.get(key) or (str(key) if type(key) in (str, int) else numbered("extra", position))
        while name in keys or (key not in wanted and name in wanted.values()):
            name += f"_{position}" if name in keys and name not in wanted.values() else "_stored"
        keys[name] = key
    return keys


def is_state_dict(value: Any) -> bool:
    """Whether it is flat weights, allowing for what `get_extra_state` and quantized modules add."""
    if not isinstance(value, dict) or not all(type(key) is str for key in value):
        return False
    others = [key for key, item in value.items() if not is_weight(item)]
    has_weights = len(others) < len(value) or hasattr(value, "_metadata")
    return has_weights and all("." in key or key.endswith("_extra_state") for key in others)


def is_weight(value: Any) -> bool:
    return is_tensor(unwrapped(value)) or (isinstance(value, Opaque) and "tensor" in value.name.lower())


def is_optimizer_state(value: Any) -> bool:
    groups = value.get("param_groups") if isinstance(value, dict) else None
    return isinstance(groups, list) and isinstance(value.get("state", {}), dict)


def normalised(tree: Any) -> Any:
    """A model's or an optimizer's state without the names of its wrappers. Anything else is left as it is."""
    if is_optimizer_state(tree):
        return _optimizer(tree)
    return _weights(tree) if is_state_dict(tree) else tree


def with_int_keys(tree: Any) -> Any:
    """DCP makes every key a string, and its `dcp_to_torch_save` leaves them so. Torch's objects need these as ints."""
    if is_optimizer_state(tree):
        groups = [keys for group in tree["param_groups"] if isinstance(keys := dig(group, "params"), list)]
        positions = {str(key): key for keys in groups for key in keys if type(key) is int}
        return {**tree, "state": {positions.get(key, key): entry for key, entry in tree.get("state", {}).items()}}
    if type(tree) is list:
        return [with_int_keys(child) for child in tree]
    if type(tree) is not dict:
        return tree
    if "last_epoch" in tree and type(milestones := tree.get("milestones")) is dict:
        counts = {int(key) if type(key) is str and key.isdecimal() else key: n for key, n in milestones.items()}
        return {**tree, "milestones": collections.Counter(counts)}
    return {key: with_int_keys(child) for key, child in tree.items()}


def with_keys(state: dict[Any, Any], keys: Iterable[str]) -> Any:
    """The same values, in order, under other names."""
    spelled = empty_like(state)
    spelled.update(zip(keys, state.values(), strict=True))
    return spelled


def without_wrappers(names: Iterable[str]) -> list[str]:
    """The keys of a model that DDP doesn't wrap, so that a `module` in them is a real child."""
    return list(_bare_names(list(names), 0).values())


def _weights(state: dict[str, Any]) -> dict[str, Any]:
    if not any(word in name for name in state for word in ("_mod", "module.")):  # the usual case, and much quicker
        return state
    outer = _outer_wrappers(state)
    names = _bare_names(state, outer)
    bare: dict[str, Any] = empty_like(state)
    bare.update({names[name]: value for name, value in state.items()})
    if versions := getattr(state, "_metadata", None):  # a wrapper comes before its module, whose version then wins
        vars(bare)["_metadata"] = collections.OrderedDict(
            (_bare(path, outer), entry) for path, entry in versions.items()
        )
    return bare


def _optimizer(state: dict[str, Any]) -> dict[str, Any]:
    groups = state["param_groups"]
    if not all(isinstance(dig(group, "params"), list) for group in groups):
        return state
    named = [key for group in groups for key in group["params"] if type(key) is str]
    names = _bare_names(named, _outer_wrappers(named))
    return {
        **state,
        "state": {names.get(key, key): entry for key, entry in state.get("state", {}).items()},
        "param_groups": [{**group, "params": [names.get(key, key) for key in group["params"]]} for group in groups],
    }


def _outer_wrappers(names: Iterable[str]) -> int:
    """How many times `module.` starts every name. Where it starts only some, it is a real child."""
    return min(map(_leading, names), default=0)


def _leading(name: str) -> int:
    path = _bare(name, 0).split(".")[:-1]
    return next((count for count, part in enumerate(path) if part != "module"), len(path))


def _bare_names(names: Iterable[str], outer: int) -> dict[str, str]:
    bare = {name: _bare(name, outer) for name in names}
    return bare if len(set(bare.values())) == len(bare) else {name: name for name in bare}


def _bare(name: str, outer: int) -> str:
    return ".".join([part for part in name.split(".") if part not in WRAPPER_PARTS][outer:])
