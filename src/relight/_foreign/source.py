"""Another tool's checkpoint behind the lazy interface."""

import dataclasses
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from relight._base.boxes import Box
from relight._base.errors import CorruptCheckpointError, UnsupportedFormatError
from relight._base.tree import Opaque, map_tree, walk
from relight._foreign.component_names import is_state_dict, normalised, with_int_keys
from relight._foreign.files.file_metadata import FileMetadata
from relight._foreign.limits import parsing
from relight._foreign.pickles.objects import state_of
from relight._foreign.pickles.plain_tree import SHARDED, Copier, plain
from relight._foreign.pickles.tensors import is_tensor
from relight._source.metadata import Origin
from relight._source.source import Damage, Source
from relight._source.stored_tensors import Request, StoredTensor


@dataclasses.dataclass
class Arrangement:
    """What a tool's keys mean. Values are as its files have them: `ForeignSource` checks and tidies them."""

    format: str
    parts: dict[str, Any]  # by our component names
    step: Any = None
    epoch: Any = None
    metrics: Any = None
    config: Any = None
    history: Any = None
    # Where the keys are the user's own: those that lead to each part, so that it can be put back under them.
    origins: Mapping[str, tuple[Any, ...]] = dataclasses.field(default_factory=dict)


class ForeignSource(Source):
    def __init__(self, path: str, layout: Arrangement, contents: Any, files: Sequence[FileMetadata]) -> None:
        super().__init__()
        self.format, self.path, self._origins = layout.format, path, layout.origins
        self.components = tuple(layout.parts)
        self.checksums = all(file.checksums for file in files)
        self.classes = sorted({name for file in files for name in file.classes})
        self._parts, self._contents, self._files = layout.parts, contents, list(files)
        self._trees: dict[str, Any] = {}
        self._copier = Copier()
        with parsing(path):
            self.step, self.epoch = self._count(layout.step), self._count(layout.epoch)
            metrics, history = _without_tensors(layout.metrics), _without_tensors(layout.history)
            self.config = _without_tensors(layout.config)
            if isinstance(metrics, Mapping):
                self.metrics = {key: float(n) for key, n in metrics.items() if type(key) is str and _is_number(n)}
            if isinstance(history, list):
                self.history = [entry for entry in history if isinstance(entry, Mapping)]

    def tree(self, component: str, rank: int | None = None) -> Any:
        if component not in self._trees:
            part = self._parts[component]
            with parsing(self.path):
                tree = normalised(with_int_keys(self._copier.copy(state_of(part))))
            if any(name.endswith(SHARDED) for name in self.classes):
                self._require_whole(tree, component)
            self._trees[component] = tree
        return self._trees[component]

    def contents(self, rank: int | None = None) -> Any:
        return self._contents

    def origin(self) -> Origin:
        keys = {name: list(path) for name, path in self._origins.items() if all(type(k) in (str, int) for k in path)}
        spellings = {}
        for name, part in self._parts.items():
            with parsing(self.path):
                state = state_of(part)
            if is_state_dict(state) and list(state) != list(normalised(state)):
                spellings[name] = list(state)
        return Origin(self.format, keys, spellings, bool(keys) and isinstance(self._contents, list | tuple))

    def damage(self) -> Iterator[Damage]:
        for file in self._files:
            try:
                yield from file.damage()
            except CorruptCheckpointError as error:
                yield Damage(self.path, str(error))

    def _require_whole(self, tree: Any, component: str) -> None:
        for path, value in walk(tree, component):
            if isinstance(value, Opaque) and value.name.endswith(SHARDED) and value.state is not None:
                raise UnsupportedFormatError(
                    f"{self.path} holds only one rank's shard of {path}. Save from every rank with relight or DCP, "
                    "or gather the whole tensors first. `relight.load` gives the shard."
                )

    def _read(self, stored: StoredTensor) -> torch.Tensor:
        values = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
        self.fill([Request(stored, Box.whole(stored.shape), values)])
        self.finish()
        return values

    def _count(self, value: Any) -> int | None:
        """A step or an epoch, which people also keep as a float, a NumPy scalar or a tensor."""
        if isinstance(value, StoredTensor) and value.shape in ((), (1,)):
            value = self._read(value).item()
        return int(value) if _is_number(value) and 0 <= value < 1 << 63 and value == int(value) else None


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool | np.timedelta64)


def _without_tensors(value: Any) -> Any:
    return map_tree(lambda leaf: "<tensor>" if is_tensor(leaf) else leaf, plain(value))
