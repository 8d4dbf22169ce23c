"""Presents another tool's checkpoint as a `Source`, the lazy reader that every format implements."""

import dataclasses
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from relight._base.errors import CorruptCheckpointError, UnsupportedFormatError
from relight._base.tree import Opaque, children, map_tree, walk
from relight._foreign.component_names import is_state_dict, normalised, with_int_keys
from relight._foreign.files.file_metadata import FileMetadata
from relight._foreign.limits import parsing
from relight._foreign.pickles.objects import state_of
from relight._foreign.pickles.plain_tree import SHARDED_CLASSES, GraphCopier, plain
from relight._foreign.pickles.tensors import is_tensor
from relight._foreign.side_files import list_side_files, publications_of
from relight._source.metadata import Origin
from relight._source.publications import Publication
from relight._source.side_files import StoredFiles
from relight._source.source import Damage, Source
from relight._source.stored_tensors import Request, StoredTensor
from relight._storage import Folder

# The keys that lead from the top of a file's value to something in it. The empty path is the value itself.
KeyPath = tuple[Any, ...]

_MOST_PIECES = 1 << 15  # roughly how many pieces of tensors are planned at a time


@dataclasses.dataclass
class Arrangement:
    """Says which of a checkpoint's values are its components, its step, its config and so on.

    Each module in `tools` makes one from its tool's keys. The values are as the file has them, of any type:
    `ForeignSource` checks and tidies them.

    Attributes:
        format: The name of the format, such as "lightning".
        parts: The components, under relight's names for them.
        origins: Where each component was in the file, so that converting back can put it there again. It is filled
            only where the keys are the user's own, since a tool's keys are known anyway.
        notes: What the reader had to leave out, as sentences for the user.
        unfinished: A clause that says what the checkpoint lacks, if its save or its copy was cut short.
    """

    format: str
    parts: dict[str, Any]
    step: Any = None
    epoch: Any = None
    metrics: Any = None
    config: Any = None
    history: Any = None
    origins: Mapping[str, KeyPath] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)
    unfinished: str | None = None


