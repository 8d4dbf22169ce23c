"""Findings in which some live values aren't expected of the checkpoint."""

from collections.abc import Iterable

from relight._source.source import Source
from relight._state.findings import Findings


class ExcusingFindings(Findings):
    """Passes over the absence of values that a library never saves, or works out by itself."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._excused: set[str] = set()

    def excuse(self, paths: Iterable[str]) -> None:
        """Says, before planning, which live values need nothing from the checkpoint."""
        self._excused.update(paths)

    def absent(self, path: str) -> None:
        if path not in self._excused:
            super().absent(path)

    def unfilled(self, path: str, reason: str) -> None:
        if path not in self._excused:
            super().unfilled(path, reason)
