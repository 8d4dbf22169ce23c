"""A Checkpointer that is called from a second thread or a forked child, or that is short of memory."""

import mmap
import os
import threading

import psutil
import pytest
import torch
import torch.distributed as dist
from support.folders import held_writes, steps

import relight
from relight import Checkpointer


def record_while_saving(run, records):
    done, errors = threading.Event(), []

    def evaluate():
        try:
            count = 0
            while not done.is_set() or count < 3:
                count += 1
                checkpointer.record(0, {"loss": -count})
                assert checkpointer.best("loss").metrics == {"loss": -count}
        except Exception as error:
            errors.append(error)

    with Checkpointer(run, {"w": torch.ones(10)}, keep=[1, relight.Best("loss")]) as checkpointer:
        checkpointer.save(0, metrics={"loss": 0})
        thread = threading.Thread(target=evaluate if records else None)
        thread.start()
        for step in range(1, 20):
            checkpointer.save(step)
        done.set()
        thread.join()
    assert not errors and steps(run) == [0, 19]


def test_a_second_thread_records_while_training_saves(tmp_path):
    record_while_saving(tmp_path, records=True)


def test_one_ranks_second_thread_records_without_the_others(ranks, tmp_path):
    ranks.run(2, lambda: record_while_saving(tmp_path, records=dist.get_rank() == 0))


@pytest.mark.timeout(60)
def test_a_forked_child_can_step_and_leave_but_not_save(tmp_path, monkeypatch):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    checkpointer = Checkpointer(tmp_path, {"model": model, "optimizer": optimizer}, every=1, overlap=True)
    with checkpointer, held_writes(monkeypatch):
        checkpointer.save(1)
        if not (child := os.fork()):
            try:
                optimizer.step()
                checkpointer.wait()
                assert not checkpointer.maybe_save(2)
                with pytest.raises(relight.RunConflictError, match="forked"):
                    checkpointer.save(2)
                checkpointer.__exit__(None, None, None)
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
    assert steps(tmp_path) == [1]


@pytest.mark.parametrize("sign", ["little is available", "the mapping fails"])
def test_a_snapshot_that_does_not_fit_is_streamed(tmp_path, monkeypatch, sign):
    def map_little(descriptor, size, real=mmap.mmap, **keywords):
        if size > 20 << 20:
            raise OSError(12, "Cannot allocate memory")
        return real(descriptor, size, **keywords)

    if sign == "the mapping fails":
        monkeypatch.setattr(mmap, "mmap", map_little)
    else:
        figures = psutil.virtual_memory()._replace(available=20 << 20)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: figures)
    weights = torch.ones(8 << 20)
    with Checkpointer(tmp_path, {"weights": weights}) as checkpointer:
        with pytest.warns(relight.CheckpointWarning, match="doesn't fit in memory"):
            checkpointer.save(1)
        assert steps(tmp_path) == [1]
        weights += 1
    monkeypatch.undo()
    assert (relight.load(tmp_path)["weights"] == 1).all()
