"""The `files=` of a save, and the `files` of a `Checkpoint`."""

import contextlib
import os
import time
import warnings
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from relight._base.errors import CheckpointError, CheckpointNotFoundError, CheckpointWarning
from relight._native import commits, schema
from relight._source.publications import Publication, encode_publications
from relight._source.side_files import MAX_COUNT, MAX_SIZE, PUBLICATIONS, problem_with_names
from relight._source.source import Source
from relight._state.capture import Captured
from relight._state.components import with_side_files
from relight._state.pretrained.publishing import PublicationRecorder, is_model_config
from relight._storage import LOCK, Location, folder_walk
from relight._storage.local import LocalFolder
from relight._storage.system_calls import translated

Content = bytes | bytearray | memoryview | Location
Files = Location | Mapping[str, Content] | None

# A file that is written twice within one tick of its file system's clock has the same times after both.
_LONGEST_TICK = 2.0  # seconds


class CheckpointFiles(Mapping[str, bytes]):
    """A checkpoint's side files. Each is read, and checked, when it is asked for."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._contents = source.side_files().contents

    def __getitem__(self, name: str) -> bytes:
        return self._source.read_bytes(self._contents[name])

    def __contains__(self, name: object) -> bool:
        return name in self._contents

    def __iter__(self) -> Iterator[str]:
        return iter(self._contents)

    def __len__(self) -> int:
        return len(self._contents)

    def __repr__(self) -> str:
        return f"<files {list(self)}>"


class _OnDisk(NamedTuple):
    """A file as it was when it was looked at. Two of these are equal for as long as the file is unchanged."""

    path: str
    size: int
    inode: int
    modified: int
    changed: int


class _Loaded(NamedTuple):
    origin: bytes | _OnDisk | None  # None if it may change without that showing
    data: torch.Tensor


class SideFiles:
    """The files that the user wants in each checkpoint. It keeps their contents, and reads only what has changed.

    Making one checks the names and the types, and touches no disk. The training thread calls it.

    Args:
        files: The user's `files`.
        publishes: Whether to record, with the files, how each model's own library would save it.
    """

    def __init__(self, files: Location | Mapping[str, Content], publishes: bool = False) -> None:
        if isinstance(files, CheckpointFiles):  # Its checkpoint may be pruned while the run goes on.
            files = dict(files)
        self._files = files
        self._working_folder = ""  # A later `chdir` mustn't change what a relative path means.
        with contextlib.suppress(FileNotFoundError):  # The folder may have been deleted.
            self._working_folder = os.getcwd()
        self._loaded: dict[str, _Loaded] | None = None
        self._has_warned = False
        self._recorder = PublicationRecorder() if publishes else None
        self._publications: Mapping[str, Publication] = {}
        self._encoded_publications: dict[str, object] = {}
        self._given()

    def added_to(self, captured: Captured, is_required: bool) -> Captured:
        """Returns what has been captured, with the side files as they are now."""
        if self._recorder and (publications := self._recorder.record(captured)) is not self._publications:
            self._publications = publications
            self._encoded_publications = tree_of_files({}, publications)
        return with_side_files(captured, self.read(is_required) | self._encoded_publications)

    def read(self, is_required: bool = True) -> dict[str, torch.Tensor]:
        """Returns each file as a vector of bytes.

        Only the first reading raises, and only if `is_required`. After it, a checkpoint matters more than its side
        files do, so a failure is a warning, and the files are what they last were.
        """
        try:
            self._loaded = self._load(self._find())
        except (CheckpointError, TypeError, ValueError) as error:
            if is_required and self._loaded is None:
                raise
            if not self._has_warned:
                self._has_warned = True
                outcome = "This node saves no side files" if self._loaded is None else "Saving the last side files"
                warnings.warn(f"{outcome} until files= can be read: {error}", CheckpointWarning, stacklevel=2)
        return {name: loaded.data for name, loaded in (self._loaded or {}).items()}

    def _given(self) -> Mapping[str, Content]:
        """The user's argument as a mapping, in which a lone folder has an empty name."""
        files = self._files
        if isinstance(files, str | os.PathLike):
            if not os.fspath(files):
                raise ValueError("files= is an empty path")
            return {"": files}
        if not isinstance(files, Mapping):
            raise TypeError(f"files must be a folder, or a dict from names to bytes or paths, not {files!r:.200}")
        _check_names(files)
        for name, content in files.items():
            if not isinstance(content, bytes | bytearray | memoryview | str | os.PathLike):
                raise TypeError(f"files[{name!r}] must be bytes or a path, not {type(content).__name__}")
        return files

    def _find(self) -> dict[str, bytes | _OnDisk]:
        """Lists the files and checks the limits, before anything is read."""
        found: dict[str, bytes | _OnDisk] = {}
        total = 0
        for given_name, content in self._given().items():
            for name, origin in self._expanded(given_name, content):
                found[name] = origin
                total += len(origin) if isinstance(origin, bytes) else origin.size
                if total > MAX_SIZE or len(found) > MAX_COUNT:
                    raise ValueError(
                        f"files= is over the limit of {MAX_SIZE >> 20} MiB or {MAX_COUNT:,} files, which it passes at "
                        f"{name}. Name only small files, such as a tokenizer, and put tensors in the state."
                    )
        _check_names(found)
        return found

    def _expanded(self, name: str, content: Content) -> Iterator[tuple[str, bytes | _OnDisk]]:
        """Yields the file that an item of the user's means, or the files of its folder."""
        if isinstance(content, bytes | bytearray | memoryview):
            yield name, bytes(content)
            return
        path = os.path.join(self._working_folder, os.path.expanduser(content))
        if os.path.isdir(path):
            for inner_name, file in _files_below(LocalFolder(path)):
                yield f"{name}/{inner_name}".removeprefix("/"), file
        elif not name:
            error = ValueError if os.path.exists(path) else CheckpointNotFoundError
            raise error(f"files= is {content}, which is no local folder. Pass single files as {{name: path}}.")
        elif os.path.isfile(path):
            yield name, _look_at(path)
        else:
            raise CheckpointNotFoundError(
                f"files[{name!r}] is {os.fspath(content)!r:.200}, and there is no such file. A string is taken for a "
                "path, so to store text, pass text.encode()."
            )

    def _load(self, found: Mapping[str, bytes | _OnDisk]) -> dict[str, _Loaded]:
        earlier = self._loaded or {}
        loaded = {}
        for name, origin in found.items():
            if name in earlier and earlier[name].origin == origin:
                loaded[name] = earlier[name]
            elif isinstance(origin, bytes):
                loaded[name] = _Loaded(origin, _byte_vector(origin))
            else:
                loaded[name] = _read(origin)
        return loaded


