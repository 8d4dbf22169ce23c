"""What stands in for the classes, functions and objects that a pickle names."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from relight._base.tree import Opaque

# By a global's name, what to make of a call to it. Giving NotImplemented leaves the call an `Instance`.
Builders = Mapping[str, Callable[..., Any]]

_OLD_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg", "pathlib._local": "pathlib"}
_OLD_NAMES = {"builtins.xrange": "builtins.range", "builtins.long": "builtins.int", "builtins.unicode": "builtins.str"}


class Global(Opaque):
    """A class or function."""


@dataclasses.dataclass(eq=False, repr=False)
class Instance(Opaque):
    """The result of calling a global that isn't on our list."""

    content: Any = None  # what it amounts to if its class extends dict, list or Tensor; also the last of `args`
    replacement: Any = None  # the real value, for the few types that can be built only once their state is known

    def holding(self, content: Any) -> "Instance":
        self.content = content
        self.args = (*self.args, content)
        return self

    @functools.cached_property
    def attributes(self) -> dict[Any, Any]:
        """Its `__dict__` and slots. Empty if its class pickles in a way of its own. For use after loading."""
        parts = self.state if type(self.state) is tuple and len(self.state) == 2 else (self.state,)
        return {key: value for part in parts if isinstance(part, dict) for key, value in part.items()}


def modern_name(module: str, name: str) -> str:
    """Protocol 2 spells built-ins as Python 2 did."""
    full = f"{_OLD_MODULES.get(module, module)}.{name}"
    return _OLD_NAMES.get(full, full)
