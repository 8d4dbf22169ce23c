"""The simulated accelerator has to be as unforgiving as a real one, or the tests on it would prove nothing."""

import threading

import torch
import torch.distributed as dist
from support import simulator
from support.simulator import runtime

pytestmark = simulator.needed


def test_streams_are_lazy_and_a_careless_thread_makes_a_context(ranks):
    def job():
        device = simulator.install(1)
        x = torch.zeros(4, device=device)
        torch.sim.synchronize()
        x.add_(1)
        side = torch.sim.Stream()
        with torch.sim.stream(side):
            assert x.tolist() == [0] * 4
        side.wait_stream(torch.sim.current_stream())
        host = torch.zeros(4)
        torch.sim.cudart().cudaHostRegister(host.data_ptr(), host.nbytes, 0)
        with simulator.counting() as counts, torch.sim.stream(side):
            host.copy_(x, non_blocking=True)
            landed = side.record_event()
            assert host.tolist() == [0] * 4
            landed.synchronize()
            assert host.tolist() == [1] * 4
            torch.zeros(4).copy_(x, non_blocking=True)
        assert (counts["queued copies"], counts["blocking copies"], counts["bytes to host"]) == (1, 1, 32)

        def careless():
            with torch.sim.stream(side):
                pass

        assert runtime.contexts == {1}
        thread = threading.Thread(target=careless)
        thread.start()
        thread.join()
        assert runtime.contexts == {0, 1}

    ranks.run(1, job)


def test_ddp_trains_on_it_as_on_the_host(ranks):
    def train(device):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)).to(device)
        wrapper = torch.nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            wrapper((torch.randn(5, 4) + dist.get_rank()).to(device)).square().mean().backward()
            optimizer.step()
        return [parameter.detach().cpu() for parameter in model.parameters()]

    def job():
        device = simulator.install(dist.get_rank())
        torch.testing.assert_close(train(device), train("cpu"))

    ranks.run(2, job)
