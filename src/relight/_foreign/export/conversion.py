"""One conversion: what the source holds, what the user asked for, and what has to be reported."""

import argparse
import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal, NamedTuple, NoReturn

import msgspec
import numpy as np
import torch

from relight._base.errors import UnsupportedFormatError
from relight._base.text import shorten
from relight._base.tree import Node, PerRank, children, walk
from relight._foreign.component_names import is_optimizer_state, is_state_dict, numbered, with_keys
from relight._foreign.export.optimizers import with_names
from relight._foreign.export.pickler import beyond_weights_only
from relight._foreign.export.plain_data import as_plain_data, losses
from relight._foreign.tools import lightning
from relight._source.metadata import Origin
from relight._source.publications import Publication
from relight._source.source import Source
from relight._source.stored_tensors import StoredTensor
from relight._state.adapters.flat_optimizer import unflattened
from relight._state.stored_state import find_in
from relight._torch.wrappers import Stages

# What to pass for `step=` and `epoch=`, as a message explains it.
STEP = "the number of finished updates"
EPOCH = "the 0-based epoch in which to resume"

# The components in which each tool keeps its counters and settings. They aren't copied to another tool's format,
# which gets what they mean instead: the step, the epoch and the config.
_BOOKKEEPING = {
    "lightning": {lightning.VERSION_KEY, "epoch", "global_step", "hyper_parameters", "hparams_name"},
    "timm": {"version", "epoch", "step_count_global", "args", "hparams", "metric", "metrics"},
    "fairseq": {"args", "cfg"},
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConversionOptions:
    """The arguments of `relight.convert` that writers need, and some facts about the destination."""

    component: str | None = None
    rename: Mapping[str, str] | None = None
    dtype: torch.dtype | None = None  # to which the source's weights have been cast
    prefix: str | None = None
    step: int | None = None
    epoch: int | None = None
    shard_size: int | None = None
    optimizer_keys: Literal["names", "positions"] | None = None
    arch: str | None = None
    criterion_name: str | None = None
    optimizer_name: str | None = None
    as_folder: bool = False  # whether the destination is a folder, or ends with a slash
    new_name: str | None = None  # the last part of the destination's path, if nothing is there yet
    existing: Collection[str] = ()  # the names of what the destination already holds


class Required(NamedTuple):
    """A value that a format can't do without."""

    value: object  # None if neither the source nor the user has given it
    meaning: str  # tells the user what to pass for it


class Conversion:
    """Hands a source's components to a writer, and keeps track of what the output won't hold.

    A writer takes the components that its format has a place for, and calls `report_left_out` at the end. The
    tensors in what it takes stay unread.

    Attributes:
        source: The checkpoint that is being converted.
        to: The name of the format to write.
        options: What the user asked for.
        origin: The format in which the state was first written, and the keys that it had there.
        is_returning: Whether the state is going back to the format that it first came from.
        step: The step to record, or None if it isn't known.
        epoch: The epoch to record, or None if it isn't known.
        parts: The components that haven't been taken yet, under their new names.
        side_files: The files to keep beside the state, each as its bytes or as a vector of bytes in the source.
        publications: How the library of each model would save it, under the names that `parts` has.
        notes: What to tell the user about whatever was changed or left out.
    """

    def __init__(self, source: Source, to: str, options: ConversionOptions) -> None:
        self.source = source
        self.to = to
        self.options = options
        self.origin = _after_renaming(source.origin() or Origin("relight"), options.rename or {})
        self.is_returning = self.origin.format == to
        self.notes = list(source.notes)
        self.step = self._counter("step")
        self.epoch = self._counter("epoch")
        new_names = {stored: name for name, stored in (options.rename or {}).items()}
        self.parts = self._chosen_components(new_names)
        self.publications = self._chosen_publications(new_names)
        self.side_files = self._chosen_side_files()
        if options.component is not None:
            self._leave_pipeline()
        if self.is_returning or {to, self.origin.format} == {"torch", "dcp"}:
            self._restore_spellings()
        if options.prefix:
            self._add_prefix(options.prefix)

    def note(self, text: str, names: Iterable[str]) -> None:
        """Adds a note of `text` followed by `names`, unless there are no names."""
        distinct = dict.fromkeys(names)
        if distinct:
            self.notes.append(f"{text}: {shorten(distinct)}.")

    def require(self, **required: Required) -> None:
        """Refuses the conversion if any value is None. Each keyword names the option that would supply its value."""
        absent = {option: meaning for option, (value, meaning) in required.items() if value is None}
        if absent:
            self._ask_for(**absent)

    def take(self, name: str) -> Any:
        """Removes a component and returns it as plain data, noting what that loses. It is None if it is absent."""
        tree = self.parts.pop(name, None)
        for text, paths in losses(tree, name).items():
            self.note(text, paths)
        goes_by_name = self.options.optimizer_keys == "names" or (self.to == "dcp" and not self.options.optimizer_keys)
        if not goes_by_name and self._is_optimizer_of_stages(tree):
            text = "In the order of the pipeline stages, which may not be the model's, so match it by its param_names"
            self.note(text, [name])
            return with_names(as_plain_data(tree, self.source))
        return as_plain_data(tree, self.source)

    def take_series(self, role: str) -> list[Any]:
        """Takes the numbered components of one role, such as `optimizer`, `optimizer_1` and so on."""
        self.assign_role(role)
        series: list[Any] = []
        while numbered(role, len(series)) in self.parts:
            series.append(self.take(numbered(role, len(series))))
        return series

    def take_model(self) -> dict[Any, Any]:
        """Takes the model's state dict, and refuses the conversion if it can't tell which component that is."""
        self.assign_role("model")
        model = self.take("model")
        if not isinstance(model, dict):
            names = list(self.source.components)
            self._ask_for(rename=f'as {{"model": NAME}}, to say which of {names} is the model')
        return model

    def take_rest(self, reserved: Collection[str], allowed: tuple[type, ...] = (object,)) -> dict[str, Any]:
        """Takes all remaining components, and returns those that a tool's file can carry beside the tool's own keys.

        Args:
            reserved: The keys that mean something to the tool.
            allowed: The types that the tool's loader accepts beyond those of `weights_only=True`.
        """
        rest = {name: self.take(name) for name in list(self.parts)}
        if self.is_returning:
            return rest
        unfit = [name for name, tree in rest.items() if name in reserved or beyond_weights_only(tree, name, allowed)]
        self.note(f"Left out, since {self.to} would misread or refuse them", unfit)
        rest = {name: tree for name, tree in rest.items() if name not in unfit}
        self.note(f"Kept in the file, but {self.to} doesn't resume from them", rest)
        return rest

    def assign_role(self, role: str) -> None:
        """Renames the only component that looks like a model, an optimizer, a scheduler or a scaler to `role`.

        It does nothing if a component has that name or none looks the part, and refuses the conversion if several do.
        """
        if role in self.parts:
            return
        candidates = [name for name, tree in self.parts.items() if _fits_role(role, name, tree)]
        if len(candidates) > 1:
            example = {numbered(role, index): name for index, name in enumerate(candidates)}
            self._ask_for(rename=f"to say which {role} is which, such as {example}")
        self.parts = {role if name in candidates else name: tree for name, tree in self.parts.items()}
        self.publications = {role if name in candidates else name: one for name, one in self.publications.items()}

    def drop_restated(self, *names: str) -> None:
        """Forgets components, such as a bare `epoch`, that only say what the writer has stored in its own way."""
        for name in names:
            if isinstance(self.parts.get(name), int | str):
                del self.parts[name]

    def side_file_bytes(self, name: str) -> bytes:
        content = self.side_files[name]
        return content if isinstance(content, bytes) else self.source.read_bytes(content)

    def settings(self) -> dict[str, Any] | None:
        """Returns the config in a form that loads with `weights_only=True`, or None if it is no dict of names."""
        config = _simplified(as_plain_data(self.source.config, self.source))
        if isinstance(config, dict) and all(type(key) is str for key in config):
            return config
        return None

    def report_left_out(self, held: Collection[str] = (), advice: str = "") -> None:
        """Notes the components that weren't taken, and what else the source records that the output won't.

        Args:
            held: What the output does record, out of "step", "epoch", "metrics", "config", "history" and "generators".
            advice: Goes into the note about the components.
        """
        source = self.source
        is_in_source = {
            "step": self.step is not None,
            "epoch": self.epoch is not None,
            "metrics": bool(source.metrics),
            "config": source.config is not None,
            "history": bool(source.history),
            "generators": "generators" not in held and bool(source.generators(0)),
            "gradients": bool(source.gradients(None)),
        }
        self.note(f"Left out, since {self.to} has no place for them{advice}", self.parts)
        if self.options.component is None:
            accounted_for = {*held, *self.parts}
            lost = [name for name, exists in is_in_source.items() if exists and name not in accounted_for]
            self.note(f"The {self.to} format doesn't record these facts of the run", lost)

    def check_weights_only(self, tree: Any, path: str = "", allowed: tuple[type, ...] = ()) -> None:
        """Notes the values in `tree` that `torch.load(weights_only=True)` refuses, apart from the `allowed` types."""
        self.note("It loads only with weights_only=False, because of", beyond_weights_only(tree, path, allowed))

    def _is_optimizer_of_stages(self, tree: Any) -> bool:
        """Whether `tree` is joined from the optimizers of ranks that each had several parts of the model."""
        if not isinstance(tree, Node) or tree.kind != "optimizer" or (self.source.world_size or 1) == 1:
            return False
        model = find_in(self.source, str(tree.info.get("module")), None)
        return isinstance(model, Node) and model.name == Stages.__qualname__

    def _ask_for(self, **options: str) -> NoReturn:
        """Refuses the conversion. Each keyword is an option that is needed, and its value says what to pass for it."""
        wanted = " and ".join(f"{name}= ({meaning})" for name, meaning in options.items())
        raise UnsupportedFormatError(
            f"The {self.to} format needs what {self.source.path} doesn't record, so nothing was written. Pass {wanted}."
        )

    def _counter(self, name: Literal["step", "epoch"]) -> int | None:
        """Finds the step or the epoch in the options, or else in the source's labels, or else among its components."""
        candidates = [getattr(self.options, name), getattr(self.source, name)]
        # A tool's own component of that name may count differently, as timm's epoch does.
        if name in self.source.components and self.origin.format not in _BOOKKEEPING:
            candidates.append(self.source.tree(name))
        for count in candidates:
            if type(count) is int and count >= 0:
                return count
        return None

    def _chosen_components(self, new_names: Mapping[str, str]) -> dict[str, Any]:
        """Returns the trees of the components to convert, under their new names."""
        source = self.source
        component = self.options.component
        for name in (*new_names, component):
            if name is not None and name not in source.components:
                raise ValueError(f"{source.path} has no component {name!r}; it has {', '.join(source.components)}")
        for name in new_names.values():
            if name in source.components and name not in new_names:
                raise ValueError(f"{source.path} has a component {name!r} already; rename that one too")

        if component:
            chosen = [component]
        elif self.is_returning or self.to == "relight":
            chosen = list(source.components)
        else:
            bookkeeping = _BOOKKEEPING.get(self.origin.format, ())
            chosen = [name for name in source.components if name in new_names or name not in bookkeeping]
        return {new_names.get(name, name): source.tree(name) for name in chosen}

    def _chosen_publications(self, new_names: Mapping[str, str]) -> dict[str, Publication]:
        renamed = {new_names.get(name, name): one for name, one in self.source.publications().items()}
        return {name: publication for name, publication in renamed.items() if name in self.parts}

    def _chosen_side_files(self) -> dict[str, bytes | StoredTensor]:
        stored = self.source.side_files()
        if self.options.component is None:
            for reason, names in stored.passed_over.items():
                self.note(f"Left in the source's folder, since {reason}", names)
        return dict(stored.contents)

    def _leave_pipeline(self) -> None:
        """Makes a part that is converted without its pipeline the top level, with only the files of its own folder."""
        for name, publication in self.publications.items():
            if publication.folder:
                folder = f"{publication.folder}/"
                inside = [path for path in self.side_files if path.startswith(folder)]
                self.side_files = {path.removeprefix(folder): self.side_files[path] for path in inside}
                self.publications[name] = msgspec.structs.replace(publication, folder=None)

    def _restore_spellings(self) -> None:
        """Gives keys back their wrappers' names, such as "module.": a script that saved a wrapped model loads one."""
        for name, keys in self.origin.spellings.items():
            tree = self.parts.get(name)
            if isinstance(tree, dict) and len(tree) == len(keys):
                self.parts[name] = with_keys(tree, keys)

    def _add_prefix(self, prefix: str) -> None:
        self.assign_role("model")
        model = self.parts.get("model")
        state = model.state if isinstance(model, Node) else model
        if not isinstance(state, dict):
            raise ValueError(f"{self.source.path} has no component 'model' to put prefix= on. Pass rename= as well")
        state = with_keys(state, [f"{prefix}{key}" for key in state])
        # A state dict keeps each module's version under the module's path, which is "" for the model itself.
        versions = getattr(state, "_metadata", None)
        if versions:
            state._metadata = {f"{prefix}{path}".removesuffix("."): entry for path, entry in versions.items()}
        if isinstance(model, Node):
            self.parts["model"] = dataclasses.replace(model, state=state)
        else:
            self.parts["model"] = state


def _after_renaming(origin: Origin, rename: Mapping[str, str]) -> Origin:
    """Drops the spellings of each name that now means another component, which mustn't get the old one's keys."""
    kept = {name: keys for name, keys in origin.spellings.items() if rename.get(name, name) == name}
    return msgspec.structs.replace(origin, spellings=kept)


def _simplified(value: Any) -> Any:
    """Turns namespaces into dicts, NumPy's values into Python's, and all else that `weights_only` refuses into text."""
    if isinstance(value, dict | argparse.Namespace):
        return {_simplified(key): _simplified(child) for key, child in children(value)}
    if type(value) in (list, tuple):
        return type(value)(map(_simplified, value))
    if isinstance(value, np.generic | np.ndarray):
        return _simplified(value.tolist())
    if beyond_weights_only(value, ""):
        return str(value)
    return value


def _fits_role(role: str, name: str, tree: Any) -> bool:
    """Whether a component could be the run's "model", "optimizer", "scheduler", "scaler" or "loader"."""
    if isinstance(tree, PerRank):
        tree = tree.first
    if role == "scaler":
        return isinstance(tree, Node) and tree.name.endswith("GradScaler")
    if name.startswith("custom_"):  # It is one of Accelerate's registered objects, and stays one.
        return False
    if role == "model":
        return name not in ("ema", "criterion") and _is_module_with_weights(tree)
    if isinstance(tree, Node):
        return tree.kind == role
    return role == "optimizer" and is_optimizer_state(unflattened(tree))


def _is_module_with_weights(tree: Any) -> bool:
    is_module = tree.kind == "module" if isinstance(tree, Node) else is_state_dict(unflattened(tree))
    return is_module and any(isinstance(value, StoredTensor) for _, value in walk(tree))
