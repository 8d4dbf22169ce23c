"""Decides, from `resume_from_checkpoint` and what `output_dir` holds, what a `train()` call starts from."""

import contextlib
import os
import warnings
from pathlib import Path
from typing import Any

import msgspec

from relight._api.checkpoint import StorageOptions, find
from relight._base.errors import CheckpointError, CheckpointNotFoundError, CheckpointWarning, RunConflictError
from relight._foreign.tools.trainer import STATE
from relight._integrations.trainer import stock_folders
from relight._integrations.trainer.rotation import best_named_by
from relight._integrations.trainer.trainer_run import TRAINER_STATE
from relight._native import commits, schema
from relight._native.commits import Commit
from relight._native.copier import Copier
from relight._native.lineage import Lineage
from relight._run.place import Place
from relight._run.run_view import RunView
from relight._storage import Folder, locate


class Start(msgspec.Struct, kw_only=True):
    """What to start from. With no field set, that is nothing.

    Attributes:
        resumes: Whether the `Checkpointer` resumes.
        step: The step of its own that it is to take, if not the newest.
        parent: A checkpoint of ours from elsewhere, for it to fork.
        stock: A checkpoint of stock Trainer's.
        stock_step: If set, `stock` counts only if this step is later than the one that the `Checkpointer` finds.
        model_only: Whether our checkpoint was saved with `save_only_model`, if that is known.
    """

    resumes: bool = True
    step: int | None = None
    parent: str | None = None
    stock: str | None = None
    stock_step: int | None = None
    model_only: bool | None = None


def choose(request: Any, output_dir: Path, own: list[Commit], storage_options: StorageOptions) -> Start:
    """`request` is `resume_from_checkpoint`, and `own` are the run's checkpoints in any place, oldest first."""
    stock = {step: path for step, path in stock_folders.steps_in(output_dir).items() if stock_folders.is_whole(path)}
    holds_run = bool(own or stock or commits.scan(locate(output_dir)).unreadable)
    if request is None or request is False:
        if holds_run:
            raise RunConflictError(
                f"{output_dir} or its mirror already holds a run. Call train(resume_from_checkpoint=True) to go on "
                "with it, or use another output_dir."
            )
        return Start(resumes=False)

    newest = Start(model_only=_is_model_only(own[-1]) if own else None)
    if stock:
        newest.stock_step = max(stock)
        newest.stock = str(stock[newest.stock_step])
    if request is True:
        return newest

    path = Path(os.fspath(request))
    is_local = "://" not in os.fspath(request)
    if is_local and path.resolve() == output_dir.resolve():
        return newest
    step = schema.step_of(path.name)
    if is_local and step is not None and path.absolute().parent.resolve() == output_dir.resolve():
        if step in stock:
            return Start(stock=str(stock[step]), model_only=newest.model_only)
        is_cut_short = path.is_dir() and not (path / schema.ROOT).exists()
        if is_cut_short and all(commit.root.step != step for commit in own):
            # This is what `get_last_checkpoint` names after a kill in mid-save.
            message = f"The save into {path} was cut short, so the run goes on from its newest whole checkpoint."
            warnings.warn(message, CheckpointWarning, stacklevel=1)
            return newest
        named = next((commit for commit in own if commit.root.step == step), None)
        return Start(step=step, model_only=_is_model_only(named) if named else None)

    if holds_run:
        raise RunConflictError(
            f"{output_dir} already holds a run, so it can't start again from {locate(request, storage_options)}. Pass "
            "resume_from_checkpoint=True to go on with that run, or use another output_dir."
        )
    if is_local and path.is_dir() and stock_folders.is_whole(path):
        return Start(stock=str(path))
    found = find(request, storage_options)
    if not isinstance(found, Commit) or TRAINER_STATE not in found.root.components:
        raise CheckpointNotFoundError(
            f"{locate(request, storage_options)} is not a finished checkpoint of a Trainer's. Name a checkpoint-N "
            "folder. To start from a model's weights alone, load them before making the Trainer."
        )
    return Start(parent=found.folder.location, model_only=_is_model_only(found))


def bring_back(folder: Folder, mirror: Folder) -> None:
    """Copies the mirror's newest checkpoint to `folder` if it is newer than any there, and so its best one too.

    Trainer and its users expect to find both in `output_dir`. What goes wrong here is left for the resume to report.
    """
    with contextlib.suppress(CheckpointError):
        mirrored = [commit for commit in commits.scan(mirror).current if schema.is_trainer_folder(commit.folder.name)]
        place = Place(folder, 0, RunView(1, Lineage()))
        if not mirrored or any(commit.order() >= mirrored[-1].order() for commit in place.scan().commits):
            return
        try:
            present = {commit.root.attempt for commit in place.open().commits}
            best = best_named_by(mirrored[-1])
            for commit in mirrored:
                if (commit is mirrored[-1] or commit.root.step == best) and commit.root.attempt not in present:
                    with contextlib.suppress(CheckpointError):
                        _copy_into(commit, place)
        finally:
            place.close()


def _copy_into(commit: Commit, place: Place) -> None:
    folder = place.folder_for(commit.root.step or 0, partial=False, for_trainer=True)
    if folder.stat(STATE) and not commits.is_step_of_run(folder):
        return  # Stock Trainer has saved this step since.
    place.prepare(folder, commit.root.attempt, spared=[commit.root.attempt])
    Copier(links=False).copy_files(commit, folder)
    place.committed(commits.publish_as_owner(folder, commit.root, place.check))


def _is_model_only(commit: Commit) -> bool:
    return "optimizer" not in commit.root.components
