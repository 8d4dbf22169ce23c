"""Trainer's side of `output_dir`: the files beside each checkpoint, the best checkpoint, and the rotation."""

import json
import numbers
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from relight._api.single_folder import SingleFolder
from relight._base.errors import CheckpointWarning
from relight._foreign.tools.trainer import STATE
from relight._integrations.trainer import hooks, model_files, stock_folders, stock_guard
from relight._integrations.trainer.components import TrainerStateText
from relight._integrations.trainer.rotation import Rotation
from relight._integrations.trainer.trainer_run import PlainFiles
from relight._native import commits, plain_files, schema
from relight._native.commits import Commit
from relight._storage import locate


class OutputFolder:
    """Does what Trainer does in `output_dir` around a save. The training thread calls it.

    Attributes:
        settings: The configs and the tokenizer, on the ranks that write files. Each save renews the configs.
            A tokenizer is slow to save, so that is done only once.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._args = trainer.args
        self._found = set(stock_folders.steps_in(self.path).values())
        self.rotation = Rotation(self._args.save_total_limit)
        self.settings: dict[str, bytes] = {}
        if self._args.should_save:
            self.settings = model_files.configs(self.model) | model_files.tokenizer(trainer)

    @property
    def path(self) -> Path:
        return Path(self._args.output_dir)

    @property
    def model(self) -> Any:
        """The model, out of any wrapper."""
        return self._trainer.accelerator.unwrap_model(self._trainer.model, keep_torch_compile=False)

    @property
    def pushes(self) -> bool:
        """Whether each checkpoint goes to the Hub."""
        return bool(self._args.push_to_hub and self._args.hub_strategy != "end")

    def folder_of(self, step: int) -> Path:
        return self.path / schema.trainer_folder(step)

    def prepare(self, step: int) -> PlainFiles:
        """Collective. Gets ready to save `step`, once the last save is durable. Returns what gives its plain files."""
        trainer = self._trainer
        state = trainer.state
        self.sweep()
        trainer.store_flos()
        if state.best_global_step == step or (
            state.best_global_step and self.folder_of(state.best_global_step).is_dir()
        ):
            state.best_model_checkpoint = self.name_of(state.best_global_step)
        self.rotation.plan(step, self.best_step())
        if self._trainer_writes_weights():
            hooks.write_model(trainer, self.name_of(step))
        return self._plain_files()

    def name_of(self, step: int) -> str:
        """A checkpoint's path, spelled as Trainer spells it."""
        return f"{str(self._args.output_dir).removesuffix('/')}/{schema.trainer_folder(step)}"

    def metrics(self) -> dict[str, float]:
        """The numbers that Trainer has logged at this step."""
        state = self._trainer.state
        found: dict[str, float] = {}
        for entry in reversed(state.log_history):
            if entry.get("step") != state.global_step:
                break
            found = {name: float(value) for name, value in entry.items() if isinstance(value, numbers.Real)} | found
        return {name: value for name, value in found.items() if name not in ("step", "epoch")}

    def with_best_found(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """A stored `trainer_state.json`, with its best checkpoint in this folder if the run has been moved here."""
        step = schema.step_of(Path(state.get("best_model_checkpoint") or "").name)
        if step is not None and self.folder_of(step).is_dir():
            return {**state, "best_model_checkpoint": self.name_of(step)}
        return dict(state)

    def mend(self, step: int) -> None:
        """Writes the plain files of the checkpoint that has just been restored again, if a kill has disturbed them."""
        folder = locate(self.folder_of(step))
        commit = commits.find_commit(folder)
        if not (self._args.should_save and isinstance(commit, Commit) and commits.is_step_of_run(folder)):
            return
        attempt = commit.root.attempt
        is_alone = list(filter(schema.is_plain_list, folder.entries())) == [schema.plain_list_name(attempt)]
        if not (is_alone and folder.stat(STATE)) and not folder.is_link():
            plain_files.write(folder, attempt, self._plain_files()(commit))

    def warn_of_other_saves(self) -> None:
        """Warns if a subclass has saved this step in a way of its own, which relight knows nothing of."""
        if not hooks.has_own_checkpoints(self._trainer):
            return
        folder = self.folder_of(self._trainer.state.global_step)
        if folder not in self._found and (folder / STATE).exists() and stock_folders.is_stock(folder):
            name = type(self._trainer).__name__
            message = f"{name} writes its checkpoints without calling Trainer's own method, so they aren't relight's."
            warnings.warn(message, CheckpointWarning, stacklevel=1)

    def sweep(self) -> None:
        if self._args.should_save:
            self.rotation.sweep(self.path)

    def keep_only_best(self) -> None:
        """With a limit of one, Trainer ends by deleting all but the best checkpoint. Ours go here, each root first."""
        best = self._trainer.state.best_model_checkpoint
        if self._args.should_save and best is not None and self._args.save_total_limit == 1:
            for commit in commits.scan(locate(self.path)).commits:
                if not (commit.folder.is_link() or Path(commit.folder.location).samefile(best)):
                    SingleFolder(commit.folder).remove()

    def best_step(self) -> int | None:
        best = self._trainer.state.best_model_checkpoint
        return None if best is None else schema.step_of(Path(best).name)

    def _trainer_writes_weights(self) -> bool:
        """Whether the weights are needed as `save_model` writes them, beside our own copy."""
        return self.pushes or hooks.has_own_model_files(self._trainer)

    def _plain_files(self) -> PlainFiles:
        """Takes now what depends on the live state. The result is called on the save thread."""
        if not self._args.should_save:
            return lambda _: {}
        self.settings.update(model_files.configs(self.model))
        has_weights = self._trainer_writes_weights()
        has_adapters = model_files.has_adapters(self.model)
        files = {} if has_weights else dict(self.settings)
        if has_adapters and not has_weights and not self._trainer.is_fsdp_enabled:
            files |= model_files.adapters(self.model)
        state = TrainerStateText(self._trainer).state_dict()["json"]

        def give(commit: Commit) -> dict[str, bytes]:
            stock_folders.make_way(Path(commit.folder.location), keeps_weights=has_weights)
            index = {} if has_weights or has_adapters else model_files.index(commit)
            # With `save_only_model`, there is no optimizer to lose.
            guard = stock_guard.files() if "optimizer" in commit.root.components else {}
            return files | index | guard | {STATE: model_files.as_json(json.loads(state))}

        return give
