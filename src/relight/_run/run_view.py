"""One view of a run, worked out from all the places where it is kept. It reads and writes nothing."""

import bisect
import collections
import dataclasses
import threading
from collections.abc import Iterable, Sequence

import msgspec

from relight._api.checkpoint import Checkpoint, commit_of
from relight._native.commits import Commit
from relight._native.lineage import Lineage

ANYWHERE = -1  # in place of a place's number

_StepKey = tuple[int | str, bool]  # a step, or the folder's name where there is none; and whether it is partial
_Metrics = dict[str, int | float | str]


@dataclasses.dataclass
class _Step:
    """The copies of one step's whole checkpoint, or of its partial one."""

    stored: dict[tuple[int, str], Commit] = dataclasses.field(default_factory=dict)  # by place and folder
    listed: list[tuple[int, Checkpoint]] = dataclasses.field(default_factory=list)  # its entries in `_standing`


class RunView:
    """Knows which checkpoints each place holds, which of them count, and what their metrics are.

    Places are numbered from 0, nearest first. A checkpoint *stands* unless the lineage has set it aside. Its metrics
    are those of all standing copies of its step together, so none is lost with one disk or by saving a step again.

    A change touches only one step, so a save costs the same in a run of any length. Any thread may call it.
    """

    def __init__(self, place_count: int, lineage: Lineage) -> None:
        self.place_count = place_count
        self.incomplete: frozenset[str] = frozenset()
        self.lineage = lineage
        self._mutex = threading.RLock()
        self._steps: dict[_StepKey, _Step] = {}
        self._stored: list[dict[str, Commit]] = [{} for _ in range(place_count)]
        self._standing: dict[tuple[int, bool], list[Checkpoint]] = collections.defaultdict(list)
        self._lacking: list[dict[_StepKey, Commit]] = [{} for _ in range(place_count)]

    @classmethod
    def of(cls, places: Sequence[Sequence[Commit]], lineage: Lineage | None = None) -> "RunView":
        """The view of what scans have found. By default it follows the lineage of the newest checkpoint."""
        if lineage is None:
            newest = max((commit for commits in places for commit in commits), key=Commit.order, default=None)
            lineage = Lineage.of(newest.root) if newest else Lineage()
        view = cls(len(places), lineage)
        for place, commits in enumerate(places):
            view.reset(place, commits)
        return view

    def follow(self, lineage: Lineage, incomplete: frozenset[str] = frozenset()) -> None:
        """Judges everything anew, by another lineage. The `incomplete` attempts lack what some lost node wrote."""
        with self._mutex:
            self.incomplete = incomplete
            self.lineage = lineage
            for key in list(self._steps):
                self._update(key)

    def reset(self, place: int, commits: Iterable[Commit]) -> None:
        """Takes `commits` for all that a place holds."""
        by_name = {commit.folder.name: commit for commit in commits}
        with self._mutex:
            stored = self._stored[place]
            for name in stored.keys() - by_name:
                self.remove(place, name)
            for name, commit in by_name.items():
                if name not in stored or stored[name].data != commit.data:
                    self.put(place, commit)

    def put(self, place: int, commit: Commit) -> None:
        """Notes a root that has been published, in place of any that its folder had."""
        name = commit.folder.name
        with self._mutex:
            self.remove(place, name)
            self._stored[place][name] = commit
            key = _key_of(commit)
            self._steps.setdefault(key, _Step()).stored[place, name] = commit
            self._update(key)

    def remove(self, place: int, folder_name: str) -> None:
        with self._mutex:
            if commit := self._stored[place].pop(folder_name, None):
                key = _key_of(commit)
                del self._steps[key].stored[place, folder_name]
                self._update(key)

    def count(self, place: int) -> int:
        return len(self._stored[place])

    def stored(self, place: int) -> list[Commit]:
        """Every checkpoint in a place as its root is stored, also those that are set aside."""
        with self._mutex:
            return list(self._stored[place].values())

    def stored_in(self, place: int, folder_name: str) -> Commit | None:
        return self._stored[place].get(folder_name)

    def copies_of(self, step: int, place: int) -> list[Commit]:
        """The whole and the partial checkpoints of a step in a place, as they are stored."""
        with self._mutex:
            steps = [self._steps[key] for key in ((step, False), (step, True)) if key in self._steps]
            return [commit for each in steps for (where, _), commit in each.stored.items() if where == place]

    def stands(self, commit: Commit) -> bool:
        return not self.lineage.excludes_root(commit.root)

    def standing(self, place: int, partial: bool) -> list[Checkpoint]:
        """The whole or the partial checkpoints that count, oldest first. `ANYWHERE` has each step's nearest copy."""
        with self._mutex:
            return list(self._standing[place, partial])

    def newest(self, step: int, partial: bool) -> Commit | None:
        """The checkpoint that stands for a step, with all of the step's metrics."""
        with self._mutex:
            listed = self._steps[step, partial].listed if (step, partial) in self._steps else []
            return next((commit_of(checkpoint) for place, checkpoint in listed if place == ANYWHERE), None)

    def lacking(self, place: int) -> list[Commit]:
        """The standing checkpoints that a place doesn't have, or has without all of their metrics."""
        with self._mutex:
            return list(self._lacking[place].values())

    def _update(self, key: _StepKey) -> None:
        step = self._steps[key]
        _, partial = key
        for place, checkpoint in step.listed:
            _remove_sorted(self._standing[place, partial], checkpoint)
        for lacking in self._lacking:
            lacking.pop(key, None)
        if not step.stored:
            del self._steps[key]
            return

        copies = [(place, commit) for (place, _), commit in step.stored.items() if self.stands(commit)]
        # The last copy has the final word: the newest save, then its latest revision, and then the nearest place.
        copies.sort(key=lambda copy: (copy[1].order(), copy[1].root.revision, -copy[0]))
        metrics: _Metrics = {}
        for _, commit in copies:
            metrics |= commit.root.metrics
        revision = max((commit.root.revision for _, commit in copies), default=0)
        step.listed = [(place, Checkpoint(_with_metrics(commit, metrics, revision))) for place, commit in copies]
        if copies:
            attempt = copies[-1][1].root.attempt
            _, nearest = min(
                (entry for entry in step.listed if commit_of(entry[1]).root.attempt == attempt), key=lambda e: e[0]
            )
            step.listed.append((ANYWHERE, nearest))
            current = {p for p, commit in copies if commit.root.attempt == attempt and commit.root.metrics == metrics}
            for place in set(range(self.place_count)) - current:
                self._lacking[place][key] = commit_of(nearest)
        for place, checkpoint in step.listed:
            bisect.insort(self._standing[place, partial], checkpoint, key=_order_of)


def _key_of(commit: Commit) -> _StepKey:
    root = commit.root
    return commit.folder.name if root.step is None else root.step, root.partial


def _with_metrics(commit: Commit, metrics: _Metrics, revision: int) -> Commit:
    """The commit as the run sees it. Its `data` is still what is stored."""
    if commit.root.metrics == metrics:
        return commit
    return dataclasses.replace(commit, root=msgspec.structs.replace(commit.root, metrics=metrics, revision=revision))


def _order_of(checkpoint: Checkpoint) -> tuple[int, float]:
    return commit_of(checkpoint).order()


def _remove_sorted(checkpoints: list[Checkpoint], checkpoint: Checkpoint) -> None:
    position = bisect.bisect_left(checkpoints, _order_of(checkpoint), key=_order_of)
    while checkpoints[position] is not checkpoint:
        position += 1
    del checkpoints[position]
