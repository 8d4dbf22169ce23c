"""The job that the campaign of lost hosts runs under torchrun. Each rank writes what it does into a journal."""

import hashlib
import json
import os
import sys
import time
import warnings

import torch
import torch.distributed as dist

import relight
from relight._storage.bucket.folder import BucketFolder
from support.layouts import TOKENS, build, whole

layout, run, journal, last_step, options = sys.argv[1:]
tensor_files_read = []


def note(event, **facts):
    line = json.dumps({"event": event, "rank": dist.get_rank(), "pid": os.getpid(), **facts})
    with open(journal, "a") as file:
        file.write(line + "\n")


def digest(state):
    hasher = hashlib.sha256()
    for _, tensor in sorted(whole(state).items()):
        hasher.update(tensor.numpy().tobytes())
    return hasher.hexdigest()


def counting(reader):
    def counted(folder, name):
        if name.endswith(".safetensors"):
            tensor_files_read.append(name)
        return reader(folder, name)

    return counted


BucketFolder.reader = counting(BucketFolder.reader)
dist.init_process_group("gloo")
state = build(layout)
settings = json.loads(options)
digests_at = settings.pop("digests_at", [])
memory = relight.Memory(every=1)
with relight.Checkpointer(run, state, every=25, keep=2, memory=memory, **settings) as checkpointer:
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        restored = checkpointer.resume()
    facts = {"step": restored.step, "exact": restored.exact, "path": restored.path, "digest": digest(state)}
    note("resumed", **facts, from_bucket=len(tensor_files_read), warned=[str(each.message) for each in warned])
    for step in range(restored.step + 1, int(last_step) + 1):
        state["model"](torch.randint(TOKENS, (4, 3))).square().mean().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        note("stepped", step=step)
        if step in digests_at or step == int(last_step):
            note("digest", step=step, digest=digest(state))
        checkpointer.maybe_save(step)
        time.sleep(0.01)
dist.barrier()
dist.destroy_process_group()
