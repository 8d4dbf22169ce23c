"""A checkpoint whose folder has a file of global random generators for each rank, as Accelerate's and Trainer's do."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from relight._base.errors import CorruptCheckpointError
from relight._base.tree import map_tree
from relight._foreign.files.file_kinds import read_file
from relight._foreign.files.file_metadata import FileMetadata
from relight._foreign.limits import parsing
from relight._foreign.pickles.plain_tree import plain
from relight._foreign.source import Arrangement, ForeignSource
from relight._source.source import Damage
from relight._source.stored_tensors import StoredTensor
from relight._storage import Entry, Folder
from relight._torch.generators import from_library_states


class GeneratorFiles(NamedTuple):
    """Where a tool keeps each rank's generators."""

    folder: Folder
    names: dict[int, str]  # of the files, in order of rank
    keys: Mapping[str, str]  # the tool's key in such a file for each of our names of generators


def names_by_rank(entries: Mapping[str, Entry], pattern: str) -> dict[int, str]:
    """Returns the names that match, in order of the rank that the pattern's group gives. No number means rank 0."""
    names = {}
    for name in sorted(entries):
        if match := re.fullmatch(pattern, name):
            names[int(match[1] or 0)] = name
    return dict(sorted(names.items()))


class SourceWithGenerators(ForeignSource):
    """Adds each rank's generators to a `ForeignSource`. There may be thousands of files, so each is read on request."""

    def __init__(
        self, arrangement: Arrangement, contents: Any, files: Sequence[FileMetadata], generator_files: GeneratorFiles
    ) -> None:
        super().__init__(generator_files.folder.location, arrangement, contents, files, generator_files.folder)
        self._generator_files = generator_files
        self.world_size = max(generator_files.names) + 1 if generator_files.names else None

    def generators(self, rank: int) -> dict[str, Any] | None:
        folder, names, keys = self._generator_files
        if rank not in names:
            return None
        with parsing(folder.path_of(names[rank])):
            stored = plain(read_file(folder, names[rank]).value)
            states = map_tree(self._read_if_tensor, stored)
            return from_library_states(**{ours: states.get(theirs) for ours, theirs in keys.items()})

    def damage(self) -> Iterator[Damage]:
        yield from super().damage()
        folder, names, _ = self._generator_files
        for name in names.values():
            try:
                yield from read_file(folder, name).damage()
            except CorruptCheckpointError as error:
                yield Damage(folder.path_of(name), str(error))

    def _own_paths(self) -> set[str]:
        folder, names, _ = self._generator_files
        paths = super()._own_paths() | set(map(folder.path_of, names.values()))
        if "trainer_state" in self.components:
            paths.add(folder.path_of("trainer_state.json"))
        return paths

    def _read_if_tensor(self, leaf: Any) -> Any:
        return self._read_whole(leaf) if isinstance(leaf, StoredTensor) else leaf
