"""`relight convert`: calls `relight.convert`, and words its errors in terms of flags."""

import contextlib
import dataclasses
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from relight._api.convert import Converted, convert
from relight._base.errors import CheckpointError
from relight._cli import memory_listing, terminal, units
from relight._cli.terminal import Exit


def run(source: str, destination: str, options: Mapping[str, Any], as_json: bool) -> Exit:
    source = memory_listing.source_for(source)
    with naming_flags(options), terminal.reading("Converting", None):
        converted = convert(source, destination, **options)
    return report(converted, as_json)


@contextlib.contextmanager
def naming_flags(options: Collection[str]) -> Iterator[None]:
    """Rewords an error from the block, so that it names the flags that stand for these keyword arguments."""
    try:
        yield
    except (CheckpointError, ValueError) as error:
        error.args = (_with_flags(str(error), options),)
        raise


def report(converted: Converted, as_json: bool) -> Exit:
    if as_json:
        terminal.print_json(dataclasses.asdict(converted))
    else:
        terminal.say(f"Wrote {converted.path} ({converted.format}, {units.size(converted.size)}).")
    return Exit.FINE


def renames_of(words: Sequence[str]) -> dict[str, str] | None:
    """Parses the values of `--rename` into the `rename` argument of `relight.convert`."""
    renames = {}
    for word in words:
        new, _, stored = word.partition("=")
        if not new or not stored:
            raise ValueError("--rename takes NEW=STORED, as in --rename model=generator.")
        renames[new] = stored
    return renames or None


def _with_flags(message: str, options: Collection[str]) -> str:
    """Replaces the keyword arguments that a message of the library's names with the flags that stand for them."""
    names = "|".join(options)
    as_advice = rf"(?<![^\s(`])({names})=(?:True\b|(?=[\s.,]|$))"  # as in "Pass overwrite=True" or "Pass step= (...)"
    as_subject = rf"^({names})(?= (?:must|is an option))"  # as in "shard_size must be ..."

    def flag(match: re.Match[str]) -> str:
        keyword = match[1] or match[2]
        return "--" + keyword.replace("_", "-")

    return re.sub(f"{as_advice}|{as_subject}", flag, message)
