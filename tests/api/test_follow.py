"""What a follower yields, and when it warns. tests/run/test_following.py has what it holds."""

import pickle
import shutil

import msgspec
import pytest
import torch
from support.folders import stamped_run

import relight
from relight._native import commits, schema
from relight._storage import locate


def steps_of(follower):
    return [checkpoint.step for checkpoint in follower]


def test_what_was_pruned_before_the_follower_began_is_not_missed(tmp_path):
    stamped_run(tmp_path, range(1, 6), keep=[1, relight.Every(2)])
    assert steps_of(relight.follow(tmp_path, timeout=0)) == [2, 4, 5]


def test_snapshots_in_memory_are_not_missed_but_checkpoints_beyond_the_hold_are(tmp_path):
    def train(steps):
        for step in steps:
            checkpointer.maybe_save(step)
        checkpointer.wait()

    options = {"every": 2, "keep": 1, "memory": relight.Memory(tmp_path)}
    follower = relight.follow(tmp_path / "run", timeout=0)
    with relight.Checkpointer(tmp_path / "run", {"w": torch.zeros(3)}, **options) as checkpointer:
        checkpointer.resume()
        train([1, 2])
        assert next(follower).step == 2
        train([3, 4])
        assert next(follower).step == 4
        train(range(5, 29))
    with pytest.warns(relight.CheckpointWarning, match="between steps (22 and 24|24 and 28)") as caught:
        assert steps_of(follower) == [*range(6, 25, 2), 28]
    assert "24 and 28" in str(caught[-1].message)


@pytest.mark.parametrize("newest", [False, True])
@pytest.mark.parametrize("deleted", ["step-00000002", "."])
def test_a_run_that_goes_on_after_its_newest_was_deleted_is_still_followed(tmp_path, deleted, newest):
    stamped_run(tmp_path / "run", [1, 2])
    follower = relight.follow(tmp_path / "run", newest=newest, timeout=0)
    while next(follower).step != 2:
        pass
    shutil.rmtree(tmp_path / "run" / deleted)
    stamped_run(tmp_path / "run", [3])
    assert steps_of(follower) == [3]


def test_numbers_that_a_successor_skipped_are_not_missed_though_its_rival_published_late(tmp_path):
    stamped_run(tmp_path, [1, 2])
    follower = relight.follow(tmp_path, timeout=0)
    assert next(follower).step == 1
    stamped_run(tmp_path, [3])
    third = commits.read_commit(locate(tmp_path / "step-00000003"))
    after_first = 1 + schema.SEQUENCE_GAP + 1
    commits.publish(third.folder, msgspec.structs.replace(third.root, sequence=after_first), third.data)
    assert steps_of(follower) == [2, 3]


def test_a_checkpoint_that_has_been_read_can_be_sent_to_another_process(tmp_path):
    stamped_run(tmp_path, [1])
    [checkpoint] = relight.follow(tmp_path, timeout=0)
    values = checkpoint.read("w")
    assert not checkpoint.files
    assert torch.equal(pickle.loads(pickle.dumps(checkpoint)).read("w"), values)


def test_a_file_and_a_timeout_that_is_no_number_are_refused(tmp_path):
    (tmp_path / "model.pt").touch()
    with pytest.raises(ValueError, match="not a run"):
        relight.follow(tmp_path / "model.pt")
    with pytest.raises(ValueError, match="number of seconds"):
        relight.follow(tmp_path, timeout="5min")
