"""Prunes the folders that a mirror has for nodes which the job no longer has, as after it has shrunk."""

import contextlib
from collections.abc import Collection, Mapping, Sequence

from relight._api.checkpoint import Checkpoint
from relight._base.errors import CheckpointError
from relight._native import parts, schema
from relight._native.commits import Commit, Scan
from relight._run import retention
from relight._run.place import Place
from relight._run.run_view import ANYWHERE, RunView
from relight._storage import Folder


class DepartedNodes:
    """Owns the list of what those nodes have left. Rank 0's `Mirror` has one. Any thread may call `record`.

    Args:
        scans: Those of the mirror's folders, other than this node's own.
        leaders: For each rank of this job, the first of its node.
    """

    def __init__(self, mirror: Folder, scans: Sequence[Scan], leaders: Sequence[int]) -> None:
        self._mirror = mirror
        in_use = set(map(schema.node_folder, leaders)) if any(leaders) else set()
        self._left: dict[str, list[Commit]] = {}  # by the name of the node's folder
        for commit in (commit for scan in scans for commit in scan.commits if commit.root.spans_nodes):
            name = commit.folder.parent().name
            if schema.is_node_folder(name) and name not in in_use:
                self._left.setdefault(name, []).append(commit)

    @property
    def has_leftovers(self) -> bool:
        return bool(self._left)

    def record(self, step: int, metrics: Mapping[str, float], view: RunView) -> bool:
        """Adds `metrics` to their checkpoint of `step`, as any reader may. Returns whether they have one."""
        joined = parts.find_step(self._mirror.child(schema.step_folder(step))) if self.has_leftovers else None
        if joined is None or not view.stands(joined):
            return False
        Checkpoint(joined).record(metrics)
        return True

    def prune(self, view: RunView, place: int, policies: Sequence[retention.Policy], kept: Collection[str]) -> None:
        """Deletes what the policies let go, unless it is `kept` or still in `place`, this node's folder there."""
        if not self.has_leftovers:
            return
        own = view.stored(place)
        # Until this start has mirrored a checkpoint, an older one may be the only one that has all of its parts there.
        if not any(commit.root.start == view.lineage.start and not commit.root.partial for commit in own):
            return
        together = RunView.of([own, *self._left.values()], view.lineage)
        together.follow(view.lineage, view.incomplete)
        verdict = retention.judge(together, ANYWHERE, policies)
        unwanted = {commit.root.attempt for commit in verdict.unwanted}
        unwanted.difference_update(kept, (commit.root.attempt for commit in own))
        for name, left in list(self._left.items()):
            if any(commit.root.attempt in unwanted for commit in left):
                with contextlib.suppress(CheckpointError):  # It is tried again after the next copy.
                    self._prune_folder(name, unwanted, view)

    def _prune_folder(self, name: str, unwanted: Collection[str], view: RunView) -> None:
        its_view = RunView(1, view.lineage)
        with contextlib.closing(Place(self._mirror.child(name), 0, its_view, self._mirror)) as place:
            # Someone may have recorded a metric that makes a checkpoint worth keeping, so a changed root stays.
            known = {commit.data for commit in self._left[name] if commit.root.attempt in unwanted}
            place.discard([commit for commit in place.open().commits if commit.data in known])
        self._left[name] = [commit for commit in its_view.stored(0) if commit.root.spans_nodes]
        if not self._left[name]:
            del self._left[name]
