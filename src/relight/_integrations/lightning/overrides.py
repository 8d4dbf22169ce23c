"""Replaces methods on single objects of Lightning's, whose loops have no hooks where an exact resume needs them."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")

Method = Callable[..., Any]


def package_of(value: object) -> str | None:
    """The name of the Lightning package from which the class of `value` derives, if it does."""
    for base in type(value).__mro__:
        for package in _PACKAGES:
            if base.__module__.startswith(f"{package}."):
                return package
    return None


def lightning_module(trainer: Any, name: str) -> Any:
    """A module of the package that `trainer` is from, such as "trainer.call"."""
    return importlib.import_module(f"{package_of(trainer)}.{name}")


def is_a(value: object, *class_names: str) -> bool:
    """Whether `value` is an instance of one of these classes of Lightning's, in either package."""
    return any(base.__name__ in class_names and base.__module__.startswith(_PACKAGES) for base in type(value).__mro__)


def override(target: object, name: str, replacement: Method) -> None:
    """Has `target.name(...)` call `replacement(original, ...)`.

    No class changes, so the trainer can still be pickled, as `ddp_spawn` needs.
    """
    original = vars(target).get(name) or functools.partial(_call_class_method, target, name)
    setattr(target, name, functools.partial(replacement, original))


@contextlib.contextmanager
def muted(targets: Iterable[object], *names: str) -> Iterator[None]:
    """Makes these methods of each target do nothing inside the `with`."""
    with contextlib.ExitStack() as stack:
        for target in targets:
            for name in names:
                own = vars(target)
                if name in own:
                    stack.callback(own.__setitem__, name, own[name])
                else:
                    stack.callback(own.pop, name)
                own[name] = _do_nothing
        yield


def _call_class_method(target: object, name: str, /, *arguments: Any, **options: Any) -> Any:
    return getattr(type(target), name)(target, *arguments, **options)


def _do_nothing(*_: object) -> None:
    pass
