"""The `checkpoint-N` folders that stock Trainer has written into a run's folder."""

import json
import re
import shutil
from pathlib import Path

from relight._foreign.tools.trainer import STATE, missing_generators
from relight._native import schema
from relight._storage import locate

_UNFINISHED = "checkpoint-is-incomplete.txt"  # Trainer's just-in-time saves put it there while they write.
_WEIGHTS = re.compile(r"(model|pytorch_model|adapter_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")
_TRAINING_STATE = re.compile(
    r"(optimizer|scheduler|scaler)\.(pt|bin)|rng_state(_\d+)?\.pth|(pytorch_model_fsdp|optimizer)(\.bin|_\d+)"
    rf"|{_UNFINISHED}"
)


def steps_in(output_dir: Path) -> dict[int, Path]:
    """The folders that are named as Trainer names its checkpoints, by step."""
    folders = {}
    for path in output_dir.glob("checkpoint-*"):
        step = schema.step_of(path.name)
        if step is not None and path.name == schema.trainer_folder(step) and path.is_dir():
            folders[step] = path
    return folders


def is_stock(folder: Path) -> bool:
    """Whether stock Trainer has begun a checkpoint here. A model that was saved under such a name is not one."""
    names = [path.name for path in folder.iterdir()]
    if schema.ROOT in names or any(map(schema.is_plain_list, names)):
        return False
    return any(name == STATE or _TRAINING_STATE.fullmatch(name) for name in names)


def is_whole(folder: Path) -> bool:
    """Whether it is a checkpoint that stock Trainer has finished."""
    if not is_stock(folder) or (folder / _UNFINISHED).exists():
        return False
    return "global_step" in read_state(folder) and not missing_generators(locate(folder).entries())


def read_state(folder: Path) -> dict[str, object]:
    """What `trainer_state.json` says. It is empty if the file is missing or was cut short."""
    try:
        state = json.loads((folder / STATE).read_bytes())
    except (OSError, ValueError):
        return {}
    return state if isinstance(state, dict) else {}


def make_way(folder: Path, keeps_weights: bool) -> None:
    """Deletes what an earlier save of this step by stock Trainer has left, which Trainer would now write over.

    Otherwise `from_pretrained` would take the old weights, and not ours.
    """
    (folder / STATE).unlink(missing_ok=True)  # It goes first, since it says that the rest is there.
    for path in folder.iterdir():
        if _TRAINING_STATE.fullmatch(path.name) or (_WEIGHTS.fullmatch(path.name) and not keeps_weights):
            _delete_file_or_folder(path)


def delete(folder: Path) -> None:
    """Deletes a checkpoint's folder with all that is in it, as Trainer's rotation does. One of ours is left alone."""
    if folder.is_symlink() or not folder.is_dir():
        return
    if any(path.name == schema.ROOT or schema.attempt_of(path.name) for path in folder.iterdir()):
        return
    (folder / STATE).unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)


def _delete_file_or_folder(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()
