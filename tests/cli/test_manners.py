"""What every command has in common."""

import contextlib
import os
import pty
import re
import subprocess
import sys

import pytest
import torch
from support.commands import COMMAND, relight_says

import relight

HOSTILE = "[bold red]x[/]\x1b]0;title\x07\x9b2J\u202e"


def on_terminal(*words):
    ours, theirs = pty.openpty()
    environment = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
    environment |= {"TERM": "xterm", "COLUMNS": "80"}
    with subprocess.Popen([*COMMAND, *map(str, words)], stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        output = b""
        with contextlib.suppress(OSError):  # how Linux says that the other end has closed
            while data := os.read(ours, 1 << 16):
                output += data
    os.close(ours)
    return output.decode()


@pytest.mark.parametrize("command", ["ls", "inspect", "verify", "diff", "prune", "convert", "average", "check"])
def test_help_has_an_example(command):
    text = relight_says(command, "--help")
    assert f"Example: relight {command}" in text and "json" in text


def test_version():
    assert relight_says("--version") == f"relight {relight.__version__}\n"


@pytest.mark.parametrize("words", ["ls X", "inspect X", "verify X", "diff X X", "prune X --keep 1", "convert X out"])
@pytest.mark.parametrize("path", ["absent", "page.html", "", "ftp://host/run", "n" * 300])
def test_an_unreadable_path_is_exit_2_and_changes_nothing(tmp_path, monkeypatch, words, path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.html").write_text("<html>Sign in to download this file</html>")
    assert relight_says(*(path if word == "X" else word for word in words.split()), code=2).startswith("error: ")
    assert os.listdir() == ["page.html"]


def test_names_are_printed_as_text(tmp_path):
    run = tmp_path / HOSTILE.replace("/", "")
    state = {"d": {HOSTILE: torch.ones(2), "text": HOSTILE}}
    with relight.Checkpointer(run, state, config={HOSTILE: HOSTILE}) as checkpointer:
        checkpointer.save(1, metrics={HOSTILE: 1})
        state["d"][HOSTILE] += 1
        checkpointer.save(2)
    texts = [relight_says("ls", run), relight_says("inspect", run, "--stats")]
    texts.append(relight_says("diff", run, run / "step-00000001", code=1))
    texts.append(relight_says("prune", run, "--best", "absent", code=2))
    next(run.glob("*2/d-*")).unlink()
    texts.append(relight_says("verify", run, code=1))
    assert all(r"[bold red]x[/]\x1b]0;title\x07" in text for text in texts)
    (run / "step-00000002/checkpoint.json").write_text("{}")
    texts.append(relight_says("inspect", run))
    assert "warning: " in texts[-1]
    texts += [relight_says("ls", run, "--json", code=1), relight_says("prune", run, "--keep", 1)]
    assert all(text.replace("\n", "").isprintable() for text in texts)


def test_ls_and_prune_import_no_torch(make_run):
    run = make_run({1: 1.0, 2: 1.0})
    for words in (["ls", run], ["prune", run, "--keep", "1"]):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", *COMMAND[1:], *words], capture_output=True, text=True
        )
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert done.returncode == 0 and "typer" in imported and not {"torch", "numpy"} & imported


def test_average_draws_a_bar_that_advances_only_on_a_terminal(make_run, tmp_path):
    words = ["average", make_run({1: 1.0, 2: 1.0}), "--last", 2, "--component", "weights"]
    assert re.search(r"Averaging.*[1-9][\d.,]*/\? ", on_terminal(*words, tmp_path / "shown"))
    assert "Averaging" not in relight_says(*words, tmp_path / "piped")


def test_a_closed_pipe_gives_no_traceback(make_run):
    with subprocess.Popen([*COMMAND, "ls", make_run({1: 1.0})], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as ls:
        ls.stdout.close()
        assert (ls.stderr.read(), ls.wait()) == (b"", 141)


def test_a_terminal_gets_a_progress_bar_and_80_columns_and_a_pipe_neither(tmp_path):
    name = "encoder.layers.11.self_attention.query_key_value.lora_B.default.weight"
    relight.save({"model": {name: torch.randn(30, 20), "bias": torch.randn(3)}}, tmp_path / "c")
    output = on_terminal("inspect", tmp_path / "c", "--stats")
    assert "Reading" in output
    lines = re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", output[output.index(str(tmp_path)) :]).splitlines()[1:]
    assert max(map(len, lines)) <= 80 and any(name in line for line in lines)
    piped = relight_says("inspect", tmp_path / "c", "--stats")
    assert "Reading" not in piped and "\x1b" not in piped
