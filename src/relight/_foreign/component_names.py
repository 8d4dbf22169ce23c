"""Turns the names that other tools and their users give to components and parameters into relight's."""

import collections
from collections.abc import Iterable, Mapping
from typing import Any

from relight._base.tree import Opaque, empty_like
from relight._foreign.pickles.plain_tree import unwrapped
from relight._foreign.pickles.tensors import is_tensor
from relight._torch.wrappers import WRAPPER_PARTS


def numbered(name: str, index: int) -> str:
    """Names one of a series of components: "optimizer", "optimizer_1", "optimizer_2" and so on."""
    return f"{name}_{index}" if index else name


def dig(value: Any, *path: Any) -> Any:
    """Returns `value[a][b]...` for the keys in `path`, or None if the file has nothing at that place."""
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
    """Returns the values of `stored` under the component names that `keys_by_name` chooses."""
    return {name: stored[key] for name, key in keys_by_name(stored, ours).items()}


def keys_by_name(stored: Mapping[Any, Any], ours: Mapping[Any, str]) -> dict[str, Any]:
    """Chooses a distinct component name for each key of `stored`, and returns the keys by those names.

    A key that is in `ours` gets the name given there, or is left out if its value is None. Any other key keeps its own
    name, with a suffix if that name is taken.
    """
    wanted = {key: name for key, name in ours.items() if stored.get(key) is not None}
    reserved = set(wanted.values())
    keys: dict[str, Any] = {}
    for position, key in enumerate(stored):
        is_ours = key in wanted
        if is_ours:
            name = wanted[key]
        elif key in ours:
            continue
        elif type(key) in (str, int):
            name = str(key)
        else:
            name = numbered("extra", position)
        while name in keys or (name in reserved and not is_ours):
            name += "_stored" if name in reserved else f"_{position}"
        keys[name] = key
    return keys


def is_state_dict(value: Any) -> bool:
    """Says whether `value` looks like a model's flat dict of weights.

    Such a dict may hold other values too: what `get_extra_state` returns, and the settings of quantized modules.
    """
    if not isinstance(value, dict) or not all(type(key) is str for key in value):
        return False
    others = [key for key, item in value.items() if not is_weight(item)]
    has_weights = len(others) < len(value)
    made_by_torch = hasattr(value, "_metadata")
    others_belong_to_modules = all("." in key or key.endswith("_extra_state") for key in others)
    return (has_weights or made_by_torch) and others_belong_to_modules


def is_weight(value: Any) -> bool:
    """Says whether `value` is a tensor, or an object whose class is named like one."""
    if is_tensor(unwrapped(value)):
        return True
    return isinstance(value, Opaque) and "tensor" in value.name.lower()


def is_optimizer_state(value: Any) -> bool:
    """Says whether `value` looks like an optimizer's state dict. DCP drops an empty "state", so that may be absent."""
    if not isinstance(value, dict):
        return False
    return isinstance(value.get("param_groups"), list) and isinstance(value.get("state", {}), dict)


def is_keyed_optimizer(tree: Any) -> bool:
    """Whether `tree` is an optimizer's state in which every group lists its parameters."""
    if not is_optimizer_state(tree):
        return False
    return all(isinstance(group, dict) and isinstance(group.get("params"), list) for group in tree["param_groups"])


def keys_of(optimizer: dict[str, Any]) -> list[Any]:
    """Returns the name or the position of each parameter, in the order of the groups."""
    return [key for group in optimizer["param_groups"] for key in group["params"]]


def rekeyed(optimizer: dict[str, Any], new: Mapping[Any, Any]) -> dict[str, Any]:
    """Returns a copy of an optimizer's state in which each parameter that is in `new` has its new key."""
    state = {new.get(key, key): entry for key, entry in optimizer.get("state", {}).items()}
    groups = [group | {"params": [new.get(key, key) for key in group["params"]]} for group in optimizer["param_groups"]]
    return optimizer | {"state": state, "param_groups": groups}


