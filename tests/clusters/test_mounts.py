"""Runs on real FUSE mounts: of a bucket on MinIO, and of a folder."""

import contextlib
import os
import re
import shutil
import subprocess
import time
import warnings
from pathlib import Path

import pytest
import torch
from support.minio import BUCKET, KEY, SECRET

import relight

pytestmark = pytest.mark.filterwarnings("ignore:.*ignores fsync")


def rclone(minio, place, home, *options):
    remote = f":s3,provider=Minio,endpoint='{minio.endpoint}',access_key_id={KEY},secret_access_key={SECRET}:{BUCKET}"
    return ["rclone", "mount", remote, place, *options]


def rclone_with_cache(minio, place, home):
    return rclone(minio, place, home, "--vfs-cache-mode=writes", "--vfs-write-back=1s")


def has_uploads_waiting(home):
    """With its cache on, rclone ignores fsync and uploads later."""
    return subprocess.run(["grep", "-rqs", '"Dirty": true', home / ".cache/rclone/vfsMeta"]).returncode == 0


def s3fs(minio, place, home):
    (home / "keys").write_text(f"{KEY}:{SECRET}")
    (home / "keys").chmod(0o600)
    return ["s3fs", BUCKET, place, "-f", "-o", f"url={minio.endpoint},use_path_request_style,passwd_file={home}/keys"]


def bindfs(minio, place, home):
    (home / "under").mkdir(exist_ok=True)
    return ["bindfs", "-f", home / "under", place]


@pytest.fixture(params=[rclone, rclone_with_cache, s3fs, bindfs], ids=lambda mount: mount.__name__)
def mounted(request, minio, tmp_path):
    """Mounts the same files afresh each time, so that nothing is read from a cache."""
    place = tmp_path / "mount"
    place.mkdir()
    command = request.param(minio, place, tmp_path)
    assert shutil.which(command[0]), f"install Debian's {command[0]} and fuse3"

    @contextlib.contextmanager
    def mount():
        shutil.rmtree(tmp_path / ".cache", ignore_errors=True)
        server = subprocess.Popen(command, env={"PATH": os.environ["PATH"], "HOME": str(tmp_path)})
        try:
            while not place.is_mount():
                assert server.poll() is None
                time.sleep(0.05)
            yield place / tmp_path.name
            while has_uploads_waiting(tmp_path):
                time.sleep(0.2)
        finally:
            subprocess.run(["umount", "--lazy", place])
            server.terminate()
            server.wait()

    return mount


def state_at(step):
    return {"weight": torch.arange(12_000_000.0) + step, "frozen": torch.arange(100.0)}


def count_writes():
    return int(re.search(r"syscw: (\d+)", Path("/proc/self/io").read_text())[1])


def test_only_a_mount_that_ignores_fsync_is_warned_of(mounted, request):
    with mounted() as run, warnings.catch_warnings(record=True, action="always") as caught:
        relight.save({"w": torch.ones(1)}, run)
    assert any("ignores fsync" in str(each.message) for each in caught) == ("with_cache" in request.node.name)


@pytest.mark.parametrize("options", [{}, {"compress": True, "incremental": True, "background": False}], ids=len)
def test_a_run_is_saved_pruned_and_resumed(mounted, options):
    for start in (0, 2):
        state = state_at(0)
        with mounted() as run, relight.Checkpointer(run, state, keep=1, **options) as checkpointer:
            assert checkpointer.resume().step == start
            assert torch.equal(state["weight"], state_at(start)["weight"])
            for step in (start + 1, start + 2):
                state["weight"] += 1
                checkpointer.save(step)
    with mounted() as run:
        assert [found.step for found in relight.list_checkpoints(run)] == [4]
        assert torch.equal(relight.load(run)["weight"], state_at(4)["weight"])


def test_a_checkpoint_is_replaced_and_exported_without_a_write_to_each_page(mounted):
    with mounted() as place:
        relight.save({"model": state_at(0)}, place / "one")
        before = count_writes()
        relight.save({"model": state_at(1)}, place / "one")
        assert count_writes() - before < 100
        with pytest.warns(relight.CheckpointWarning, match="doesn't record"):
            relight.convert(place / "one", place / "model.safetensors", to="safetensors")
    with mounted() as place:
        assert torch.equal(relight.load(place / "model.safetensors")["weight"], state_at(1)["weight"])
