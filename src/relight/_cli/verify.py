"""`relight verify`."""

from typing import NamedTuple

from relight._api.checkpoint import source_of
from relight._base.errors import CheckpointNotFoundError, CorruptCheckpointError
from relight._cli import terminal, units
from relight._cli.listing import Listed, checkpoints_at
from relight._cli.terminal import Exit
from relight._source.source import Damage


class Verified(NamedTuple):
    path: str
    format: str | None
    checksums: bool | None  # None if it couldn't be opened
    damage: list[Damage]


def verify(item: Listed) -> Verified:
    if item.found is None:
        return Verified(item.path, item.format, None, [Damage(item.path, item.problem or "")])
    damage: list[Damage] = []
    checksums = None
    try:
        source = source_of(item.found)
        checksums = source.checksums
        damage.extend(source.damage())
    except CorruptCheckpointError as error:
        damage.append(Damage(item.path, str(error)))
    return Verified(item.path, item.format, checksums, damage)


def run(path: str, as_json: bool) -> Exit:
    listed, results = checkpoints_at(path), []
    with terminal.reading("Verifying", sum(item.size or 0 for item in listed)):
        for item in listed:
            try:
                results.append(verify(item))
            except CheckpointNotFoundError as error:  # the run is being written, and has moved on
                terminal.complain("warning", str(error))
    if not results:
        raise CheckpointNotFoundError(f"There is no checkpoint at {path}. Check the path.")
    damaged = sum(bool(result.damage) for result in results)
    if as_json:
        checkpoints = [r._asdict() | {"ok": not r.damage, "damage": [d._asdict() for d in r.damage]} for r in results]
        terminal.print_json({"ok": not damaged, "checkpoints": checkpoints})
    else:
        for result in results:
            _show(result)
        if len(results) > 1:
            terminal.say(f"{damaged or 'None'} of {units.counted(len(results), 'checkpoint')} damaged.", "bold")
    return Exit.FOUND if damaged else Exit.FINE


def _show(result: Verified) -> None:
    if result.damage:
        terminal.say(result.path, "red", bullet="damaged  ")
    elif result.checksums:
        terminal.say(result.path, "green", bullet="ok       ")
    else:
        terminal.say(result.path, "yellow", bullet="readable ")
        terminal.say(
            f"This {result.format} checkpoint has no checksums for some or all of its data. Its structure is whole, "
            "but a changed value would go unnoticed.",
            bullet="  ",
        )
    for damage in result.damage:
        terminal.say(damage.problem if damage.file in damage.problem else f"{damage.file}: {damage.problem}", "", "  ")
        for tensor in damage.tensors:
            terminal.say(tensor, bullet="    ")
