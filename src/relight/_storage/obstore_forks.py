"""Lets a forked process, such as a loader's worker, use obstore after its parent has.

obstore starts its threads once for a process, and a fork has none of them. A request in the child would wait for
ever, and would also disturb the parent, whose event queue it shares. obstore has no way to start again, so the child
gets a second copy of its compiled module, and obstore's functions are replaced there by ones that call that copy.
The copy is loaded at the first such call. Nothing changes in the parent, and this module doesn't import obstore.
"""

import contextlib
import functools
import importlib.machinery
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import BuiltinFunctionType, ModuleType
from typing import Any, NamedTuple

from relight._base.errors import StorageError

_COMPILED = "obstore._obstore"
_EVENT_QUEUES = ("anon_inode:[eventpoll]", "anon_inode:[eventfd]")


class _Reference(NamedTuple):
    """A module's global that is one of obstore's functions, as after `from obstore import get`."""

    namespace: dict[str, Any]
    name: str
    function: Callable[..., Any]


class _Copy:
    """Owns one process's copy of the compiled module, and its twins of the stores. Any thread may call it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._module: ModuleType | None = None
        # By the id of the original. That is kept too, so that its id isn't used again while it is here.
        self._twins: dict[int, tuple[object, object]] = {}

    def call(self, function: Callable[..., Any], store: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(store, "__getnewargs_ex__"):  # A store in memory can't be made again, and needs no threads.
            return function(store, *args, **kwargs)
        with self._lock:
            module = self._module = self._module or _load_copy()
            twin = self._twin(module, store)
        try:
            return getattr(module, function.__name__)(twin, *args, **kwargs)
        except module.exceptions.BaseError as error:
            # The caller's `except` names the original's class.
            raise getattr(sys.modules["obstore.exceptions"], type(error).__name__)(*error.args) from None

    def _twin(self, module: ModuleType, store: Any) -> object:
        if id(store) not in self._twins:
            if len(self._twins) >= 64:  # A dataset may make a store for each sample.
                del self._twins[next(iter(self._twins))]
            kind = next(base for base in type(store).__mro__ if base.__module__ == "obstore._store")
            args, kwargs = _arguments_of(store)
            self._twins[id(store)] = (store, getattr(module._store, kind.__name__)(*args, **kwargs))
        return self._twins[id(store)][1]


class _Process:
    """What this process knows about obstore's threads. The hooks run on whichever thread forks."""

    def __init__(self) -> None:
        self.started = False
        self.copy = _Copy()
        self.event_queues: set[int] = set()
        self._references: list[_Reference] = []

    def before_fork(self) -> None:
        # The search is made here because in the child it would touch, and so duplicate, many pages.
        if _COMPILED in sys.modules and (self.started or _has_tokio_threads()):
            self._references = list(_find_references())

    def after_fork_in_child(self) -> None:
        self.copy = _Copy()
        if self._references:
            sys.modules["obstore.store"].ObjectStoreMethods.__init__ = _note_arguments
        while self._references:
            reference = self._references.pop()
            reference.namespace[reference.name] = _redirected(reference.function)
        # A call that goes round the replacements still hangs the child, but then it can't reach the parent.
        while self.event_queues:
            with open(os.devnull, "wb") as nothing:
                os.dup2(nothing.fileno(), self.event_queues.pop(), inheritable=False)


_PROCESS = _Process()
os.register_at_fork(before=_PROCESS.before_fork, after_in_child=_PROCESS.after_fork_in_child)


def start_threads() -> None:
    """Starts obstore's threads, if nothing has yet, and notes which event queues are theirs."""
    if _PROCESS.started:
        return
    _PROCESS.started = True
    compiled = sys.modules[_COMPILED]
    earlier = _open_event_queues()
    compiled.list_with_delimiter(compiled._store.MemoryStore())
    _PROCESS.event_queues = _open_event_queues() - earlier


def _open_event_queues() -> set[int]:
    found = set()
    for link in Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError):  # It has been closed since the listing.
            if os.readlink(link) in _EVENT_QUEUES:
                found.add(int(link.name))
    return found


def _has_tokio_threads() -> bool:
    """Whether other code may have started obstore's threads, which are those of Rust's tokio."""
    for name in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # The thread has ended since the listing.
            if name.read_bytes().startswith(b"tokio"):
                return True
    return False


def _find_references() -> Iterator[_Reference]:
    """Finds the functions that take a store, in every module that has a name for one."""
    functions = {
        id(value)
        for value in vars(sys.modules[_COMPILED]).values()
        if isinstance(value, BuiltinFunctionType) and str(getattr(value, "__text_signature__", "")).startswith("(store")
    }
    for module in list(sys.modules.values()):
        if not issubclass(type(module), ModuleType):
            continue
        namespace = object.__getattribute__(module, "__dict__")  # `vars` would make a lazy module load itself.
        if not functions.isdisjoint(map(id, namespace.values())):
            for name, value in list(namespace.items()):
                if id(value) in functions:
                    yield _Reference(namespace, name, value)


def _redirected(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call_copy(store: Any, *args: Any, **kwargs: Any) -> Any:
        return _PROCESS.copy.call(function, store, *args, **kwargs)

    return call_copy


def _note_arguments(store: Any, *args: Any, **kwargs: Any) -> None:
    if type(store).__init__ is _note_arguments:  # A subclass's own `__init__` may pass on other arguments.
        store._made_with = (args, kwargs)


def _arguments_of(store: Any) -> Any:
    """Returns the arguments that made a store. They have been noted if that was after the fork."""
    if hasattr(store, "_made_with"):
        return store._made_with
    try:
        return store.__getnewargs_ex__()
    except BaseException as error:
        if type(error).__name__ != "PanicException":
            raise
    raise StorageError(
        "This store was made before the process was forked, and obstore can't say how, since its config holds "
        "settings of the client, such as allow_http. Pass those in client_options, or make the store in the worker."
    )


def _load_copy() -> ModuleType:
    """Loads the compiled module from a copy of its file, since the system loads any one file only once."""
    originals = {name: module for name, module in sys.modules.copy().items() if name.startswith("obstore.")}
    with _copy_of(str(originals[_COMPILED].__file__)) as path:
        loader = importlib.machinery.ExtensionFileLoader(_COMPILED, path)
        module = loader.create_module(importlib.machinery.ModuleSpec(_COMPILED, loader, origin=path))
        loader.exec_module(module)
    sys.modules.update(originals)  # The copy has entered its own submodules there.
    return module


@contextlib.contextmanager
def _copy_of(path: str) -> Iterator[str]:
    if hasattr(os, "memfd_create"):  # Clusters often forbid running anything from the folder for temporary files.
        # It stays open, so that a copy in a later fork gets another name.
        copy = f"/proc/self/fd/{os.memfd_create('obstore')}"
        yield shutil.copyfile(path, copy)
    else:
        with tempfile.TemporaryDirectory() as folder:
            yield shutil.copy(path, folder)
