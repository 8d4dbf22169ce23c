"""Finds the class of an object in an optimizer's state among those that the program has loaded. None is imported.

A new optimizer has no state, so no live value can supply such a class. A checkpoint could name any, and the optimizer
would then call its methods. So only a class that plausibly belongs there is accepted, and only one whose instances
are nothing but their attributes, which can be set without running any of its code.
"""

import site
import sys
import sysconfig
from collections.abc import Iterator
from typing import Any

import torch

from relight._base.tree import Node
from relight._state import values

# With one of these, making or dropping an instance would run the class's code on a checkpoint's data.
_HOOKS = ("__del__", "__setstate__", "__getattr__")


def is_plain(cls: Any) -> bool:
    """Whether an instance of `cls` is only the attributes in its `__dict__`."""
    if cls.__new__ is not object.__new__ or not cls.__dictoffset__:
        return False
    has_slots = any(vars(base).get("__slots__") for base in cls.__mro__)
    return not has_slots and not any(hasattr(cls, hook) for hook in _HOOKS)


def is_trusted(cls: type, owner: type) -> bool:
    """Whether `cls` is of the same package as the optimizer `owner`, is imported by its module, or is the user's."""
    package = _package(cls)
    if package in sys.stdlib_module_names or package == "torch":
        return False
    for base in owner.__mro__:
        imported = getattr(sys.modules.get(base.__module__), "__dict__", {}).values()
        if _package(base) == package or any(value is cls for value in imported):
            return True
    file = str(getattr(sys.modules.get(cls.__module__), "__file__", ""))
    return not file.startswith((sysconfig.get_path("purelib"), site.getusersitepackages(), *site.getsitepackages()))


def find(node: Node, owner: type) -> type | None:
    """The loaded class with which to rebuild a node in the state of an optimizer of the class `owner`, or None."""
    root = torch.Tensor if node.kind == "subclass" else object
    namesakes = [cls for cls in _descendants(root) if cls.__qualname__ == node.name and values.is_of_kind(cls, node)]
    if node.kind != "subclass":
        namesakes = [cls for cls in namesakes if is_trusted(cls, owner)]
    if node.kind == "instance":
        namesakes = [cls for cls in namesakes if is_plain(cls)]
    # A script's classes are in `__main__` when it is run, and in another module when it is imported.
    module = node.info.get("module")
    candidates = [cls for cls in namesakes if cls.__module__ == module]
    if not candidates:
        candidates = [cls for cls in namesakes if "__main__" in (module, cls.__module__)]
    if len({cls.__module__ for cls in candidates}) != 1:
        return None
    return candidates[-1]  # A notebook's cell may have defined it several times, and the last one is in use.


def advice(name: str, has_attributes: bool) -> str:
    """The line to add for an object that can't be rebuilt. `has_attributes` says whether those could be stored."""
    if has_attributes:
        return f"add relight.register({name}, encode=vars, decode=...), with a function from its attributes to one"
    return f"add relight.register({name}, encode=..., decode=...) before saving"


def _descendants(root: type) -> Iterator[type]:
    """Yields every loaded subclass. Those of one parent come in the order in which they were defined."""
    seen = set()
    pending = [root]
    while pending:
        children: list[type] = type.__subclasses__(pending.pop())
        for cls in children:
            if id(cls) not in seen:
                seen.add(id(cls))
                pending.append(cls)
                yield cls


def _package(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]
