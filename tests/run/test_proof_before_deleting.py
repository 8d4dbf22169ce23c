"""Links, half-copied runs, outages and changes by hand never cost a checkpoint."""

import codecs
import json
import os
import shutil
import signal

import pytest
import torch
from support.folders import data_file, listing, stamped_run, stamps, step_folder, steps

import relight
from relight import Best, Checkpointer

BEST = [1, Best("loss")]


def new_state():
    return {"w": torch.zeros(100)}


def test_nothing_is_deleted_or_written_through_a_link_to_a_step(tmp_path):
    stamped_run(tmp_path / "archive", [5])
    (step_folder(tmp_path / "archive", 5) / "w-0123456789ab-0-0.safetensors").write_text("looks like debris")
    before = listing(tmp_path / "archive")
    (tmp_path / "real").mkdir()
    (tmp_path / "run").symlink_to("real")
    step_folder(tmp_path / "run", 5).symlink_to(step_folder(tmp_path / "archive", 5))
    with Checkpointer(tmp_path / "run", state := new_state(), keep=1) as checkpointer:
        assert checkpointer.resume().step == 5
        with pytest.raises(relight.RunConflictError, match="link"):
            checkpointer.record(5, {"loss": 1})
        state["w"].fill_(55)
        checkpointer.save(5)
        checkpointer.wait()
        assert stamps(tmp_path / "run") == [5, 55]
        checkpointer.save(6)
    assert listing(tmp_path / "archive") == before
    assert steps(tmp_path / "run") == [5, 6]


@pytest.mark.parametrize("path", ["link", "link/below"])
@pytest.mark.parametrize("role", ["directory", "mirror"])
def test_a_place_behind_a_dangling_link_is_not_a_new_run(tmp_path, role, path):
    (tmp_path / "link").symlink_to("unmounted")
    places = {"directory": tmp_path / "local", role: tmp_path / path}
    with Checkpointer(state=new_state(), **places) as checkpointer, pytest.raises(relight.StorageError, match="link"):
        checkpointer.resume()
    assert not (tmp_path / "unmounted").exists()


def test_a_run_of_dangling_step_links_is_not_new(tmp_path):
    step_folder(tmp_path, 5).symlink_to("unmounted")
    with pytest.raises(relight.CorruptCheckpointError, match="leads nowhere"):
        stamped_run(tmp_path, [1])


@pytest.mark.parametrize("side", ["local", "mirror"])
def test_step_folders_without_roots_are_left_alone_unless_there_is_only_one(tmp_path, side):
    stamped_run(tmp_path / "original", [1, 2])
    shutil.copytree(tmp_path / "original", tmp_path / side, ignore=shutil.ignore_patterns("checkpoint.json"))
    before = listing(tmp_path / side)
    with Checkpointer(tmp_path / "local", new_state(), mirror=tmp_path / "mirror") as checkpointer:
        with pytest.raises(relight.CorruptCheckpointError, match="looks like a run"):
            checkpointer.resume()
        with pytest.raises(relight.RunConflictError, match="looks like a run"):
            checkpointer.save(9)
    assert listing(tmp_path / side) == before

    shutil.rmtree(step_folder(tmp_path / side, 2))
    with pytest.warns(relight.CheckpointWarning, match="starts afresh"):
        stamped_run(tmp_path / "local", [9], mirror=tmp_path / "mirror")
    assert os.listdir(tmp_path / side) == ["step-00000009"]


def test_a_checkpoint_that_cannot_be_deleted_does_not_stop_the_others(tmp_path, monkeypatch):
    def refuse(path, unlink=os.unlink):
        if "step-00000001" in path:
            raise PermissionError(13, "Permission denied")
        unlink(path)

    stamped_run(tmp_path, [1, 2, 3])
    monkeypatch.setattr(os, "unlink", refuse)
    with pytest.warns(relight.CheckpointWarning, match="step-00000001") as warned:
        stamped_run(tmp_path, [4, 5, 6], keep=1)
    assert (steps(tmp_path), len(warned)) == ([1, 6], 1)


def test_a_checkpoint_that_cannot_be_copied_does_not_stop_the_others_or_fail_the_close(tmp_path):
    stamped_run(tmp_path / "local", [1, 2, 3])
    os.truncate(data_file(step_folder(tmp_path / "local", 2), "w"), 10)
    with pytest.warns(relight.CheckpointWarning, match="step-00000002") as warned:
        stamped_run(tmp_path / "local", [4, 5], mirror=tmp_path / "mirror")
    assert (stamps(tmp_path / "mirror"), len(warned)) == ([1, 3, 4, 5], 1)


