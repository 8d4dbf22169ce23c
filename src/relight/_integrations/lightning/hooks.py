"""Finds which of Lightning's hooks a save was made from, and whom Lightning has yet to call for it.

The *listeners* of a hook are the callbacks and the module, which Lightning calls one after another.
"""

import collections
import dis
import inspect
import itertools
import sys
import traceback
from collections.abc import Mapping
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np
import torch

from relight._integrations.lightning.overrides import is_a

EPOCH_START = "on_train_epoch_start"
BATCH_END = "on_train_batch_end"
VALIDATION_END = "on_validation_end"
EPOCH_END = "on_train_epoch_end"
# The hooks in the middle of which a fit can be taken up again.
_RESUMABLE = (EPOCH_START, BATCH_END, VALIDATION_END, EPOCH_END)

_MODULE = "the module"
# The modules that define the hooks as doing nothing.
_DEFAULTS = (".callbacks.callback", ".core.hooks")
_PLAIN_TYPES = (torch.Tensor, np.ndarray, str, bytes, int, float, bool, type(None))


class RunningHook(NamedTuple):
    """A hook that Lightning is in the middle of.

    Attributes:
        name: The hook.
        listener: The one that is being called.
        pending: The listeners after it, by their keys.
        arguments: What the hook is called with, besides the trainer and the module.
    """

    name: str
    listener: Any
    pending: dict[str, Any]
    arguments: tuple[Any, ...]


def listeners(trainer: Any, hook: str) -> dict[str, Any]:
    """The listeners in the order in which they are called, by keys that are the same in the next process."""
    counts: collections.Counter[str] = collections.Counter()
    early, late = {}, {}
    for callback in trainer.callbacks:
        counts[callback.state_key] += 1
        key = f"{callback.state_key} {counts[callback.state_key]}"
        if hook == EPOCH_END and is_a(callback, "EarlyStopping", "Checkpoint"):
            late[key] = callback
        else:
            early[key] = callback
    return early | {_MODULE: trainer.lightning_module} | late


def running_hook(trainer: Any) -> RunningHook | None:
    """The hook that the caller is inside, or that the exception which is being handled came out of."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    if trainer.interrupted:
        frames += [frame for frame, _ in traceback.walk_tb(sys.exc_info()[2])]
    for frame in frames:
        hook = _hook_called_by(frame, trainer)
        if hook:
            return hook
    return None


def listens(listener: Any, hook: str) -> bool:
    """Whether it does anything in this hook."""
    return not (getattr(getattr(listener, hook), "__module__", None) or "").endswith(_DEFAULTS)


def has_more_to_do(trainer: Any) -> bool:
    """Whether the script's code is yet to run in the hook that the caller is inside."""
    hook = running_hook(trainer)
    pending = hook.pending.values() if hook else ()
    return any(hook and listens(each, hook.name) and not is_a(each, "Checkpoint") for each in pending)


def reads_batch(listener: Any) -> bool:
    """Whether its `on_train_batch_end` may use the batch or the step's outputs."""
    if not listens(listener, BATCH_END):
        return False
    code = _code_of(listener, BATCH_END)
    if code is None:
        return True
    has_self = inspect.ismethod(getattr(listener, BATCH_END))
    first = has_self + (0 if is_a(listener, "LightningModule") else 2)
    arguments = inspect.getargs(code)
    names = {*arguments.args[first : first + 2], arguments.varargs} - {None}
    used = set(code.co_cellvars)
    for instruction in dis.get_instructions(code):
        if "FAST" in instruction.opname:
            used.update(instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval])
    return not names.isdisjoint(used)


def collected_lists(module: Any) -> dict[str, list[Any]]:
    """The module's lists that its `on_train_epoch_end` empties, such as the outputs of the epoch's steps.

    Lightning's manual recommends such a list, and a hook that averages one fails if a resume has left it empty.
    """
    code = _code_of(module, EPOCH_END)
    if code is None:
        return {}
    emptied = set()
    for previous, instruction in itertools.pairwise(dis.get_instructions(code)):
        if instruction.opname == "STORE_ATTR":
            emptied.add(instruction.argval)
        elif instruction.argval == "clear" and previous.opname == "LOAD_ATTR":
            emptied.add(previous.argval)
    return {name: value for name, value in vars(module).items() if name in emptied and type(value) is list}


def is_plain(value: object) -> bool:
    """Whether it would come back from a checkpoint as what it is."""
    if type(value) in (list, tuple):
        assert isinstance(value, list | tuple)
        return all(map(is_plain, value))
    if isinstance(value, Mapping):
        return type(value) is dict and is_plain(list(value.items()))
    return type(value) in _PLAIN_TYPES


def _code_of(listener: Any, hook: str) -> CodeType | None:
    return getattr(inspect.unwrap(getattr(listener, hook)), "__code__", None)


def _hook_called_by(frame: FrameType, trainer: Any) -> RunningHook | None:
    function = frame.f_code.co_name
    if function not in ("_call_callback_hooks", "_call_lightning_module_hook"):
        return None
    variables = frame.f_locals
    name = variables["hook_name"]
    if name not in _RESUMABLE or variables["trainer"] is not trainer:
        return None
    listener = variables.get("callback", trainer.lightning_module)
    in_order = list(listeners(trainer, name).items())
    turn = next(number for number, (_, each) in enumerate(in_order) if each is listener)
    return RunningHook(name, listener, dict(in_order[turn + 1 :]), variables["args"])
