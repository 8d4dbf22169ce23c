"""Ways to run the command line, and to start a script without paying for an import of torch each time."""

import json
import multiprocessing
import os
import runpy
import sys
import traceback
import warnings

from typer.testing import CliRunner

from relight import CheckpointWarning
from relight._cli.app import app

COMMAND = [sys.executable, "-m", "relight"]


def relight_says(*words, code=0):
    """Runs a command in this process, and returns both of its streams as one text."""
    return _invoke(words, code).output


def relight_json(command, *words, code=0):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(_invoke((command, "--json", *words), code).stdout, parse_constant=refuse)


def _invoke(words, code):
    # A command prints our warnings, so here they are part of its output and no error.
    with warnings.catch_warnings(action="default", category=CheckpointWarning):
        result = CliRunner().invoke(app, list(map(str, words)), prog_name="relight", catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


class Forked:
    """Stands in for the `Popen` of `python SCRIPT ...`. It is a real process, forked from the server of `ranks`."""

    def __init__(self, command, *, env, stdout, **_):
        context = multiprocessing.get_context("forkserver")
        self._process = context.Process(target=_run_script, args=(command[1:], env, os.getcwd(), stdout.name))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self):
        self._process.join()


def _run_script(words, environment, folder, output):
    import numpy as np
    import torch

    os.setsid()
    os.chdir(folder)
    os.environ.update(environment)
    with open(output, "ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    multiprocessing.set_start_method("fork", force=True)
    torch.seed()  # as in a new process
    np.random.seed()
    sys.argv = words
    try:
        runpy.run_path(words[0], run_name="__main__")
    except Exception:
        traceback.print_exc()
        sys.exit(1)
