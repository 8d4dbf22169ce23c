"""Opens a Hugging Face folder together with whatever transformers' `Trainer` has put beside the weights."""

import re
from collections.abc import Mapping
from typing import Any

from relight._base.errors import CheckpointError
from relight._foreign.component_names import dig
from relight._foreign.files.file_kinds import read_file, read_json
from relight._foreign.rank_generators import GeneratorFiles, SourceWithGenerators, names_by_rank
from relight._foreign.source import Arrangement
from relight._foreign.tools import pretrained
from relight._foreign.tools.deepspeed.folder import Save, read_inner_save
from relight._source.source import Source
from relight._storage import Entry, Folder

STATE = "trainer_state.json"  # Trainer writes a checkpoint in place, and this file last.
_ARGUMENTS = "training_args.bin"
FILES = {"optimizer": "optimizer.pt", "scheduler": "scheduler.pt", "scaler": "scaler.pt"}
_FOLDER_NAME = re.compile(r"checkpoint-\d+")
_GENERATOR_FILE = r"rng_state(?:_(\d{1,7}))?\.pth"
GENERATORS = {"python": "python", "numpy": "numpy", "torch": "cpu", "cuda": "cuda", "xla": "xla"}


def open_folder(folder: Folder, entries: Mapping[str, Entry]) -> Source | None:
    """Opens the folder, or returns None if it has neither a file of weights nor a Trainer's DeepSpeed save."""
    name = pretrained.weights_name(folder, entries)
    if name is not None:
        return open_weights(folder, entries, name)
    is_trainers = STATE in entries or _ARGUMENTS in entries
    if is_trainers and (save := read_inner_save(folder, entries)):
        return with_trainer_files(folder, entries, save.arrangement.parts, save)
    return None


def open_weights(folder: Folder, entries: Mapping[str, Entry], name: str) -> Source:
    """Opens the weights that the file `name` holds or lists, with the config and the Trainer's files beside them."""
    weights = pretrained.read_weights(folder, entries, name)
    arrangement = Arrangement(pretrained.format_of(weights), {"model": pretrained.with_ties(weights.value)})
    files = [weights]
    if STATE in entries:
        # The weights can be used without DeepSpeed's files, which people delete to save space.
        try:
            inner = read_inner_save(folder, entries)
        except CheckpointError as error:
            arrangement.notes.append(f"DeepSpeed's optimizer is left out: {error}")
        else:
            if inner:
                files += inner.files
                arrangement.parts = inner.arrangement.parts | arrangement.parts
                arrangement.notes.append(
                    f"The model is from {name}. For DeepSpeed's master weights, name the folder that `latest` names."
                )
    contents = arrangement.parts | {"model": pretrained.as_loaded(weights.value)}
    return with_trainer_files(folder, entries, contents, Save(arrangement, files))


def with_trainer_files(folder: Folder, entries: Mapping[str, Entry], contents: dict[str, Any], base: Save) -> Source:
    """Opens the folder, given the part of it that holds the model and what `load` is to give for that part."""
    files = {component: read_file(folder, file) for component, file in FILES.items() if file in entries}
    states = {component: file.value for component, file in files.items()}
    if STATE in entries:
        states["trainer_state"] = read_json(folder, STATE)
    generator_names = names_by_rank(entries, _GENERATOR_FILE)
    arrangement = Arrangement(
        base.arrangement.format,
        base.arrangement.parts | states,
        step=dig(states, "trainer_state", "global_step"),
        epoch=_finished_epochs(states.get("trainer_state")),
        config=pretrained.read_config(folder, entries),
        notes=base.arrangement.notes,
        unfinished=_why_unfinished(folder, entries),
    )
    contents = contents | states
    return SourceWithGenerators(
        arrangement,
        contents["model"] if list(contents) == ["model"] else contents,
        [*base.files, *files.values()],
        GeneratorFiles(folder, generator_names, GENERATORS),
    )


def _finished_epochs(trainer_state: Any) -> float | None:
    """The Trainer's epoch is a fraction, so this rounds it down."""
    epoch = dig(trainer_state, "epoch")
    if isinstance(epoch, int | float):
        return epoch // 1  # Unlike `int`, this doesn't raise for NaN or infinity.
    return None


def _why_unfinished(folder: Folder, entries: Mapping[str, Entry]) -> str | None:
    """Says what a Trainer's checkpoint lacks, or returns None if it is whole or is no checkpoint of a Trainer's."""
    if not is_trainers_checkpoint(folder, entries):
        return None
    if STATE not in entries:
        return f"it has no {STATE}, which Trainer writes last"
    return missing_generators(entries)


def missing_generators(entries: Mapping[str, Entry]) -> str | None:
    """Says which rank's file a checkpoint lacks. Each rank writes its own, and rank 0 doesn't wait for the others."""
    generator_names = names_by_rank(entries, _GENERATOR_FILE)
    for rank in range(len(generator_names)):
        if rank not in generator_names:
            return f"it has no rng_state_{rank}.pth"
    if list(generator_names.values()) == ["rng_state_0.pth"]:  # A lone rank's file has no number.
        return "it has no rng_state_1.pth"
    return None


def is_trainers_checkpoint(folder: Folder, entries: Mapping[str, Entry]) -> bool:
    """Tells a Trainer's checkpoint, even an unfinished one, from a finished model and from a script's own save."""
    if STATE in entries:
        return True
    has_training_state = FILES["optimizer"] in entries or bool(names_by_rank(entries, _GENERATOR_FILE))
    if not _FOLDER_NAME.fullmatch(folder.name):
        return has_training_state and _ARGUMENTS in entries
    if _ARGUMENTS in entries:
        return True
    run = folder.parent()
    return any(run.child(name).stat(STATE) for name in run.entries() if _FOLDER_NAME.fullmatch(name))
