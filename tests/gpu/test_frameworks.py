"""Lightning and Accelerate on a real GPU."""

import pytest
import torch

pytestmark = [
    pytest.mark.skipif(not torch.cuda.device_count(), reason="needs CUDA"),
    pytest.mark.filterwarnings("ignore::UserWarning", "error::relight.CheckpointWarning"),
]


def test_lightning_resumes_exactly_with_mixed_precision_and_sharded_strategies(ranks, tmp_path):
    pytest.importorskip("lightning")

    def job():
        from support import lit

        def savers(folder):
            return [lit.keep_all(folder, save_last=True, filename="{step}")]

        options = lit.validation() | {"accelerator": "cuda", "max_epochs": 2, "accumulate_grad_batches": 2}
        options |= {"train": lambda: lit.shuffled(pin_memory=True), "attach": {"overlap": True}}
        set_ups = {
            "float16": {"precision": "16-mixed", "val_check_interval": 3, "strategy": "auto"},
            "fsdp": {"strategy": lit.pl.strategies.FSDPStrategy, "val_check_interval": 2},
            "model parallel": {"strategy": lambda: lit.sharded_strategy("model parallel", True), "model": lit.Sharded},
        }
        return {name: lit.inexact_resumes(tmp_path / name, savers, **options | more) for name, more in set_ups.items()}

    (wrong,) = ranks.run(1, job, time_limit=240)
    assert not any(wrong.values()), wrong


@pytest.mark.parametrize("version", [1, 2])
def test_accelerate_resumes_exactly_under_fsdp(ranks, tmp_path, version):
    pytest.importorskip("accelerate")

    def job():
        from support.accelerated import losses_after_resume

        return losses_after_resume(tmp_path / "saved", version, stop=2, device="cuda")

    ((restored, expected, losses),) = ranks.run(1, job)
    assert restored.exact and losses == expected, restored.notes
