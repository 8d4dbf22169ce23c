"""relight, its peers and the machine's floor, behind one interface.

`save` returns once training may go on, and `wait` once the checkpoint is durable. A peer that doesn't fsync gets it
added in `wait`.
"""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import torch
import xxhash

import relight
from benchmarks.workloads import remove, settle, sync, tensors_of
from relight._base.memory import allocate, round_up
from relight._base.parallel import run_each
from relight._torch.streams import Pin


class Contestant:
    package = "torch"

    def __init__(self, model, optimizer, root):
        self.model, self.optimizer, self.root = model, optimizer, root
        self.device = next(model.parameters()).device
        self.folder = None

    def save(self, step):
        self.folder = self.root / str(step)
        self.start()

    def start(self):
        raise NotImplementedError

    def wait(self):
        sync(self.folder)

    def resume(self, model, optimizer):
        raise NotImplementedError

    def discard(self):
        """Removes the last checkpoint, so that every save finds the disk and the page cache as the first did."""
        remove(self.folder)

    def close(self):
        pass

    def state_dicts(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}


class Relight(Contestant):
    overlap = False

    def __init__(self, model, optimizer, root):
        super().__init__(model, optimizer, root)
        self.checkpointer = relight.Checkpointer(root, {"model": model, "optimizer": optimizer}, overlap=self.overlap)
        self.save, self.wait, self.close = self.checkpointer.save, self.checkpointer.wait, self.checkpointer.close

    def resume(self, model, optimizer):
        relight.restore({"model": model, "optimizer": optimizer}, self.root)

    def discard(self):
        remove(Path(relight.open(self.root)))


class RelightOverlap(Relight):
    overlap = True


