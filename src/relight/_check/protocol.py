"""What `relight check` asks of one run of a script, and what the script's processes write back. It needs no torch."""

import enum
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec import Struct

# The number of bytes in the digest of one value.
DIGEST_SIZE = 8

# What an `Attribute` is. A counter is an int, and a plain loader is one without a `state_dict`.
Kind = Literal["value", "counter", "generator", "component", "loader", "plain loader"]


class Phase(enum.StrEnum):
    """Which of the runs of the script this is."""

    UNBROKEN = "unbroken"  # from the start to the end
    STOPPED = "stopped"  # from the start to the stop, where it saves
    RESUMED = "resumed"  # from that checkpoint to the end


class Instructions(Struct, frozen=True):
    """What the command asks of one run.

    A script need not call its `Checkpointer` at every step, so each step here means the first call at or after it.

    Attributes:
        phase: Which run this is.
        folder: The temporary folder that all runs share.
        stop: The step at which the stopped run saves and halts.
        end: The step at which the other runs halt.
    """

    phase: Phase
    folder: str
    stop: int
    end: int

    @property
    def checkpoints(self) -> Path:
        """The folder for this run's checkpoints, which the stopped and the resumed run share."""
        if self.phase is Phase.UNBROKEN:
            return Path(self.folder, "unbroken-checkpoints")
        return Path(self.folder, "checkpoints")

    @property
    def logs(self) -> Path:
        """The folder for this run's logs. It holds a file for each rank, with an `Event` as JSON on each line."""
        return Path(self.folder, self.phase)

    @property
    def leash(self) -> Path:
        """A file that the command keeps locked, so that a halted script can tell if no one is left to kill it."""
        return Path(self.folder, "leash")


class Attribute(NamedTuple):
    """Something live, which a checkpoint may or may not hold.

    Attributes:
        kind: What sort of thing it is.
        digest: A digest of its value. It is empty if the value is too large, or is compared in another way.
        shown: A short form of the value, or the name of its class, for the user to read.
        in_state: Whether it was reached from a component, rather than from one of the script's variables.
        may_be_batch: Whether it is a tensor or an array with dimensions that no gradient flows through.
    """

    kind: Kind
    digest: str
    shown: str
    in_state: bool
    may_be_batch: bool


class Opened(Struct, tag=True):
    """The script has made a `Checkpointer`.

    Attributes:
        name: Tells it from the script's other ones, and is the same in every run.
        directory: The folder that the script asked for.
        ranks: The ranks that share it.
        process_group: The operating system's process group of this rank, which the command kills at the end.
    """

    name: str
    directory: str
    ranks: list[int]
    process_group: int


class Sighting(Struct, tag=True):
    """The state of one `Checkpointer` on one rank at a step.

    Attributes:
        name: The name under which the `Checkpointer` was `Opened`.
        step: The step.
        paths: The path of each value in the state, or None if they are those of the last sighting.
        digests: The digests of those values, joined in the same order.
        generators: A digest of each global generator, by name.
        resumed: Whether it was taken as `resume()` returned, rather than where the script could save.
        notes: The reasons that `resume()` gave why it isn't exact.
        attributes: What `attributes.look` found, by path. It is only filled in around the stop.
        has_gradients: Whether the parameters hold gradients. It too is only filled in around the stop.
        updates: The number of steps that any optimizer has taken since the last sighting.
    """

    name: str
    step: int
    paths: list[str] | None
    digests: bytes
    generators: dict[str, str]
    resumed: bool = False
    notes: list[str] = []
    attributes: dict[str, Attribute] | None = None
    has_gradients: bool = False
    updates: int = 0

    def values(self) -> dict[str, bytes]:
        """Returns the digest of each value by its path. The reader must have filled in `paths` if it was None."""
        by_path = {}
        for number, path in enumerate(self.paths or ()):
            start = number * DIGEST_SIZE
            by_path[path] = self.digests[start : start + DIGEST_SIZE]
        return by_path


class Halted(Struct, tag=True):
    """The process has done its part, and waits to be killed."""


class Lingering(Struct, tag=True):
    """The process is at its last step, but goes on in case another of its `Checkpointer`s comes to that step too."""


Event = Opened | Sighting | Halted | Lingering
