import os
import shutil
import threading

import pytest
import torch
from support.folders import before_publishing, data_file, flip_bit, listing, step_folder, steps, wait_for_threads

import relight
from relight import Checkpointer
from relight._run.place import Place
from relight._storage import locate


@pytest.fixture(params=["disk", "bucket"])
def far(request, tmp_path):
    return tmp_path / "far" if request.param == "disk" else request.getfixturevalue("bucket")


def checkpointer_for(tmp_path, far, **options):
    state = {"model": torch.zeros(2_000_000)}
    return Checkpointer(tmp_path / "local", state, mirror=far, **options), state["model"]


def save_steps(checkpointer, model, numbers):
    for step in numbers:
        model.fill_(step)
        checkpointer.save(step)
    checkpointer.wait()


@pytest.mark.parametrize("options", [{}, {"compress": True, "incremental": True}])
def test_a_run_goes_on_from_its_mirror_after_the_disk_is_lost(tmp_path, far, options):
    checkpointer, model = checkpointer_for(tmp_path, far, keep=2, **options)
    with checkpointer:
        save_steps(checkpointer, model, [1, 2, 3])
        checkpointer.record(3, {"loss": 0.5})
    assert steps(tmp_path / "local") == steps(far) == [2, 3]
    assert relight.open(far).metrics == {"loss": 0.5}
    shutil.rmtree(tmp_path / "local")
    checkpointer, model = checkpointer_for(tmp_path, far, keep=2, **options)
    with checkpointer:
        with pytest.raises(relight.RunConflictError, match="mirror"):
            checkpointer.save(1)
        assert checkpointer.resume().step == 3 and (model == 3).all()
        assert checkpointer.best("loss").step == 3
        save_steps(checkpointer, model, [4])
    assert (steps(tmp_path / "local"), steps(far)) == ([4], [3, 4])


def test_a_corrupt_local_checkpoint_is_taken_from_the_mirror(tmp_path):
    checkpointer, model = checkpointer_for(tmp_path, tmp_path / "far")
    with checkpointer:
        save_steps(checkpointer, model, [1, 2])
    assert listing(tmp_path / "far") == listing(tmp_path / "local")
    flip_bit(data_file(step_folder(tmp_path / "local", 2)))
    checkpointer, model = checkpointer_for(tmp_path, tmp_path / "far")
    with checkpointer, pytest.warns(relight.CheckpointWarning, match="corrupt"):
        assert checkpointer.resume().path == str(step_folder(tmp_path / "far", 2))
    assert (model == 2).all()


def test_a_slow_mirror_stalls_nothing_and_skips_to_what_is_kept(tmp_path, monkeypatch):
    started, gate, copied = threading.Event(), threading.Event(), []

    def slowly(folder):
        if folder.parent == tmp_path / "far":
            copied.append(int(folder.name.removeprefix("step-")))
            started.set()
            gate.wait()

    before_publishing(monkeypatch, slowly)
    checkpointer, model = checkpointer_for(tmp_path, tmp_path / "far", keep=[relight.Every(3)])
    with checkpointer:
        try:
            save_steps(checkpointer, model, [1])
            started.wait()
            save_steps(checkpointer, model, [2, 3, 4, 5])
            assert (steps(tmp_path / "local"), steps(tmp_path / "far")) == ([1, 3, 5], []), "1 is being copied"
        finally:
            gate.set()
    assert copied == [1, 5, 3]
    assert steps(tmp_path / "local") == steps(tmp_path / "far") == [3, 5]


def test_a_failing_mirror_warns_and_raises_at_close(tmp_path):
    (tmp_path / "file").touch()
    checkpointer, model = checkpointer_for(tmp_path, tmp_path / "file" / "far")
    warned = pytest.warns(relight.CheckpointWarning, match="mirror")
    with warned, pytest.raises(relight.StorageError, match="behind"), checkpointer:
        save_steps(checkpointer, model, [1, 2])
    assert sorted(os.listdir(tmp_path / "local")) == ["step-00000001", "step-00000002"]


def test_a_mirror_that_recovers_catches_up(tmp_path):
    (tmp_path / "file").touch()
    checkpointer, model = checkpointer_for(tmp_path, tmp_path / "file" / "far")
    with pytest.warns(relight.CheckpointWarning, match="mirror"), checkpointer:
        save_steps(checkpointer, model, [1])
        wait_for_threads()
        (tmp_path / "file").unlink()
    assert steps(tmp_path / "file" / "far") == [1]


def test_a_job_that_missed_the_mirrors_lock_at_its_start_never_takes_it_from_a_later_job(tmp_path, far, monkeypatch):
    real_open = Place.open
    later_locks = []

    def open_after_a_later_job(place, *args, **options):
        if place.folder.location == locate(far).location and not later_locks:
            if not args:  # This is the resume.
                raise relight.StorageError("The mirror is away.")
            with monkeypatch.context() as patch:
                patch.setattr("socket.gethostname", lambda: "elsewhere")
                later_locks.append(locate(far).lock())
        return real_open(place, *args, **options)

    monkeypatch.setattr(Place, "open", open_after_a_later_job)
    checkpointer, model = checkpointer_for(tmp_path, far)
    warned = pytest.warns(relight.CheckpointWarning, match="mirror")
    with warned, pytest.raises(relight.RunConflictError, match="began after this one"), checkpointer:
        checkpointer.resume()
        save_steps(checkpointer, model, [1])
    with later_locks[0] as lock:
        lock.check()


def test_an_unreadable_mirror_is_not_taken_for_a_new_run(tmp_path, bucket):
    checkpointer, _ = checkpointer_for(tmp_path, "s3://no-such-bucket/run")
    with checkpointer, pytest.raises(relight.StorageError):
        checkpointer.resume()
