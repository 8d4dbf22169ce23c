"""The commands and their options. Each imports its module only when it runs, so that `ls` and `prune` load no torch."""

import contextlib
import os
import signal
import sys
import warnings
from collections.abc import Iterator
from typing import Annotated

import typer
from typer import Argument, Option

from relight._base import VERSION
from relight._base.errors import CheckpointError, CorruptCheckpointError
from relight._cli import terminal
from relight._cli.terminal import Exit

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

Json = Annotated[bool, Option("--json", help="Print JSON.")]
Run = Annotated[str, Argument(metavar="RUN", help="A run's folder or URL.")]
Pattern = Annotated[
    str | None, Argument(metavar="PATTERN", help="Only the paths that contain this, or fit its wildcards.")
]
_ANY_CHECKPOINT = "A checkpoint of any format, or a run for its newest."


@contextlib.contextmanager
def _reporting() -> Iterator[None]:
    """Prints a command's warnings without their source lines, and turns its errors into a message and an exit code.

    Only errors that a user can cause are caught. Any other is a bug, and keeps its traceback.
    """
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: terminal.complain("warning", str(message))
        try:
            try:
                yield
            finally:
                sys.stdout.flush()  # so that a closed pipe is noticed here
        except BrokenPipeError:
            # The reader has gone, as `head` does. Python flushes again as it exits, which must not fail too.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise typer.Exit(128 + signal.SIGPIPE) from None
        except (CheckpointError, OSError, ValueError) as error:
            terminal.complain("error", str(error))
            is_damage = isinstance(error, CorruptCheckpointError)
            raise typer.Exit(Exit.FOUND if is_damage else Exit.UNUSABLE) from None


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"relight {VERSION}")
        raise typer.Exit


