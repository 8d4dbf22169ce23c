"""`relight convert`."""

import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from relight._api.convert import convert
from relight._base.errors import CheckpointError
from relight._cli import terminal, units
from relight._cli.terminal import Exit


def run(source: str, destination: str, options: Mapping[str, Any], as_json: bool) -> Exit:
    try:
        with terminal.reading("Converting", None):
            converted = convert(source, destination, **options)
    except (CheckpointError, ValueError) as error:
        error.args = (_with_flags(str(error), options),)
        raise
    if as_json:
        terminal.print_json(dataclasses.asdict(converted))
    else:
        terminal.say(f"Wrote {converted.path} ({converted.format}, {units.size(converted.size)}).")
    return Exit.FINE


def renames_of(words: Sequence[str]) -> dict[str, str] | None:
    pairs = [word.partition("=") for word in words]
    if not all(map(all, pairs)):
        raise ValueError("--rename takes NEW=STORED, as in --rename model=generator.")
    return {new: stored for new, _, stored in pairs} or None


def _with_flags(message: str, options: Collection[str]) -> str:
    """The library's advice is in terms of its keywords."""
    names = "|".join(options)
    keyword = rf"(?<![^\s(`])({names})=(?:True\b|(?=[\s.,]|$))|^({names})(?= (?:must|is an option))"
    return re.sub(keyword, lambda match: "--" + (match[1] or match[2]).replace("_", "-"), message)
