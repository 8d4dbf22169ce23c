"""Looks through the folders of a trainer's `ModelCheckpoint`s, and of its mirror, when a fit begins."""

import contextlib
import warnings
from typing import Any, NamedTuple

from relight._api.single_folder import SingleFolder
from relight._base.errors import CheckpointError, CheckpointWarning, RunConflictError, StorageError
from relight._integrations.lightning.mirror import Mirror
from relight._integrations.lightning.overrides import is_a, lightning_module
from relight._integrations.lightning.paths import is_cut_short, is_resumable
from relight._integrations.lightning.store import Store
from relight._native import commits
from relight._native.commits import Commit
from relight._storage import Folder

_EXTENSION = ".ckpt"


class _Candidate(NamedTuple):
    """A checkpoint to resume from. The greatest is the one that is tried first."""

    is_usable: bool  # One with only the weights comes last in a fit, where Lightning refuses it.
    is_named_last: bool
    time: float
    is_local: bool
    location: str


def savers_of(trainer: Any) -> list[Any]:
    return [callback for callback in trainer.callbacks if is_a(callback, "ModelCheckpoint")]


def homes_of(trainer: Any, store: Store) -> list[Folder]:
    """The folders that the trainer's callbacks save in, which are known once they have been set up."""
    paths = [saver.dirpath for saver in savers_of(trainer)] or [trainer.default_root_dir]
    return list({folder.location: folder for folder in map(store.locate, paths)}.values())


def last_checkpoints(trainer: Any, store: Store) -> list[str]:
    """What `ckpt_path="last"` may mean, best first.

    Those named "last" come first, as in Lightning. The other whole checkpoints follow, for when a kill has come
    before the first of that name was durable, or `save_last` isn't set.
    """
    found = []
    for saver in savers_of(trainer):
        found += _candidates_in(store.locate(saver.dirpath), trainer, saver, is_local=True)
    for callback in trainer.callbacks:
        if is_a(callback, "OnExceptionCheckpoint"):
            folder = store.locate(callback.ckpt_path)
            if folder.own_entry():
                found += _as_candidate(folder, trainer, is_named_last=True, is_local=True)
    if store.mirror:
        try:
            for saver in savers_of(trainer):
                found += _candidates_in(store.mirror.twin(store.locate(saver.dirpath)), trainer, saver, is_local=False)
        except StorageError as error:
            if not found:  # To start afresh would write over what the mirror may hold.
                raise
            warnings.warn(f"Resuming without a look at the mirror: {error}", CheckpointWarning, stacklevel=1)
    return list(dict.fromkeys(candidate.location for candidate in sorted(found, reverse=True)))


def with_twin(path: str, store: Store) -> list[str]:
    """The ways to read the checkpoint at `path`: there, and in the mirror if it is one of the trainer's own."""
    folder = store.locate(path)
    if store.mirror is None or not store.mirror.follows(folder):
        return [path]
    twin = store.mirror.twin(folder)
    with contextlib.suppress(StorageError):
        if commits.is_checkpoint(twin):
            is_here = folder.own_entry() is not None
            return [path, twin.location] if is_here else [twin.location]
    return [path]


def remove_debris(home: Folder) -> None:
    """Deletes the folders of killed saves, whose names `ModelCheckpoint` would otherwise take to be in use."""
    for folder in _folders_in(home):
        if folder.name.endswith(_EXTENSION) and is_cut_short(folder) and not folder.is_link():
            with contextlib.suppress(RunConflictError, StorageError):  # Someone is writing there, or we may not.
                SingleFolder(folder).remove_debris()


def refuse_another_run(home: Folder, mirror: Mirror) -> None:
    """Raises if a fit that doesn't go on with this run would write over checkpoints that only the mirror has."""
    try:
        mirrored = [folder for folder in _folders_in(mirror.twin(home)) if commits.is_checkpoint(folder)]
    except StorageError as error:
        raise StorageError(f"The mirror {mirror.folder} can't be checked for an earlier run: {error}") from error
    for folder in mirrored:
        if home.stat(folder.name) is None:
            raise RunConflictError(
                f'The mirror holds {folder}, which {home} lacks. Pass ckpt_path="last" to go on with that run, or '
                "name another mirror."
            )


def catch_up(home: Folder, mirror: Mirror, resumed_from: str) -> None:
    """Has the checkpoint that a fit resumes from copied, in case a kill came before the mirror had it."""
    for folder in _folders_in(home):
        if folder.location == resumed_from and not folder.is_link():
            with contextlib.suppress(CheckpointError):
                mirror.copy(commits.read_commit(folder))


def _folders_in(home: Folder) -> list[Folder]:
    return [home.child(name) for name, entry in home.entries().items() if entry.is_folder]


def _candidates_in(home: Folder, trainer: Any, saver: Any, is_local: bool) -> list[_Candidate]:
    found = []
    for name, entry in home.entries().items():
        if name.endswith(saver.FILE_EXTENSION) and not name.startswith(".") and not entry.is_dangling:
            is_named_last = name.startswith(saver.CHECKPOINT_NAME_LAST)
            found += _as_candidate(home.child(name), trainer, is_named_last, is_local)
    return found


def _as_candidate(folder: Folder, trainer: Any, is_named_last: bool, is_local: bool) -> list[_Candidate]:
    """Returns a list of one candidate, or an empty list if `folder` is none."""
    entry = folder.own_entry()
    if entry is None or (entry.is_folder and is_cut_short(folder)):
        return []
    found = commits.find_commit(folder) if entry.is_folder else None
    if isinstance(found, Commit):
        is_usable = is_resumable(found) or trainer.state.fn != "fit"
        candidate = _Candidate(is_usable, is_named_last, found.root.time, is_local, folder.location)
        return [candidate] if is_usable or is_named_last else []
    # Lightning wrote it, or its root is damaged, of which the attempt to load it will tell.
    if found is None and not (is_named_last and is_local):
        return []
    return [_Candidate(True, is_named_last, _modified(folder, trainer), is_local, folder.location)]


def _modified(folder: Folder, trainer: Any) -> float:
    filesystem = lightning_module(trainer, "trainer.connectors.checkpoint_connector").get_filesystem
    try:
        return float(filesystem(folder.location).modified(folder.location).timestamp())
    except (OSError, ImportError):  # A folder in a bucket has no time.
        return 0.0
