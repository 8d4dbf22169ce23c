"""What one run of the script has reported, gathered from the events in its ranks' logs."""

import dataclasses
from typing import NamedTuple

from relight._check.protocol import Event, Halted, Lingering, Opened, Sighting


class Owner(NamedTuple):
    """Identifies one `Checkpointer` on one rank, in the same way in every run of the script."""

    rank: int
    name: str


@dataclasses.dataclass
class Track:
    """What one `Checkpointer` on one rank has reported in one run."""

    opened: Opened
    start: Sighting | None = None  # as `resume()` returned
    steps: dict[int, Sighting] = dataclasses.field(default_factory=dict)  # in the order of the calls
    paths: list[str] | None = None  # those of the latest sighting

    def first_after(self, step: int) -> Sighting | None:
        return next((sighting for sighting in self.steps.values() if sighting.step > step), None)


@dataclasses.dataclass
class Trace:
    """One run of the script: a track for each `Checkpointer` on each rank, and how the run ended."""

    tracks: dict[Owner, Track] = dataclasses.field(default_factory=dict)
    latest: dict[int, Event] = dataclasses.field(default_factory=dict)  # by rank
    exit_code: int | None = None  # None if it got as far as planned, and was killed there
    output: str = ""  # the end of what the script printed

    def add(self, rank: int, event: Event) -> None:
        self.latest[rank] = event
        if isinstance(event, Opened):
            self.tracks.setdefault(Owner(rank, event.name), Track(event))
        elif isinstance(event, Sighting):
            track = self.tracks[Owner(rank, event.name)]
            if event.paths is None:  # A sighting leaves out its paths if they haven't changed.
                event.paths = track.paths
            track.paths = event.paths
            if event.resumed:
                track.start = track.start or event
            else:
                track.steps.setdefault(event.step, event)

    @property
    def is_complete(self) -> bool:
        """Whether every rank that takes steps has halted."""
        return self._latest_event_types() == {Halted}

    @property
    def may_be_stuck(self) -> bool:
        """Whether some ranks have halted while others go on, which may then wait for them in a collective."""
        return self._latest_event_types() == {Halted, Lingering}

    def _latest_event_types(self) -> set[type]:
        """Returns the types of the latest events of the ranks that take steps, with NoneType for a silent rank."""
        stepping = {rank for track in self.tracks.values() if track.steps for rank in track.opened.ranks}
        return {type(self.latest.get(rank)) for rank in stepping}

    @property
    def lead(self) -> Owner | None:
        """The `Checkpointer` that the script calls most, whose steps count as the run's."""
        return max(sorted(self.tracks), key=lambda owner: len(self.tracks[owner].steps), default=None)

    @property
    def steps(self) -> list[int]:
        return list(self.tracks[self.lead].steps) if self.lead else []