@app.callback(epilog="Example: relight ls runs/gpt")
def _relight(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Look into, check and convert PyTorch checkpoints of any format.

    Exit codes: 0 is fine, 1 is damage or a difference, 2 is wrong usage or an unreadable path.
    """


@app.command(epilog="Example: relight ls runs/gpt")
def ls(run: Run, as_json: Json = False) -> None:
    """List a run's checkpoints, oldest first."""
    from relight._cli import ls

    with _reporting():
        raise typer.Exit(ls.run(run, as_json))


@app.command(epilog="Example: relight inspect runs/gpt 'model/*.weight' --stats")
def inspect(
    path: Annotated[str, Argument(metavar="PATH", help=_ANY_CHECKPOINT)],
    pattern: Pattern = None,
    stats: Annotated[bool, Option("--stats", help="Read the tensors, for ranges, norms, NaN and inf.")] = False,
    rank: Annotated[int | None, Option(min=0, metavar="N", help="Whose values to show where ranks differ.")] = None,
    as_json: Json = False,
) -> None:
    """Show what a checkpoint holds."""
    from relight._cli import inspect

    with _reporting():
        raise typer.Exit(inspect.run(path, pattern, stats, rank, as_json))


@app.command(epilog="Example: relight verify s3://bucket/gpt")
def verify(
    path: Annotated[str, Argument(metavar="PATH", help="A checkpoint of any format, or a run for all of them.")],
    as_json: Json = False,
) -> None:
    """Read every byte, and name what is damaged."""
    from relight._cli import verify

    with _reporting():
        raise typer.Exit(verify.run(path, as_json))


@app.command(epilog="Example: relight diff runs/gpt/step-00000500 model.safetensors")
def diff(
    a: Annotated[str, Argument(metavar="A", help=_ANY_CHECKPOINT)],
    b: Annotated[str, Argument(metavar="B", help="Another.")],
    pattern: Pattern = None,
    generators: Annotated[bool, Option("--generators", help="Compare the global generators too.")] = False,
    as_json: Json = False,
) -> None:
    """Show what was added, removed and changed from A to B."""
    from relight._cli import diff

    with _reporting():
        raise typer.Exit(diff.run(a, b, pattern, generators, as_json))


@app.command(epilog="Example: relight prune runs/gpt --keep 3 --best loss --dry-run")
def prune(
    run: Run,
    keep: Annotated[int | None, Option(min=1, metavar="N", help="Keep the last N.")] = None,
    best: Annotated[
        list[str] | None,
        Option(metavar="METRIC", help="Keep the lowest in a metric. acc:max is the highest, and acc:max:3 three."),
    ] = None,
    every: Annotated[list[int] | None, Option(min=1, metavar="STEPS", help="Keep each multiple of STEPS.")] = None,
    set_aside: Annotated[bool, Option("--set-aside", help="Delete what resumes have passed over.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Say what would go, and change nothing.")] = False,
    as_json: Json = False,
) -> None:
    """Delete the checkpoints that no policy wants, and debris.

    The newest always stays. Without --set-aside, so do corrupt ones and those that a roll-back left behind.
    """
    from relight._cli import prune

    with _reporting():
        request = prune.PruneRequest(prune.policies_of(keep, best or (), every or ()), set_aside)
        raise typer.Exit(prune.run(run, request, dry_run, as_json))


@app.command(epilog="Example: relight convert runs/gpt model.safetensors --to safetensors")
def convert(
    source: Annotated[str, Argument(metavar="SOURCE", help=_ANY_CHECKPOINT)],
    destination: Annotated[str, Argument(metavar="DESTINATION", help="The file or folder to write.")],
    to: Annotated[
        str,
        Option(
            metavar="FORMAT", help="relight, torch, safetensors, dcp, accelerate, timm, fairseq, lightning or trainer."
        ),
    ] = "relight",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a checkpoint that is there.")] = False,
    component: Annotated[str | None, Option(metavar="NAME", help="Write only this component.")] = None,
    rename: Annotated[list[str] | None, Option(metavar="NEW=STORED", help="Give a component another name.")] = None,
    prefix: Annotated[str | None, Option(metavar="TEXT", help="Put this before each of the model's keys.")] = None,
    dtype: Annotated[str | None, Option(metavar="NAME", help="Cast the model's weights, as to bfloat16.")] = None,
    step: Annotated[int | None, Option(min=0, metavar="N", help="Instead of the source's step.")] = None,
    epoch: Annotated[int | None, Option(min=0, metavar="N", help="Instead of the source's epoch.")] = None,
    compress: Annotated[bool, Option("--compress", help="For relight: compress without loss.")] = False,
    shard_size: Annotated[str | None, Option(metavar="SIZE", help="For safetensors: such as 5GB.")] = None,
    optimizer_keys: Annotated[str | None, Option(metavar="KIND", help="For torch and dcp: names or positions.")] = None,
    arch: Annotated[str | None, Option(metavar="NAME", help="For timm: the architecture.")] = None,
    criterion_name: Annotated[str | None, Option(metavar="NAME", help="For fairseq: the criterion's class.")] = None,
    optimizer_name: Annotated[str | None, Option(metavar="NAME", help="For fairseq: the optimizer's class.")] = None,
    as_json: Json = False,
) -> None:
    """Write a checkpoint in another format."""
    from relight._cli import convert

    with _reporting():
        options = {
            "to": to,
            "overwrite": overwrite,
            "component": component,
            "rename": convert.renames_of(rename or ()),
            "prefix": prefix,
            "dtype": dtype,
            "step": step,
            "epoch": epoch,
            "compress": compress,
            "shard_size": shard_size,
            "optimizer_keys": optimizer_keys,
            "arch": arch,
            "criterion_name": criterion_name,
            "optimizer_name": optimizer_name,
        }
        raise typer.Exit(convert.run(source, destination, options, as_json))


@app.command(epilog="Example: relight average runs/gpt gpt-mean --last 5")
def average(
    paths: Annotated[
        list[str], Argument(metavar="SOURCE... OUT", help="A run, or several checkpoints; and the folder to write.")
    ],
    last: Annotated[int | None, Option(min=1, metavar="N", help="Take the run's last N checkpoints.")] = None,
    best: Annotated[
        str | None, Option(metavar="METRIC", help="Take the run's best, as in loss:min:5 or acc:max:3.")
    ] = None,
    component: Annotated[str, Option(metavar="NAME", help="The component to average.")] = "model",
    as_json: Json = False,
) -> None:
    """Write the mean of several checkpoints' weights."""
    from relight._cli import average

    with _reporting():
        raise typer.Exit(average.run(paths, last, best, component, as_json))


@app.command(
    epilog="Example: relight check --at 30 --steps 50 -- python train.py",
    options_metavar="[OPTIONS] --",
    context_settings={"allow_interspersed_args": False},
)
def check(
    command: Annotated[list[str], Argument(metavar="COMMAND", help="What starts the training, as it is.")],
    at: Annotated[
        int | None, Option(min=1, metavar="N", help="The step to stop at. By default 7, or about half of M.")
    ] = None,
    steps: Annotated[
        int | None, Option(min=2, metavar="M", help="The step to compare up to. By default 20, or twice N.")
    ] = None,
    ignore: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="Paths in the state that are meant to differ.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Find out whether a training script resumes exactly.

    The command is started three times: for an unbroken run, for one that is killed at step N, and to resume that one.
    Its checkpoints go to a temporary folder.
    """
    from relight._cli.check import command as checking

    with _reporting():
        raise typer.Exit(checking.run(command, at, steps, ignore or (), as_json))
