"""Snapshots in memory of a state that is on an accelerator."""

import torch
from support import simulator
from support.device_checks import assert_equal, train, training_state
from support.snapshots import crashing


@simulator.needed
def test_each_slot_is_pinned_once_and_a_durable_save_moves_no_further_bytes(ranks, tmp_path):
    def job():
        device = simulator.install()
        unbroken = train(training_state(device, 0), range(7))
        state = training_state(device, 0)
        figures = []
        with crashing(tmp_path / "run", state, tmp_path / "memory", every=4, overlap=True) as checkpointer:
            for step in range(6):
                with simulator.counting() as counts:
                    train(state, [step], checkpointer.maybe_save)
                    checkpointer.wait()
                figures.append((counts["pins"], counts["bytes to host"]))
        assert not torch.sim.pinned
        state = training_state(device, 1)
        with crashing(tmp_path / "run", state, tmp_path / "memory") as checkpointer:
            assert_equal(train(state, range(checkpointer.resume().step, 7)), unbroken)
        return zip(*figures, strict=True)

    [(pins, moved)] = ranks.run(1, lambda: list(job()))
    assert pins[0] == pins[1] > 0 and not any(pins[2:])
    assert len(set(moved)) == 1