def side_files_of(files: Files, config: object = None) -> SideFiles | None:
    """Checks the user's `files`. A `config` that is a library's own object asks for publications too."""
    publishes = is_model_config(config)
    if files is None and not publishes:
        return None
    return SideFiles({} if files is None else files, publishes)


def tree_of_files(files: Mapping[str, object], publications: Mapping[str, Publication]) -> dict[str, object]:
    """Returns the tree that is stored for side files, each of which is bytes or a vector of bytes."""
    if publications:
        files = {**files, PUBLICATIONS: encode_publications(publications)}
    return {name: _byte_vector(file) if isinstance(file, bytes) else file for name, file in files.items()}


def _check_names(files: Mapping[str, object]) -> None:
    problem = problem_with_names(files)
    if PUBLICATIONS in files:
        problem = f"{PUBLICATIONS!r} is a name that relight uses"
    if problem:
        raise ValueError(f"files= can't be stored: {problem}.")


def _files_below(top: LocalFolder) -> Iterator[tuple[str, _OnDisk]]:
    """Yields the files below a folder. It may hold the run itself, so checkpoints and runs are passed over."""

    def should_enter(found: folder_walk.Found) -> bool:
        child = found.folder.child(found.base_name)
        return not (child.stat(LOCK) or commits.is_checkpoint(child))

    for found in folder_walk.walk(top, should_enter):
        if found.is_astray:
            raise ValueError(
                f"{top.path_of(found.name)} is not a file inside {top}, and may be a link that leads outside it. "
                "To store what a link leads to, pass files={name: path}."
            )
        if not found.entry.is_folder and not schema.attempt_of(found.base_name):
            yield found.name, _look_at(top.path_of(found.name))


def _look_at(path: str) -> _OnDisk:
    with translated("look at", path):
        status = os.stat(path)
    return _OnDisk(path, status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)


def _read(file: _OnDisk) -> _Loaded:
    is_settled = time.time() - file.changed / 1e9 > _LONGEST_TICK
    with translated("read", file.path), open(file.path, "rb") as opened:
        data = opened.read(MAX_SIZE)
    return _Loaded(file if is_settled else None, _byte_vector(data))


def _byte_vector(data: bytes) -> torch.Tensor:
    if not data:  # `frombuffer` refuses an empty buffer.
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
