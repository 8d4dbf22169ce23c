"""The choices that a caller makes for one restore."""

import dataclasses
from typing import Literal

import torch

from relight._state.renames import Names, Rename

Device = torch.device | str


@dataclasses.dataclass(frozen=True, kw_only=True)
class RestoreOptions:
    strict: bool = True
    rename: Rename = None
    rng: bool = False
    device: Device | None = None
    hyperparameters: Literal["stored", "live"] = "stored"
    resuming: bool = False  # the state is then the whole of a run's, not a choice of components

    def __post_init__(self) -> None:
        if self.hyperparameters not in ("stored", "live"):
            raise ValueError(f'hyperparameters must be "stored" or "live", not {self.hyperparameters!r}')
        Names(self.rename)
        if self.device is not None:
            as_device(self.device)


def as_device(device: Device) -> torch.device:
    try:
        return torch.device(device)
    except RuntimeError:
        raise ValueError(f"{device!r} is not a device") from None
