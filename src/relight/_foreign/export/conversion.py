"""One conversion: what the source holds, what the user asked for, and what has to be reported."""

import argparse
import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal, NoReturn

import numpy as np

from relight._base.errors import UnsupportedFormatError
from relight._base.tree import Node, PerRank, children, walk
from relight._foreign.component_names import is_optimizer_state, is_state_dict, numbered, with_keys
from relight._foreign.export.pickler import beyond_weights_only
from relight._foreign.export.plain_data import losses, lower
from relight._foreign.tools import lightning
from relight._source.metadata import Origin
from relight._source.source import Source
from relight._source.stored_tensors import StoredTensor
from relight._state.adapters.flat_optimizer import unflattened

STEP, EPOCH = "the number of finished updates", "the 0-based epoch in which to resume"
_SHOWN = 8
# What a tool keeps beside its state. Other formats get their meaning, as the step, the epoch and the config.
_BOOKKEEPING = {
    "lightning": {lightning.VERSION_KEY, "epoch", "global_step", "hyper_parameters", "hparams_name"},
    "timm": {"version", "epoch", "step_count_global", "args", "hparams", "metric", "metrics"},
    "fairseq": {"args", "cfg"},
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConversionOptions:
    """See `convert`."""

    component: str | None = None
    rename: Mapping[str, str] | None = None
    prefix: str | None = None
    step: int | None = None
    epoch: int | None = None
    shard_size: int | None = None
    optimizer_keys: Literal["names", "positions"] | None = None
    arch: str | None = None
    criterion_name: str | None = None
    optimizer_name: str | None = None
    as_folder: bool = False  # the destination is one, or is spelled as one
    existing: Collection[str] = ()  # the names in it


class Conversion:
    """A writer takes the components that its format has a place for, and accounts for the rest."""

    def __init__(self, source: Source, to: str, options: ConversionOptions) -> None:
        self.source, self.to, self.options = source, to, options
        self.origin = _after_renaming(source.origin() or Origin("relight"), options.rename or {})
        self.is_returning = self.origin.format == to  # to the tool that wrote it
        self.notes = list(source.notes)
        self.step, self.epoch = self._count("step"), self._count("epoch")
        self.parts = self._chosen()
        if self.is_returning or {to, self.origin.format} == {"torch", "dcp"}:
            self._respell()
        if options.prefix:
            self._add_prefix(options.prefix)

    def note(self, text: str, names: Iterable[str]) -> None:
        """Reports `text` about `names`, if there are any."""
        if listed := list(dict.fromkeys(names)):
            more = f" and {len(listed) - _SHOWN} more" if len(listed) > _SHOWN else ""
            self.notes.append(f"{text}: {', '.join(listed[:_SHOWN])}{more}.")

    def lacks(self, **options: str) -> NoReturn:
        """Each keyword is an option, and its value says what to pass for it."""
        wanted = " and ".join(f"{name}= ({meaning})" for name, meaning in options.items())
        raise UnsupportedFormatError(
            f"The {self.to} format needs what {self.source.path} doesn't record, so nothing was written. Pass {wanted}."
        )

    def require(self, **known: tuple[Any, str]) -> None:
        if absent := {name: meaning for name, (value, meaning) in known.items() if value is None}:
            self.lacks(**absent)

    def take(self, name: str) -> Any:
        """A component as plain data, or None. It is then accounted for."""
        tree = self.parts.pop(name, None)
        for text, paths in losses(tree, name).items():
            self.note(text, paths)
        return lower(tree, self.source)

    def take_series(self, role: str) -> list[Any]:
        """`optimizer`, `optimizer_1` and so on."""
        self.cast(role)
        series: list[Any] = []
        while numbered(role, len(series)) in self.parts:
            series.append(self.take(numbered(role, len(series))))
        return series

    def take_model(self) -> Any:
        self.cast("model")
        if not isinstance(model := self.take("model"), dict):
            self.lacks(rename=f'as {{"model": NAME}}, to say which of {list(self.source.components)} is the model')
        return model

    def cast(self, role: str) -> None:
        """Gives the name `role` to the only component that can play it."""
        if role in self.parts:
            return
        candidates = [name for name, tree in self.parts.items() if _can_play(role, name, tree)]
        if len(candidates) > 1:
            example = {numbered(role, index): name for index, name in enumerate(candidates)}
            self.lacks(rename=f"to say which {role} is which, such as {example}")
        self.parts = {role if name in candidates else name: tree for name, tree in self.parts.items()}

    def drop_restated(self, *names: str) -> None:
        """Forgets components that only say what the writer has stored in its own way."""
        for name in names:
            if isinstance(self.parts.get(name), int | str):
                del self.parts[name]

    def settings(self) -> dict[str, Any] | None:
        """The config as a dict that passes `weights_only`."""

        def simple(value: Any) -> Any:
            if isinstance(value, dict | argparse.Namespace):
                return {simple(key): simple(child) for key, child in children(value)}
            if type(value) in (list, tuple):
                return type(value)(map(simple, value))
            if isinstance(value, np.generic | np.ndarray):
                return simple(value.tolist())
            return str(value) if beyond_weights_only(value, "") else value

        config = simple(lower(self.source.config, self.source))
        return config if isinstance(config, dict) and all(type(key) is str for key in config) else None

    def take_rest(self, reserved: Collection[str], allowed: tuple[type, ...] = (object,)) -> dict[str, Any]:
        """What a tool's file has room for under other keys. `allowed` is what its loader adds to `weights_only`."""
        rest = {name: self.take(name) for name in list(self.parts)}
        if self.is_returning:
            return rest
        unfit = [name for name, tree in rest.items() if name in reserved or beyond_weights_only(tree, name, allowed)]
        self.note(f"Left out, since {self.to} would misread or refuse them", unfit)
        rest = {name: tree for name, tree in rest.items() if name not in unfit}
        self.note(f"Kept in the file, but {self.to} doesn't resume from them", rest)
        return rest

    def leave(self, *held: str, advice: str = "") -> None:
        """Reports the components that nobody took, and the facts that aren't among those `held`."""
        source = self.source
        facts = {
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
            lost = (fact for fact, exists in facts.items() if exists and fact not in held and fact not in self.parts)
            self.note(f"The {self.to} format doesn't record the run's", lost)

    def check_weights_only(self, tree: Any, path: str = "", allowed: tuple[type, ...] = ()) -> None:
        self.note("It loads only with weights_only=False, because of", beyond_weights_only(tree, path, allowed))

    def _count(self, name: str) -> int | None:
        source = self.source
        in_state = source.tree(name) if name in source.components and self.origin.format not in _BOOKKEEPING else None
        counts = (getattr(self.options, name), getattr(source, name), in_state)
        return next((count for count in counts if type(count) is int and count >= 0), None)

    def _chosen(self) -> dict[str, Any]:
        source, component, rename = self.source, self.options.component, self.options.rename or {}
        for name in (*rename.values(), component):
            if name is not None and name not in source.components:
                raise ValueError(f"{source.path} has no component {name!r}; it has {', '.join(source.components)}")
        names = {stored: name for name, stored in rename.items()}
        if clashes := [name for name in rename if name in source.components and name not in names]:
            raise ValueError(f"{source.path} has a component {clashes[0]!r} already; rename that one too")
        skipped = () if self.is_returning or self.to == "relight" else _BOOKKEEPING.get(self.origin.format, ())
        chosen = [component] if component else [name for name in source.components if name not in skipped]
        return {names.get(name, name): source.tree(name) for name in chosen}

    def _respell(self) -> None:
        """The script that saved a wrapped model loads one."""
        for name, keys in self.origin.spellings.items():
            if isinstance(tree := self.parts.get(name), dict) and len(tree) == len(keys):
                self.parts[name] = with_keys(tree, keys)

    def _add_prefix(self, prefix: str) -> None:
        self.cast("model")
        model = self.parts.get("model")
        state = model.state if isinstance(model, Node) else model
        if not isinstance(state, dict):
            raise ValueError(f"{self.source.path} has no component 'model' to put prefix= on. Pass rename= as well")
        state = with_keys(state, [f"{prefix}{key}" for key in state])
        if versions := getattr(state, "_metadata", None):
            state._metadata = {f"{prefix}{path}".removesuffix("."): entry for path, entry in versions.items()}
        self.parts["model"] = dataclasses.replace(model, state=state) if isinstance(model, Node) else state


def _after_renaming(origin: Origin, rename: Mapping[str, str]) -> Origin:
    """A component that takes another's name mustn't be given the keys that the other had."""
    kept = {name: keys for name, keys in origin.spellings.items() if rename.get(name, name) == name}
    return Origin(origin.format, origin.keys, kept, origin.is_sequence)


def _can_play(role: str, name: str, tree: Any) -> bool:
    tree = tree.first if isinstance(tree, PerRank) else tree
    if role == "model":
        is_module = tree.kind == "module" if isinstance(tree, Node) else is_state_dict(unflattened(tree))
        has_weights = is_module and any(isinstance(value, StoredTensor) for _, value in walk(tree))
        return has_weights and name not in ("ema", "criterion") and not name.startswith("custom_")
    if not isinstance(tree, Node):
        return role == "optimizer" and is_optimizer_state(unflattened(tree)) and not name.startswith("custom_")
    return (
        tree.name.endswith("GradScaler") if role == "scaler" else tree.kind == role and not name.startswith("custom_")
    )
