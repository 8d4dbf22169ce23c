"""`relight.register`, `trainable` and `stages`: how users say what their own classes and models mean."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from relight._base import registry, tree_codec
from relight._base.text import shorten
from relight._state import values
from relight._state.component_graph import Trainable
from relight._torch.wrappers import Anatomy, Stages

C = TypeVar("C", bound=type)


def register(cls: C, *, encode: Callable[[Any], Any] | None = None, decode: Callable[[Any], Any] | None = None) -> C:
    """Lets a checkpoint's values be rebuilt as `cls`. relight never imports a class because a checkpoint names it.

    Args:
        cls: The class. A dataclass, named tuple, enum or tensor subclass needs no other argument.
        encode: A function that turns an instance into data that can be stored.
        decode: A function that turns that data back into an instance.

    Returns:
        `cls`, so that this also works as a decorator.

    Example:
        from fractions import Fraction

        relight.register(Fraction, encode=Fraction.as_integer_ratio, decode=lambda pair: Fraction(*pair))
        relight.save({"ratio": Fraction(1, 3)}, "checkpoints/ratio")
    """
    if not isinstance(cls, type):
        raise TypeError(f"register takes a class, not {cls!r}")
    if cls in tree_codec.PLAIN_TYPES or cls is torch.Tensor:
        raise ValueError(f"{cls.__name__} is stored as it is, and can't be registered")
    has_both_functions = callable(encode) and callable(decode)
    needs_none = not encode and not decode and values.is_self_describing(cls)
    if not (has_both_functions or needs_none):
        raise TypeError(f"to register {cls.__qualname__}, pass two functions: encode= and decode=")
    registry.add(registry.Registration(cls, encode, decode))
    return cls


def trainable(model: torch.nn.Module) -> Trainable:
    """A component that stands for a model without its frozen parameters, as suits adapters such as LoRA.

    Args:
        model: The model. Its buffers are kept. Which parameters are frozen is looked at anew in each save.

    Returns:
        An object to put in the state in place of the model.

    Example:
        model[0].requires_grad_(False)
        relight.save({"model": relight.trainable(model)}, "checkpoints/head")
        assert list(relight.load("checkpoints/head")["model"]) == ["1.weight", "1.bias"]
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"trainable takes a module, not {type(model).__name__}")
    return Trainable(model)


def stages(modules: Iterable[torch.nn.Module]) -> torch.nn.Module:
    """A component made of several modules whose keys together are one model's, such as a rank's pipeline stages.

    The checkpoint has them as that one model, so it restores into the whole model or into stages cut in another way.
    An optimizer over the stages' parameters is stored under the same keys.

    Args:
        modules: The parts. Each has the keys that it has in the whole model, and may be wrapped or sharded.

    Returns:
        A module to put in the state in place of the model. Its `parameters()` are those of all the parts.

    Raises:
        ValueError: Two parts have different tensors under one key.

    Example:
        parts = [torch.nn.ModuleDict({"0": model[0]}), torch.nn.ModuleDict({"1": model[1]})]
        relight.save({"model": relight.stages(parts)}, "checkpoints/parts")
        relight.restore({"model": model}, "checkpoints/parts")
    """
    # Iterating over a `Sequential` would drop the names of its children.
    is_one_module = isinstance(modules, torch.nn.Module) and not isinstance(modules, torch.nn.ModuleList)
    if is_one_module or not isinstance(modules, Iterable):
        raise TypeError(f"stages takes a list of modules, not a {type(modules).__name__}")
    parts = list(modules)
    for part in parts:
        if not isinstance(part, torch.nn.Module):
            raise TypeError(f"stages takes a list of modules, and a {type(part).__name__} is none")
    joined = Stages(parts)
    if clashes := Anatomy(joined).clashing_keys():
        raise ValueError(
            f"Several stages have their own {shorten(clashes, 4)}. Give each stage the keys that it has in the whole "
            "model, as by keeping its layers in a ModuleDict under their numbers."
        )
    return joined
