"""Forked processes that use obstore themselves, as the workers of a streaming dataset do."""

import subprocess
import sys

import pytest

LOADERS = """
import asyncio, sys
import obstore, torch, relight
from obstore import get as fetch
from obstore.exceptions import AlreadyExistsError
from obstore.store import S3Store

endpoint, first_user = sys.argv[1:]
options = {"endpoint": endpoint, "access_key_id": "id", "secret_access_key": "secret", "allow_http": True}
inherited = S3Store("b", endpoint=endpoint, skip_signature=True, client_options={"allow_http": True})

async def read_later(store):
    return await (await obstore.get_async(store, "sample")).bytes_async()

def read_on_conflict(store):
    try:
        store.put("sample", b"other", mode="create")
    except AlreadyExistsError:
        return store.get_range("sample", start=0, end=7)

WAYS = [
    lambda: obstore.get(S3Store("b", config=options), "sample").bytes(),
    lambda: inherited.get("sample").bytes(),
    lambda: fetch(inherited, "sample").bytes(),
    lambda: asyncio.run(read_later(inherited)),
    lambda: read_on_conflict(inherited),
]

class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return len(WAYS)

    def __getitem__(self, index):
        return bytes(WAYS[index]())

if first_user == "dataset":
    inherited.head("sample")
for loader in (relight.DataLoader, torch.utils.data.DataLoader):
    if first_user == "relight":
        relight.save({"x": 1}, "s3://b/one", storage_options=options)
    samples = loader(Samples(), batch_size=None, num_workers=1, timeout=20, multiprocessing_context="fork")
    assert list(samples) == [b"content"] * len(WAYS)
relight.save({"x": 2}, "s3://b/one", storage_options=options)
assert relight.load("s3://b/one", storage_options=options) == {"x": 2}
"""

HIDDEN_CALL = """
import os, signal, sys
from relight._storage import locate
import obstore

folder = locate("s3://b", {"endpoint": sys.argv[1], "key": "id", "secret": "secret"})
folder.entries()
hidden = [obstore.get]
for store in (folder._client.store, folder._client.bulk_store):  # with a connection open, and without
    if os.fork() == 0:
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        try:
            hidden[0](store, "sample")
        finally:
            os._exit(0)
    os.wait()
    assert folder.read("sample", 10) == b"content"
"""


def run(script, *arguments):
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("first_user", ["relight", "dataset"])
def test_forked_workers_use_obstore_after_their_parent_has(store, first_user):
    store.objects["sample"] = b"content"
    run(LOADERS, store.endpoint, first_user)


def test_a_child_that_gets_at_the_parents_obstore_does_not_hang_the_parent(store):
    store.objects["sample"] = b"content"
    run(HIDDEN_CALL, store.endpoint)
