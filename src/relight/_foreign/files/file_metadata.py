"""What reading a file's metadata gives."""

from collections.abc import Callable, Iterator, Set
from typing import Any, NamedTuple

from relight._base.errors import CorruptCheckpointError
from relight._foreign.files.checked_file import CheckedFile
from relight._source.source import Damage


class FileMetadata(NamedTuple):
    value: Any  # with a StoredTensor for each tensor
    damage: Callable[[], Iterator[Damage]]
    checksums: bool = False
    classes: Set[str] = frozenset()


def unreadable(file: CheckedFile) -> Iterator[Damage]:
    """All that can be found out about a file without checksums."""
    try:
        file.scan([(0, file.size)])
    except CorruptCheckpointError as error:
        yield Damage(file.path, str(error))