def test_a_mirror_that_is_down_does_not_hide_a_preemption(tmp_path):
    (tmp_path / "file").touch()
    checkpointer = Checkpointer(tmp_path / "local", new_state(), mirror=tmp_path / "file" / "mirror")
    with pytest.warns(relight.CheckpointWarning, match="mirror"), pytest.raises(relight.Preempted), checkpointer:
        signal.raise_signal(signal.SIGTERM)
        checkpointer.maybe_save(1)
    assert steps(tmp_path / "local") == [1]


def test_metrics_and_the_best_survive_a_lost_disk(tmp_path):
    local, options = tmp_path / "local", {"mirror": tmp_path / "mirror", "keep": BEST}
    stamped_run(local, {10: 0.3, 20: 0.5}, **options)
    shutil.rmtree(local)
    with Checkpointer(local, new_state(), **options) as checkpointer:
        checkpointer.resume()
        checkpointer.record(10, {"accuracy": 0.9})  # Only the mirror has this step.
        checkpointer.save(20, metrics={"accuracy": 0.1})
        assert checkpointer.best("accuracy", "max").metrics == {"loss": 0.3, "accuracy": 0.9}
    assert relight.open(local).metrics == relight.open(options["mirror"]).metrics == {"loss": 0.5, "accuracy": 0.1}


@pytest.mark.parametrize("away", ["at the roll-back", "afterwards"])
def test_a_roll_back_holds_for_a_mirror_that_was_away(tmp_path, away):
    local, mirror = tmp_path / "local", tmp_path / "mirror"
    options = {"mirror": mirror, "keep": [2, Best("loss")]}
    stamped_run(local, {10: 1.0, 20: 0.1}, **options)
    shutil.rmtree(step_folder(local, 20))

    def go_on(step, is_away, /, **resume):
        with Checkpointer(local, new_state(), **options) as checkpointer:
            if is_away:
                mirror.rename(tmp_path / "away")
                mirror.symlink_to("mirror")
                with pytest.warns(relight.CheckpointWarning, match="without the mirror"):
                    checkpointer.resume(**resume)
                mirror.unlink()
                (tmp_path / "away").rename(mirror)
            else:
                checkpointer.resume(**resume)
            checkpointer.save(step, metrics={"loss": step / 20})
            return checkpointer.best("loss").step

    if away == "at the roll-back":  # The local folder knows that the run had come further than the mirror's step 20.
        stamped_run(local, {30: 0.9}, **options)
    assert go_on(11, away == "at the roll-back", step=10) == 11
    assert [go_on(12, away == "afterwards"), go_on(13, False)] == [11, 11]
    assert {11, 20} <= set(steps(mirror))


def test_a_whole_save_inherits_no_metric_from_a_partial_or_a_set_aside_checkpoint(tmp_path):
    stamped_run(tmp_path, {1: 0.5, 3: 0.1})
    with Checkpointer(tmp_path, new_state()) as checkpointer:
        checkpointer.resume(step=1)
        checkpointer.save(2, metrics={"loss": 0.1}, only=["w"])
        checkpointer.save(2)
        checkpointer.save(3)
    assert [checkpoint.metrics for checkpoint in relight.list_checkpoints(tmp_path)] == [{"loss": 0.5}, {}, {}]


@pytest.mark.parametrize("length", [3, 250])
def test_the_second_best_stays_if_the_best_was_deleted_by_hand(tmp_path, monkeypatch, length):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    keep = [*BEST, lambda checkpoint: checkpoint.step < length]
    with Checkpointer(tmp_path, new_state(), keep=keep, background=False) as checkpointer:
        for step in range(length):
            checkpointer.save(step, metrics={"loss": 1.0 if step else 0.1})
        checkpointer.save(1000, metrics={"loss": 0.2})
        shutil.rmtree(step_folder(tmp_path, 0))
        checkpointer.save(1001, metrics={"loss": 1.0})
        checkpointer.save(1002, metrics={"loss": 1.0})
    assert steps(tmp_path) == [*range(1, length), 1000, 1002]


def test_a_best_that_lacks_bytes_is_no_reason_to_delete_the_second_best(tmp_path):
    stamped_run(tmp_path, {1: 0.1, 2: 0.2})
    os.truncate(data_file(step_folder(tmp_path, 1), "w"), 10)
    stamped_run(tmp_path, {3: 0.3, 4: 0.4}, keep=BEST)
    assert steps(tmp_path) == [1, 2, 4]


