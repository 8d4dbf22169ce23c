"""An FSDP2 module that appears only inside another object's state dict is still saved and restored in shards."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import relight


def test_a_nested_module_is_resharded_after_an_evaluation(ranks, tmp_path):
    def on_each_rank():
        class Layer(torch.nn.Linear):
            def state_dict(self):  # torch's own method would run a hook of FSDP2's that reshards.
                return {name: parameter.detach() for name, parameter in self.named_parameters()}

        class Holder:
            def __init__(self, seed):
                torch.manual_seed(seed)
                mesh = init_device_mesh("cpu", (2,))
                self.model = fully_shard(Layer(4, 4), mesh=mesh, reshard_after_forward=False)

            def evaluate(self):
                with torch.no_grad():
                    output = self.model(torch.ones(1, 4))
                assert not isinstance(self.model.weight, DTensor)  # It holds a gathered copy now.
                return output

            def state_dict(self):
                return {"model": self.model}

            def load_state_dict(self, state):
                assert state["model"] is self.model

        saved = Holder(seed=0)
        expected = saved.evaluate()
        relight.save({"holder": saved}, tmp_path / "checkpoint")
        assert isinstance(saved.model.weight, DTensor)

        restored = Holder(seed=1)
        restored.evaluate()
        relight.restore({"holder": restored}, tmp_path / "checkpoint")
        assert isinstance(restored.model.weight, DTensor)
        assert torch.equal(restored.evaluate(), expected)

    ranks.run(2, on_each_rank)
