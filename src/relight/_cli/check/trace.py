"""What one run of the script has reported."""

import dataclasses
from typing import NamedTuple

from relight._check.protocol import Event, Halted, Lingering, Opened, Sighting


class Owner(NamedTuple):
    """One `Checkpointer` on one rank."""

    rank: int
    name: str


@dataclasses.dataclass
class Track:
    opened: Opened
    start: Sighting | None = None  # as `resume()` returned
    steps: dict[int, Sighting] = dataclasses.field(default_factory=dict)  # in the order of the calls
    paths: list[str] | None = None

    def first_after(self, step: int) -> Sighting | None:
        return next((sighting for sighting in self.steps.values() if sighting.step > step), None)


@dataclasses.dataclass
class Trace:
    tracks: dict[Owner, Track] = dataclasses.field(default_factory=dict)
    latest: dict[int, Event] = dataclasses.field(default_factory=dict)  # by rank
    exit_code: int | None = None  # None if it got as far as planned, and was killed there
    output: str = ""  # the last of it

    def add(self, rank: int, event: Event) -> None:
        self.latest[rank] = event
        if isinstance(event, Opened):
            self.tracks.setdefault(Owner(rank, event.name), Track(event))
        elif isinstance(event, Sighting):
            track = self.tracks[Owner(rank, event.name)]
            track.paths = event.paths = track.paths if event.paths is None else event.paths
            if event.resumed:
                track.start = track.start or event
            else:
                track.steps.setdefault(event.step, event)

    @property
    def is_complete(self) -> bool:
        """Whether every rank that takes steps has halted."""
        return self._doings() == {Halted}

    @property
    def may_be_stuck(self) -> bool:
        """A rank that has gone on may be in a collective with one that has halted."""
        return self._doings() == {Halted, Lingering}

    def _doings(self) -> set[type]:
        stepping = {rank for track in self.tracks.values() if track.steps for rank in track.opened.ranks}
        return {type(self.latest.get(rank)) for rank in stepping}

    @property
    def lead(self) -> Owner | None:
        """The one that the script calls most."""
        return max(sorted(self.tracks), key=lambda owner: len(self.tracks[owner].steps), default=None)

    @property
    def steps(self) -> list[int]:
        return list(self.tracks[self.lead].steps) if self.lead else []
