"""The result that the reader of every kind of file returns."""

from collections.abc import Callable, Iterator, Set
from typing import Any, NamedTuple

from relight._base.errors import CorruptCheckpointError
from relight._foreign.files.checked_file import CheckedFile
from relight._source.source import Damage


class FileMetadata(NamedTuple):
    """Everything that a file holds, except for the bytes of its tensors.

    Attributes:
        value: What was saved, with a `StoredTensor` for each tensor.
        damage: Reads the whole file, and yields what is wrong with it.
        checksums: Whether the file has checksums, so that `damage` can tell a changed value.
        classes: The full names of the classes and functions that its pickles refer to.
        paths: Where the file is, or each of the files that it stands for.
    """

    value: Any
    damage: Callable[[], Iterator[Damage]]
    checksums: bool = False
    classes: Set[str] = frozenset()
    paths: Set[str] = frozenset()


def find_read_errors(file: CheckedFile) -> Iterator[Damage]:
    """Reads the whole file and yields the damage if that fails. A file without checksums can show no other kind."""
    try:
        file.scan([(0, file.size)])
    except CorruptCheckpointError as error:
        yield Damage(file.path, str(error))
