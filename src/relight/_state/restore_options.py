"""The choices that a caller makes for one restore."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch

from relight._state.renames import Rename, check_rename

Device = torch.device | str
Transform = Mapping[str, Callable[[dict[str, Any]], Mapping[str, Any]]] | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class RestoreOptions:
    """The options of `relight.restore` and `Checkpointer.resume`. Making one checks them.

    Attributes:
        strict: Whether any mismatch is an error. If not, what fits is loaded and the rest is reported.
        rename: How paths in the live state map to paths in the checkpoint.
        transform: For some stored components, a function from the stored state dict to the wanted one.
        rng: Whether the global random generators are restored too.
        device: Where meta tensors become real, and where tensors with no live counterpart go.
        hyperparameters: Whose optimizer settings win, the checkpoint's or the live optimizer's.
        resuming: Whether the state is the whole of a run's, and not a choice of components.
    """

    strict: bool = True
    rename: Rename = None
    transform: Transform = None
    rng: bool = False
    device: Device | None = None
    hyperparameters: Literal["stored", "live"] = "stored"
    resuming: bool = False

    def __post_init__(self) -> None:
        if self.hyperparameters not in ("stored", "live"):
            raise ValueError(f'hyperparameters must be "stored" or "live", not {self.hyperparameters!r}')
        check_rename(self.rename)
        check_transform(self.transform)
        if self.device is not None:
            as_device(self.device)


def check_transform(transform: object) -> None:
    """Raises `TypeError` unless this is a valid `transform=` argument."""
    if isinstance(transform, Mapping):
        is_valid = all(isinstance(name, str) and callable(function) for name, function in transform.items())
    else:
        is_valid = transform is None
    if not is_valid:
        raise TypeError('transform must be a dict from names of components to functions, as in {"model": fuse}')


def as_device(device: Device) -> torch.device:
    """Parses a device that the user gave, and raises `ValueError` if it is none."""
    try:
        return torch.device(device)
    except RuntimeError:
        raise ValueError(f"{device!r} is not a device") from None
