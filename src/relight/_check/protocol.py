"""What `relight check` asks of one run of a script, and what the script's processes write back. It needs no torch."""

import enum
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec import Struct

DIGEST_SIZE = 8

Kind = Literal["value", "counter", "generator", "component", "loader", "plain loader"]


class Phase(enum.StrEnum):
    UNBROKEN = "unbroken"
    STOPPED = "stopped"
    RESUMED = "resumed"


class Instructions(Struct, frozen=True):
    """A script need not call its `Checkpointer` at every step, so each step here means the first at or after it."""

    phase: Phase
    folder: str
    stop: int
    end: int

    @property
    def checkpoints(self) -> Path:
        return Path(self.folder, "unbroken-checkpoints" if self.phase is Phase.UNBROKEN else "checkpoints")

    @property
    def logs(self) -> Path:
        """Holds a file for each rank, with an event on each line."""
        return Path(self.folder, self.phase)

    @property
    def leash(self) -> Path:
        """Locked for as long as the command line is there to end the script."""
        return Path(self.folder, "leash")


class Attribute(NamedTuple):
    """Something live, which a checkpoint may or may not hold."""

    kind: Kind
    digest: str
    shown: str  # a short value, or the name of its class
    in_state: bool  # reached from a component, rather than from one of the script's variables


class Opened(Struct, tag=True):
    """A `Checkpointer` was made. `name` tells it from the script's others, and is the same in every run."""

    name: str
    directory: str
    ranks: list[int]
    process_group: int


class Sighting(Struct, tag=True):
    """The state at a step."""

    name: str
    step: int
    paths: list[str] | None  # None if they are those of the last sighting
    digests: bytes
    generators: dict[str, str]
    resumed: bool = False  # taken as `resume()` returned
    notes: list[str] = []
    attributes: dict[str, Attribute] | None = None  # only around the stop
    has_gradients: bool = False  # likewise
    updates: int = 0  # steps of any optimizer since the last sighting

    def values(self) -> dict[str, bytes]:
        return {path: self.digests[n * DIGEST_SIZE : (n + 1) * DIGEST_SIZE] for n, path in enumerate(self.paths or ())}


class Halted(Struct, tag=True):
    """The process has done its part, and waits to be killed."""


class Lingering(Struct, tag=True):
    """The process is at its last step, but goes on in case another of its `Checkpointer`s comes to that step too."""


Event = Opened | Sighting | Halted | Lingering