def test_a_save_in_a_long_run_reads_no_more_roots_than_in_a_short_one(tmp_path, monkeypatch):
    def counting(path, *arguments, open=os.open):
        opened.append(path)
        return open(path, *arguments)

    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(os, "open", counting)
    counts, opened = [], []
    with Checkpointer(tmp_path, {}, keep=relight.Every(1), background=False) as checkpointer:
        for step in range(400):
            opened = []
            checkpointer.save(step)
            counts.append(sum(path.endswith("checkpoint.json") for path in opened))
    assert sum(counts[380:]) <= 1.3 * sum(counts[80:100])


def test_a_run_that_is_moved_while_live_is_noticed(tmp_path):
    with Checkpointer(tmp_path / "run", new_state(), background=False) as checkpointer:
        checkpointer.save(1)
        (tmp_path / "run").rename(tmp_path / "moved")
        with pytest.raises(relight.StorageError, match="has been moved"):
            checkpointer.save(2)
        assert not (tmp_path / "run").exists()
        (tmp_path / "moved").rename(tmp_path / "run")
        (tmp_path / "run" / ".relight-lock").unlink()  # as a scratch disk's purge would
        checkpointer.save(2)
    assert steps(tmp_path / "run") == [1, 2]


def test_incremental_writes_again_what_has_the_wrong_size(tmp_path):
    with Checkpointer(tmp_path, new_state(), incremental=True, background=False) as checkpointer:
        checkpointer.save(1)
        os.truncate(data_file(step_folder(tmp_path, 1), "w"), 10)
        checkpointer.save(2)
    relight.open(tmp_path).verify()


@pytest.mark.parametrize("in_run", [False, True])
def test_killed_overwrites_of_a_damaged_root_leave_its_files_and_do_not_pile_up(tmp_path, in_run):
    stamped_run(tmp_path, [1, 2])
    folder = step_folder(tmp_path, 2)
    original = data_file(folder, "w")
    (folder / "checkpoint.json").write_text("damaged")
    for _ in range(3):
        if not (child := os.fork()):
            try:
                os.replace = lambda *_: os._exit(0)
                if in_run:
                    with pytest.warns(relight.CheckpointWarning, match="corrupt"):
                        stamped_run(tmp_path, [2], background=False)
                relight.save(new_state(), folder)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
    assert original.exists() and len(list(folder.glob("w-*"))) == 2


def test_desktop_litter_neither_blocks_a_save_nor_is_deleted(tmp_path):
    for name in (".DS_Store", "Thumbs.db", "._checkpoint.json"):
        (tmp_path / name).write_text("litter")
    for _ in range(2):
        relight.save(new_state(), tmp_path)
    assert (tmp_path / ".DS_Store").read_text() == "litter" and relight.open(tmp_path).components == ["w"]


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda data: data.replace(b"\n", b"\r\n"), None),
        (lambda data: codecs.BOM_UTF8 + data, None),
        (lambda data: data.rstrip(), "one newline"),
        (lambda data: data.decode().encode("utf-16"), "UTF-16"),
        (lambda data: json.dumps(json.loads(data), indent=4).encode(), "reformatted"),
    ],
)
def test_a_root_that_was_saved_again_opens_or_the_message_says_why_not(tmp_path, edit, cause):
    stamped_run(tmp_path, [1])
    root = step_folder(tmp_path, 1) / "checkpoint.json"
    root.write_bytes(edit(root.read_bytes()))
    if cause:
        with pytest.raises(relight.CorruptCheckpointError, match=cause):
            relight.open(tmp_path)
    else:
        stamped_run(tmp_path, {1: 0.5, 2: 0.5})
        assert stamps(tmp_path) == [1, 2]


@pytest.mark.skipif(os.getuid() != 0, reason="needs to become two other users")
def test_a_dead_writers_lock_does_not_block_a_colleague(tmp_path):
    stamped_run(tmp_path / "warm", [1, 2], keep=1)  # The other users may not be able to import anything.
    stamped_run(tmp_path / "warm", [3], keep=1)
    os.chown(tmp_path, 0, 4242)
    tmp_path.chmod(0o2775)
    for user, step in ((60001, 1), (60002, 2)):
        if not (child := os.fork()):
            try:
                os.chroot(tmp_path)
                os.setgroups([4242])
                os.setuid(user)
                stamped_run("/", [step], on_commit=lambda _: os._exit(0))
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
    assert stamps(tmp_path) == [1, 2]
