"""`relight verify`: reads every byte of some checkpoints, and prints what is damaged."""

from typing import Any, NamedTuple

from relight._api.checkpoint import source_of
from relight._base.errors import CheckpointNotFoundError, CorruptCheckpointError
from relight._cli import terminal, units
from relight._cli.listing import Listed, checkpoints_at
from relight._cli.terminal import Exit
from relight._source.source import Damage


class Verified(NamedTuple):
    """What reading one checkpoint has shown. `--json` prints the fields under these names."""

    path: str
    format: str | None
    checksums: bool | None  # whether all its data has checksums; None if it couldn't be opened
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
    results = _verify_all(checkpoints_at(path))
    if not results:
        raise CheckpointNotFoundError(f"There is no checkpoint at {path}. Check the path.")
    damaged = [result for result in results if result.damage]
    if as_json:
        terminal.print_json({"ok": not damaged, "checkpoints": [_as_json(result) for result in results]})
    else:
        for result in results:
            _show(result)
        if len(results) > 1:
            terminal.say(f"{len(damaged) or 'None'} of {units.counted(len(results), 'checkpoint')} damaged.", "bold")
    return Exit.FOUND if damaged else Exit.FINE


def _verify_all(listed: list[Listed]) -> list[Verified]:
    results = []
    with terminal.reading("Verifying", sum(item.size or 0 for item in listed)):
        for item in listed:
            try:
                results.append(verify(item))
            except CheckpointNotFoundError as error:  # The run is still training, and has pruned this one.
                terminal.complain("warning", str(error))
    return results


def _as_json(result: Verified) -> dict[str, Any]:
    return result._asdict() | {"ok": not result.damage, "damage": [damage._asdict() for damage in result.damage]}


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
        problem = damage.problem
        if damage.file not in problem:
            problem = f"{damage.file}: {problem}"
        terminal.say(problem, bullet="  ")
        for tensor in damage.tensors:
            terminal.say(tensor, bullet="    ")
