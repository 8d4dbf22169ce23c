"""Keeps a copy of each of Lightning's checkpoints in a second folder or bucket, behind training."""

import itertools
import threading
from collections.abc import Sequence

from relight._api.single_folder import SingleFolder
from relight._base.errors import CheckpointError, StorageError
from relight._integrations.lightning.paths import is_resumable
from relight._native import commits
from relight._native.commits import Commit
from relight._native.copier import Copier
from relight._run.worker import Worker, warn_from_worker
from relight._storage import Folder


class Mirror:
    """Copies checkpoints on a thread of its own, and removes a copy only once what was saved in its place is there.

    Lightning's checkpoints form no run: each has a name of its own, and `last.ckpt` is replaced again and again. So
    this mirrors folders by name, and leaves it to `ModelCheckpoint` what to keep.

    The training thread and the save thread call it. `_changed` guards the fields that change, with two exceptions.
    `_homes` is set while nothing is being saved, and `drain` reads `_error` only after waiting for the worker.
    """

    def __init__(self, folder: Folder, links: bool) -> None:
        self.folder = folder
        self._copier = Copier(links)
        self._worker = Worker(self._try_to_catch_up, "relight-mirror")
        self._homes: dict[str, list[str]] = {}  # For each folder of checkpoints, the way to its twin in the mirror.

        self._changed = threading.Condition()
        self._to_copy: dict[str, Commit] = {}  # by location, the oldest first
        self._to_remove: dict[str, Folder] = {}
        self._copying: str | None = None
        self._was_overtaken = False
        self._error: CheckpointError | None = None

    def follow(self, homes: Sequence[Folder]) -> None:
        """Names the folders that checkpoints are saved in. Several keep their places relative to each other."""
        for home in homes:
            if f"{home.location}/".startswith(f"{self.folder.location}/"):
                raise ValueError(f"Checkpoints are saved in {home}, which is in the mirror. Name another mirror.")
        ways = [home.location.split("/") for home in homes]
        shared = sum(1 for _ in itertools.takewhile(lambda names: len(set(names)) == 1, zip(*ways, strict=False)))
        self._homes = {home.location: way[shared:] for home, way in zip(homes, ways, strict=True)}

    def follows(self, folder: Folder) -> bool:
        """Whether `folder` is inside one of the homes, or inside the mirror itself."""
        return any(folder.location.startswith(f"{home}/") for home in (*self._homes, self.folder.location))

    def twin(self, folder: Folder) -> Folder:
        """The folder in the mirror that stands for a home, or for a checkpoint."""
        if folder.location.startswith(f"{self.folder.location}/"):
            return folder
        way = [folder.name]
        for home, way_to_home in self._homes.items():
            if f"{folder.location}/".startswith(f"{home}/"):
                way = way_to_home + folder.location.removeprefix(home).split("/")
        twin = self.folder
        for name in filter(None, way):
            twin = twin.child(name)
        return twin

    def copy(self, commit: Commit) -> None:
        """Has a checkpoint copied, and returns at once."""
        with self._changed:
            self._to_remove.pop(commit.folder.location, None)
            self._to_copy.pop(commit.folder.location, None)
            self._to_copy[commit.folder.location] = commit
        self._worker.wake()

    def remove(self, folder: Folder) -> None:
        """Has the copy of a checkpoint removed, and returns at once."""
        with self._changed:
            self._to_copy.pop(folder.location, None)
            self._to_remove[folder.location] = folder
        self._worker.wake()

    def before_losing(self, folder: Folder) -> None:
        """Called before the files of a checkpoint go. It may wait for their copy, or a slow mirror would get none."""
        with self._changed:
            if self._was_overtaken:
                self._changed.wait_for(lambda: self._copying != folder.location)

    def bring_back(self, folder: Folder) -> None:
        """Copies a checkpoint from the mirror to `folder`, if only the mirror has it."""
        found = commits.find_commit(self.twin(folder))
        if isinstance(found, Commit) and not folder.own_entry():
            SingleFolder(folder).receive(found, Copier(links=False))

    def drain(self) -> None:
        """Waits for the mirror to catch up. After a failure it tries once more, and then raises."""
        self._worker.wait()
        if self._error:
            self._worker.wake()
            self._worker.wait()
        error, self._error = self._error, None
        if error:
            raise StorageError(f"The mirror {self.folder} is behind the trainer's own folder: {error}") from error

    def _try_to_catch_up(self) -> None:
        self._error = None
        try:
            while self._take_turn():
                pass
        except CheckpointError as error:
            self._error = error
            warn_from_worker(f"Could not copy to the mirror {self.folder}: {error}")

    def _take_turn(self) -> bool:
        """Copies all that is waiting, and then removes what was unwanted before. Returns whether there was work."""
        with self._changed:
            to_copy = list(self._to_copy.values())
            to_remove = list(self._to_remove.values())
        if not to_copy and not to_remove:
            return False
        copied = [commit for commit in reversed(to_copy) if self._copy(commit.folder.location)]
        if len(copied) == len(to_copy) or any(map(is_resumable, copied)):
            for folder in to_remove:
                self._remove(folder)
        return True

    def _copy(self, location: str) -> bool:
        """Returns False if the checkpoint went before it was copied. What took its place is in the next turn."""
        with self._changed:
            commit = self._to_copy.get(location)
            if commit is None:
                return False
            self._copying = location
        is_copied = False
        try:
            is_copied = self._copy_unless_gone(commit)
        finally:
            with self._changed:
                self._copying = None
                self._changed.notify_all()
        with self._changed:
            self._was_overtaken = not is_copied
            if self._to_copy.get(location) is commit:
                del self._to_copy[location]
        return is_copied

    def _copy_unless_gone(self, commit: Commit) -> bool:
        twin = self.twin(commit.folder)
        there = commits.find_commit(twin)
        if isinstance(there, Commit) and there.root.attempt == commit.root.attempt:
            return True
        try:
            SingleFolder(twin).receive(commit, self._copier)
        except CheckpointError:
            if commit.is_current():
                raise
            return False
        return True

    def _remove(self, folder: Folder) -> None:
        with self._changed:
            if folder.location not in self._to_remove:  # It has been saved anew.
                return
        twin = self.twin(folder)
        if commits.is_checkpoint(twin) or commits.with_our_files([twin]):
            SingleFolder(twin).remove()
        with self._changed:
            self._to_remove.pop(folder.location, None)
