"""What stands in for the classes, functions and objects that a pickle names."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from relight._base.tree import Opaque

# Maps the full name of a class or function to its builder, which is called in its place with the same arguments.
# A builder returns NotImplemented for arguments that it doesn't know, and the call then becomes an `Instance`.
Builders = Mapping[str, Callable[..., Any]]

_OLD_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg", "pathlib._local": "pathlib"}
_OLD_NAMES = {"builtins.xrange": "builtins.range", "builtins.long": "builtins.int", "builtins.unicode": "builtins.str"}


class Global(Opaque):
    """Stands in for a class or function, of which only the name is known."""


@dataclasses.dataclass(eq=False, repr=False)
class Instance(Opaque):
    """Stands in for the result of a call that no builder has made real.

    Attributes:
        content: Its items or data, if its class extends dict, list or Tensor. This is also the last of `args`.
        replacement: The real value, for the few types that can be built only once their state has been read.
    """

    content: Any = None
    replacement: Any = None

    def hold(self, content: Any) -> None:
        """Makes `content` the items or data that this object wraps."""
        self.content = content
        self.args = (*self.args, content)

    @functools.cached_property
    def attributes(self) -> dict[Any, Any]:
        """The object's `__dict__` and slots together, or nothing if its class pickles in a way of its own.

        It is cached, so it must not be read before the whole pickle has been loaded.
        """
        has_slots = type(self.state) is tuple and len(self.state) == 2
        namespaces = self.state if has_slots else (self.state,)
        attributes: dict[Any, Any] = {}
        for namespace in namespaces:
            if isinstance(namespace, dict):
                attributes.update(namespace)
        return attributes


def modern_name(module: str, name: str) -> str:
    """Returns a global's full name as it is spelled today. Protocol 2 spells built-ins as Python 2 did."""
    full_name = f"{_OLD_MODULES.get(module, module)}.{name}"
    return _OLD_NAMES.get(full_name, full_name)
