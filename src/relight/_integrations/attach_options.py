"""Checks the options of `attach`, which are those of the `Checkpointer` that a framework has no setting for."""

import difflib
from collections.abc import Mapping

OPTIONS = (
    "background",
    "overlap",
    "incremental",
    "compress",
    "mirror",
    "memory",
    "copies",
    "timeout",
    "on_commit",
    "storage_options",
)
_DECIDED_BY_THE_FRAMEWORK = {
    "directory": "where to save",
    "every": "when to save",
    "keep": "how many checkpoints to keep",
}


def check_options(options: Mapping[str, object], framework: str, refused: Mapping[str, str] | None = None) -> None:
    """Raises `TypeError` for an option that `attach` doesn't have, and `ValueError` for one that it can't honour.

    Args:
        framework: Its name, for messages.
        refused: For each option that this framework can't honour, a sentence that says why, and what to do.
    """
    refused = refused or {}
    for name in options:
        if name in refused:
            raise ValueError(f"attach can't honour {name}= with {framework}. {refused[name]}")
        if name not in OPTIONS:
            usable = [option for option in OPTIONS if option not in refused]
            raise TypeError(f"attach has no option {name!r}. {_advice(name, framework, usable)}")
    if options.get("overlap") and not options.get("background", True):
        raise ValueError("overlap=True copies in the background, so it can't go with background=False")
    on_commit = options.get("on_commit")
    if not (on_commit is None or callable(on_commit)):
        raise TypeError(f"on_commit must be a function, not {on_commit!r}")


def _advice(name: str, framework: str, usable: list[str]) -> str:
    if name in _DECIDED_BY_THE_FRAMEWORK:
        return f"{framework}'s own settings say {_DECIDED_BY_THE_FRAMEWORK[name]}."
    if similar := difflib.get_close_matches(name, usable, n=1):
        return f"Did you mean {similar[0]!r}?"
    return f"With {framework}, it takes {', '.join(usable)}."