class Floor(Contestant):
    """One copy, one hash and direct I/O, with no names, no format and no commit."""

    BLOCK = 8 << 20

    def __init__(self, model, optimizer, root):
        super().__init__(model, optimizer, root)
        self.tensors = tensors_of(model, optimizer)
        self.memory, self.views = self.arena()
        self.pin = Pin(self.memory, [self.device])

    def arena(self):
        memory = allocate(round_up(sum(tensor.nbytes for tensor in self.tensors), self.BLOCK))
        return memory, self.views_of(torch.frombuffer(memory, dtype=torch.uint8))

    def views_of(self, data):
        sizes = [tensor.numel() for tensor in self.tensors]
        parts = data.view(torch.float32)[: sum(sizes)].split(sizes)
        return [part.view_as(tensor) for part, tensor in zip(parts, self.tensors, strict=True)]

    def transfer(self, call, memory, fd):
        def move(start, _):
            block = memory[start : start + self.BLOCK]
            call(fd, [block], start)
            xxhash.xxh3_128_digest(block)

        run_each(move, range(0, len(memory), self.BLOCK), 4)

    def start(self):
        torch._foreach_copy_(self.views, self.tensors, non_blocking=True)
        settle(self.device)

    def wait(self):
        fd = os.open(self.folder, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
        os.posix_fallocate(fd, 0, len(self.memory))
        self.transfer(os.pwritev, self.memory, fd)
        os.fsync(fd)
        os.close(fd)

    def resume(self, model, optimizer):
        fd = os.open(self.folder, os.O_RDONLY | os.O_DIRECT)
        views = self.read_to_host(fd) if self.device.type == "cpu" else self.read_to_device(fd)
        os.close(fd)
        parameters = list(model.parameters())
        torch._foreach_copy_([parameter.data for parameter in parameters], views[: len(parameters)])
        for parameter, first in zip(parameters, range(len(parameters), len(views), 3), strict=True):
            optimizer.state[parameter] = dict(zip(("exp_avg", "exp_avg_sq", "step"), views[first:], strict=False))

    def read_to_host(self, fd):
        memory, views = self.arena()
        self.transfer(os.preadv, memory, fd)
        return views

    def read_to_device(self, fd):
        """Each block goes on to the device as soon as it has been read into memory that was pinned long ago."""
        data = torch.empty(len(self.memory), dtype=torch.uint8, device=self.device)

        def read(fd, blocks, start):
            os.preadv(fd, blocks, start)
            data[start : start + self.BLOCK].copy_(torch.frombuffer(blocks[0], dtype=torch.uint8), non_blocking=True)

        self.transfer(read, self.memory, fd)
        return self.views_of(data)


class TorchSave(Contestant):
    def start(self):
        torch.save(self.state_dicts(), self.folder)

    def resume(self, model, optimizer):
        stored = torch.load(self.folder, weights_only=True)
        model.load_state_dict(stored["model"])
        optimizer.load_state_dict(stored["optimizer"])


class Safetensors(Contestant):
    package = "safetensors"

    def start(self):
        from safetensors.torch import save_file

        self.folder.mkdir()
        live = self.state_dicts()
        moments = {f"{n}/{key}": value for n, own in live["optimizer"]["state"].items() for key, value in own.items()}
        save_file(live["model"], self.folder / "model")
        save_file(moments, self.folder / "optimizer")

    def resume(self, model, optimizer):
        from safetensors.torch import load_file

        model.load_state_dict(load_file(self.folder / "model"))
        stored = optimizer.state_dict()
        for name, mapped in load_file(self.folder / "optimizer").items():
            n, _, key = name.partition("/")
            stored["state"].setdefault(int(n), {})[key] = mapped.clone()  # or it would still be on disk
        optimizer.load_state_dict(stored)


class Dcp(Contestant):
    def __init__(self, model, optimizer, root):
        from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

        super().__init__(model, optimizer, root)
        self.stager = None
        if self.device.type != "cpu":  # At its best, it keeps pinned memory from one save to the next.
            self.stager = DefaultStager(StagingOptions(use_shared_memory=False, use_async_staging=False))
            self.close = self.stager.close

    def start(self):
        from torch.distributed import checkpoint

        writer = checkpoint.FileSystemWriter(self.folder, thread_count=2)
        live = self.named(self.model, self.optimizer)
        pending = checkpoint.async_save(live, storage_writer=writer, async_stager=self.stager, no_dist=True)
        self.wait = getattr(pending, "upload_completion", pending).result

    def resume(self, model, optimizer):
        from torch.distributed import checkpoint
        from torch.distributed.checkpoint.state_dict import set_state_dict

        live = self.named(model, optimizer)
        checkpoint.load(live, checkpoint_id=self.folder, no_dist=True)
        set_state_dict(model, optimizer, model_state_dict=live["model"], optim_state_dict=live["optimizer"])

    @staticmethod
    def named(model, optimizer):
        from torch.distributed.checkpoint.state_dict import get_state_dict

        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


class TorchSnapshot(Contestant):
    package = "torchsnapshot"

    def start(self):
        from torchsnapshot import Snapshot

        self.pending = Snapshot.async_take(str(self.folder), {"model": self.model, "optimizer": self.optimizer})

    def wait(self):
        self.snapshot = self.pending.wait()
        super().wait()

    def resume(self, model, optimizer):
        type(self.snapshot)(str(self.folder)).restore({"model": model, "optimizer": optimizer})


class TorchCheckpointing(Contestant):
    package = "torch_checkpointing"

    def __init__(self, model, optimizer, root):
        from torch_checkpointing import CheckpointManager, config, staging
        from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

        super().__init__(model, optimizer, root)
        pins = self.device.type != "cpu"
        stager = staging.CheckpointStagerConfig(use_pinned_memory=pins, use_non_blocking_copy=pins)
        self.manager = CheckpointManager.Config(
            save=config.AsyncCheckpointSaverConfig(staging_config=stager),
            storage_config=LocalFileSystemStorageConfig(use_direct_io=False),  # ext4 refuses its unaligned writes
        ).build()
        self.close = self.manager.close

    def start(self):
        self.pending = self.manager.save(str(self.folder), self.state_dicts())
        self.manager._staging_future.result()  # the next optimizer step has to wait for this

    def wait(self):
        self.pending.result()
        super().wait()

    def resume(self, model, optimizer):
        stored = self.manager.load(str(self.folder), into={"model": model.state_dict(), "optimizer": None})
        model.load_state_dict(stored["model"])
        optimizer.load_state_dict(stored["optimizer"])


PEERS = {
    "torch.save": TorchSave,
    "safetensors": Safetensors,
    "DCP": Dcp,
    "TorchSnapshot": TorchSnapshot,
    "torch-checkpointing": TorchCheckpointing,
}
OURS = {"relight": Relight, "relight, overlap": RelightOverlap}
ALL = {"floor": Floor} | OURS | PEERS


def installed(names):
    return [name for name in names if importlib.util.find_spec(ALL[name].package)]


def in_own_process(module, *arguments):
    """What `python -m module --measure arguments` prints last, so that no contestant inherits another's heap."""
    command = [sys.executable, "-m", module, "--measure", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{arguments} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])