def normalised(tree: Any) -> Any:
    """Removes the names of wrappers, such as DDP's "module.", from a model's or an optimizer's state.

    Any other tree is returned as it is.
    """
    if is_keyed_optimizer(tree):
        names = [key for key in keys_of(tree) if type(key) is str]
        return rekeyed(tree, _bare_names(names, _ddp_depth(names)))
    if is_state_dict(tree):
        return _normalised_weights(tree)
    return tree


def with_int_keys(tree: Any) -> Any:
    """Turns the keys that torch's optimizers and schedulers need as ints back into ints.

    DCP makes every key a string, and its `dcp_to_torch_save` leaves them so.
    """
    if is_optimizer_state(tree):
        return _optimizer_with_int_keys(tree)
    if type(tree) is list:
        return [with_int_keys(child) for child in tree]
    if type(tree) is not dict:
        return tree
    is_multi_step_scheduler = "last_epoch" in tree and type(tree.get("milestones")) is dict
    if is_multi_step_scheduler:
        milestones = {_int_if_decimal(key): count for key, count in tree["milestones"].items()}
        return {**tree, "milestones": collections.Counter(milestones)}
    return {key: with_int_keys(child) for key, child in tree.items()}


def with_keys(state: dict[Any, Any], keys: Iterable[str]) -> Any:
    """Returns a dict of the same type as `state`, with its values in order under `keys`."""
    spelled = empty_like(state)
    spelled.update(zip(keys, state.values(), strict=True))
    return spelled


def without_wrappers(names: Iterable[str]) -> list[str]:
    """Removes the names of wrappers from the keys of a model that DDP doesn't wrap, so a "module." in them stays."""
    return list(_bare_names(list(names), ddp_depth=0).values())


def _int_if_decimal(key: Any) -> Any:
    return int(key) if type(key) is str and key.isdecimal() else key


def _optimizer_with_int_keys(optimizer: dict[str, Any]) -> dict[str, Any]:
    positions: dict[str, int] = {}
    for group in optimizer["param_groups"]:
        parameters = dig(group, "params")
        if isinstance(parameters, list):
            positions.update({str(key): key for key in parameters if type(key) is int})
    state = {positions.get(key, key): entry for key, entry in optimizer.get("state", {}).items()}
    return {**optimizer, "state": state}


def _normalised_weights(state: dict[str, Any]) -> dict[str, Any]:
    # Most models have no wrapper, and searching their names is much quicker than splitting them.
    may_be_wrapped = any("_mod" in name or "module." in name for name in state)
    if not may_be_wrapped:
        return state
    ddp_depth = _ddp_depth(state)
    names = _bare_names(state, ddp_depth)
    bare: dict[str, Any] = empty_like(state)
    bare.update({names[name]: value for name, value in state.items()})
    versions = getattr(state, "_metadata", None)
    if versions:
        # A wrapper and its module get the same path. The module is listed later, so its version is the one kept.
        vars(bare)["_metadata"] = collections.OrderedDict(
            (_bare_name(path, ddp_depth), entry) for path, entry in versions.items()
        )
    return bare


def _ddp_depth(names: Iterable[str]) -> int:
    """Counts how many times "module." starts every name. One that starts only some names is a real child."""
    return min(map(_count_leading_modules, names), default=0)


def _count_leading_modules(name: str) -> int:
    parents = _bare_name(name, ddp_depth=0).split(".")[:-1]
    for count, parent in enumerate(parents):
        if parent != "module":
            return count
    return len(parents)


def _bare_names(names: Iterable[str], ddp_depth: int) -> dict[str, str]:
    """Maps each name to its bare name, or every name to itself if two bare names would be the same."""
    bare = {name: _bare_name(name, ddp_depth) for name in names}
    if len(set(bare.values())) < len(bare):
        return {name: name for name in bare}
    return bare


def _bare_name(name: str, ddp_depth: int) -> str:
    """Removes the names that only wrappers have, and then `ddp_depth` leading "module."s."""
    words = [word for word in name.split(".") if word not in WRAPPER_PARTS]
    return ".".join(words[ddp_depth:])
