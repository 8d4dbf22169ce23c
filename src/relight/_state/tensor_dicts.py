"""Rebuilds a stored TensorDict that has no live counterpart, as in a replay list that starts empty."""

import sys
from typing import Any

from relight._base.tree import Node


def loaded_class(node: Node) -> type | None:
    """The class for a node that is a TensorDict's state, if the program has imported it."""
    if node.kind != "object" or node.name != "TensorDict" or not isinstance(node.state, dict):
        return None
    metadata = getattr(node.state, "_metadata", {})
    # Anything that isn't a tensor or a TensorDict, such as a string, is described in the metadata with its type.
    holds_others = any(isinstance(entry, dict) and "_type" in entry for entry in metadata.values())
    return None if holds_others else getattr(sys.modules.get("tensordict"), "TensorDict", None)


def build(cls: Any, state: dict[str, Any]) -> Any:
    tensor_dict = cls()
    tensor_dict.load_state_dict(state, strict=False, assign=True)
    return tensor_dict