class ForeignSource(Source):
    """An opened checkpoint of another tool.

    It owns the values that were read from the files' metadata, and makes a component into a plain tree when that is
    first asked for. `tree` fills a cache without a lock, so only one thread at a time may call it.

    Args:
        path: The file or folder, for messages.
        arrangement: The components and facts that were found in it.
        contents: What `relight.load` gives, which is everything under the tool's own keys.
        files: The files that it was read from.
        folder: The folder whose other files are its side files, unless it is a lone file.
    """

    def __init__(
        self,
        path: str,
        arrangement: Arrangement,
        contents: Any,
        files: Sequence[FileMetadata],
        folder: Folder | None = None,
    ) -> None:
        super().__init__()
        self.format = arrangement.format
        self.path = path
        self.components = tuple(arrangement.parts)
        self.checksums = all(file.checksums for file in files)
        self.classes = sorted({name for file in files for name in file.classes})
        self.notes = list(arrangement.notes)
        if arrangement.unfinished:
            self.unfinished = f"{path} was cut short: {arrangement.unfinished}."
            self.notes.append(self.unfinished)
        self._stored_components = arrangement.parts
        self._origins = arrangement.origins
        self._contents = contents
        self._files = list(files)
        self._folder = folder
        self._trees: dict[str, Any] = {}
        self._copier = GraphCopier()
        with parsing(path):
            self._set_facts(arrangement)
            self.aliases = _aliases(state_of(contents), arrangement.parts)

    def tree(self, component: str, rank: int | None = None) -> Any:
        if component not in self._trees:
            with parsing(self.path):
                is_alias = component in self.aliases
                stored = state_of(self._contents)[component] if is_alias else self._stored_components[component]
                copy = self._copier.copy(state_of(stored))
                tree = normalised(with_int_keys(copy))
            if any(name.endswith(SHARDED_CLASSES) for name in self.classes):
                self._require_whole_tensors(tree, component)
            self._trees[component] = tree
        return self._trees[component]

    def contents(self, rank: int | None = None) -> Any:
        return self._contents

    def origin(self) -> Origin:
        keys = {name: list(path) for name, path in self._origins.items() if _can_be_stored(path)}
        spellings = {}
        for name, stored in self._stored_components.items():
            with parsing(self.path):
                state = state_of(stored)
            has_wrapper_names = is_state_dict(state) and list(state) != list(normalised(state))
            if has_wrapper_names:
                spellings[name] = list(state)
        is_sequence = bool(keys) and isinstance(self._contents, list | tuple)
        return Origin(self.format, keys, spellings, is_sequence)

    def side_files(self) -> StoredFiles:
        if self._folder is None:
            return StoredFiles()
        return list_side_files(self._folder, self._own_paths())

    def publications(self) -> dict[str, Publication]:
        if self._folder is None:
            return {}
        return publications_of(self._folder, self._files, self.components)

    def fill(self, requests: Sequence[Request]) -> None:
        # A tensor of DeepSpeed's has pieces in every rank's file, and planning millions at once takes much memory.
        file_count = len(self._files) or 1  # A folder of Accelerate's may hold nothing but generators.
        batch_size = max(1, _MOST_PIECES // file_count)
        for start in range(0, len(requests), batch_size):
            super().fill(requests[start : start + batch_size])

    def damage(self) -> Iterator[Damage]:
        if self.unfinished:
            yield Damage(self.path, self.unfinished)
        for file in self._files:
            try:
                yield from file.damage()
            except CorruptCheckpointError as error:
                yield Damage(self.path, str(error))

    def _own_paths(self) -> set[str]:
        """Returns the paths of the files that hold its state."""
        return {path for file in self._files for path in file.paths}

    def _set_facts(self, arrangement: Arrangement) -> None:
        """Takes the step, epoch, metrics, history and config, and ignores any value that makes no sense as one."""
        self.step = self._as_count(arrangement.step)
        self.epoch = self._as_count(arrangement.epoch)
        metrics = _without_tensors(arrangement.metrics)
        if isinstance(metrics, Mapping):
            self.metrics = {
                name: float(value) for name, value in metrics.items() if type(name) is str and _is_real_number(value)
            }
        history = _without_tensors(arrangement.history)
        if isinstance(history, list):
            self.history = [entry for entry in history if isinstance(entry, Mapping)]
        self.config = _without_tensors(arrangement.config)

    def _require_whole_tensors(self, tree: Any, component: str) -> None:
        for path, value in walk(tree, component):
            # A tensor that wasn't split has been unwrapped by now, and an Opaque without state is only the class.
            is_shard = isinstance(value, Opaque) and value.name.endswith(SHARDED_CLASSES) and value.state is not None
            if is_shard:
                raise UnsupportedFormatError(
                    f"{self.path} holds only one rank's shard of {path}. Save from every rank with relight or DCP, "
                    "or gather the whole tensors first. `relight.load` gives the shard."
                )

    def _as_count(self, value: Any) -> int | None:
        """Returns a step or an epoch as an int. People also keep one as a float, a NumPy scalar or a tensor."""
        if isinstance(value, StoredTensor) and value.shape in ((), (1,)):
            value = self._read_whole(value).item()
        is_in_range = _is_real_number(value) and 0 <= value < 1 << 63
        if is_in_range and value == int(value):
            return int(value)
        return None


def _aliases(contents: Any, components: Mapping[str, Any]) -> dict[str, list[str]]:
    """Returns the top-level keys that aren't names of components, each with the components that it is or holds."""
    if not isinstance(contents, dict):
        return {}
    names = {id(value): name for name, value in components.items()}
    aliases = {}
    for key, value in contents.items():
        if type(key) is str and key not in components and value is not None:
            held = [value] if id(value) in names else [child for _, child in children(value)]
            aliases[key] = [names[id(item)] for item in held if id(item) in names]
    return aliases


def _can_be_stored(path: KeyPath) -> bool:
    return all(type(key) in (str, int) for key in path)


def _is_real_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool | np.timedelta64)


def _without_tensors(value: Any) -> Any:
    return map_tree(lambda leaf: "<tensor>" if is_tensor(leaf) else leaf, plain(value))
