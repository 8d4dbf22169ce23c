"""The errors and the warning that users catch. Every message says what happened, where, and what to do."""


class CheckpointError(Exception):
    """The base class of relight's errors. Catch it to handle any failure to save, restore or read a checkpoint.

    A wrong argument raises a plain `ValueError` or `TypeError` instead. `Preempted` is not an error, and doesn't
    derive from this class.
    """


class CheckpointNotFoundError(CheckpointError, FileNotFoundError):
    """There is no checkpoint at a path or step, or the checkpoint was pruned or replaced while it was being read.

    It is also a `FileNotFoundError`, so code that was written for `torch.load` still catches it.
    """


class CorruptCheckpointError(CheckpointError):
    """A checkpoint exists, but one of its files is damaged, cut short or missing.

    Reading it again won't help: use another copy, or an earlier step. `relight verify` checks a checkpoint without
    restoring it. A disk or store that fails to answer raises `StorageError` instead.
    """


class UnsupportedFormatError(CheckpointError):
    """A path holds something that this version of relight can't read, or a format can't hold what it is given.

    When reading, the format is unknown, or the checkpoint needs a newer relight. When converting, the target format
    has no place for something in the source.
    """


class UnsupportedValueError(CheckpointError):
    """The state holds a value that can't be stored as data, such as a function or an object of an unknown class.

    relight never falls back on pickle. The message gives the value's path within the state. Leave the value out,
    store plain data in its place, or admit its class with `relight.register`.
    """


class StateMismatchError(CheckpointError):
    """A checkpoint doesn't fit the live state, or a component's own `load_state_dict` raised an error.

    The message lists what differs, such as missing keys and other shapes. Pass `strict=False` to restore what fits,
    or `rename=` if a module has moved.
    """


class StorageError(CheckpointError):
    """A disk or an object store failed, refused a request, or is full.

    It says nothing about the checkpoint itself, so the same call may succeed once the storage works again.
    """


class RankError(CheckpointError):
    """Another rank failed, died, or didn't make the same call within `timeout=`.

    The message names that rank and quotes its error, where they are known. A rank that fails raises its own error,
    so look in its log for the traceback. To save or restore on one process alone, pass `collective=False`.
    """


class RunConflictError(CheckpointError):
    """Writing here would harm a run, another writer, or files that aren't relight's.

    For example, another process is writing to the same run. The message says what is in the way.
    """


class Preempted(SystemExit):
    """A signal asked the run to stop, and a `Checkpointer` has saved its state.

    Every rank raises it at the same step, once the checkpoint is durable. It is a `SystemExit`, so `except Exception`
    lets it pass, and if nothing catches it the process ends without a traceback. The exit code is 128 plus the
    signal's number, which is 143 for SIGTERM.

    Args:
        signal: The number of the signal.
        step: The step that was saved.

    Attributes:
        signal: The number of the signal that asked the run to stop.
        step: The step that was saved, from which the run will resume.
    """

    def __init__(self, signal: int, step: int) -> None:
        super().__init__(128 + signal)
        self.signal = signal
        self.step = step

    def __reduce__(self) -> tuple[type["Preempted"], tuple[int, int]]:
        # By default, unpickling would call the class with the exit code alone.
        return Preempted, (self.signal, self.step)


class CheckpointWarning(UserWarning):
    """The category of relight's warnings: the call went on, but it passed something over or its result isn't exact.

    For example, a resume may pass over a damaged checkpoint for an earlier one. To make such cases errors, call
    `warnings.simplefilter("error", relight.CheckpointWarning)`.
    """


# This makes tracebacks show the name that users catch, such as `relight.RankError`, and not this private module.
for _class in (CheckpointError, *CheckpointError.__subclasses__(), Preempted, CheckpointWarning):
    _class.__module__ = "relight"
