"""What several ranks of a host want is read from storage once, and a neighbour's trouble costs only time."""

import os
import signal
import sys
import time
import zipfile

import pytest
import torch
import torch.distributed as dist
from support import simulator
from support.folders import flip_bit
from support.ranks import Died

import relight
from relight._ranks import host_links
from relight._storage import local
from relight._storage.bucket.download import Download
from relight._storage.local_files import LocalReader

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has sockets with no file behind them")


def weights():
    """21 MiB, in tensors that begin and end anywhere in a block."""
    return {str(number): torch.arange(1000.0 * (900 + number)).add_(number / 8) for number in range(6)}


SIZE = 4 * 1000 * sum(range(900, 906))


def count_reads():
    """Returns a list that gets the size of each read of this rank's."""
    sizes = []
    local._IN_MEMORY = ()  # The test's folder may be on a tmpfs.
    for reader in (LocalReader, Download):
        reader.read_into = lambda *args, read=reader.read_into: sizes.append(count := read(*args)) or count
    return sizes


def bytes_to_restore(sizes, path, device="cpu", keys=None, **options):
    """Restores and checks the weights, and returns how much all ranks read between them, in the weights' size."""
    expected = {key: value for key, value in weights().items() if keys is None or key in keys}
    state = {"model": {key: torch.zeros(value.shape).to(device) for key, value in expected.items()}}
    sizes.clear()
    relight.restore(state, path, strict=False, **options)
    assert all(torch.equal(state["model"][key].cpu(), value) for key, value in expected.items())
    dist.all_reduce(total := torch.tensor(sum(sizes)))
    return total.item() / SIZE


def test_a_host_reads_each_byte_once_in_any_format(ranks, tmp_path):
    state = {"model": weights()}
    relight.save(state, tmp_path / "plain")
    relight.save(state, tmp_path / "compressed", compress=True)
    torch.save(state, tmp_path / "stored.pt")
    torch.save({"model": {key: state["model"][key] for key in "01"}}, tmp_path / "two.pt")
    with zipfile.ZipFile(tmp_path / "two.pt") as stored, zipfile.ZipFile(tmp_path / "deflated.pt", "w") as deflated:
        for name in stored.namelist():
            deflated.writestr(name, stored.read(name), zipfile.ZIP_DEFLATED, 1)
    compressed = sum(file.stat().st_size for file in (tmp_path / "compressed").iterdir()) / SIZE

    def job():
        rank = dist.get_rank()
        sizes = count_reads()
        assert 1 <= bytes_to_restore(sizes, tmp_path / "plain") < 1.01
        assert bytes_to_restore(sizes, tmp_path / "compressed") < compressed + 0.005
        assert bytes_to_restore(sizes, tmp_path / "stored.pt") < 1.1
        assert bytes_to_restore(sizes, tmp_path / "plain", keys=["015", "12", "345"][rank]) < 1.01
        assert bytes_to_restore(sizes, tmp_path / "plain", transform={"model": dict}) < 1.01
        bytes_to_restore(sizes, tmp_path / "deflated.pt", keys=str(rank % 2))

        host_links._socket_namespace = lambda: f"host {rank % 2}"
        assert 2 <= bytes_to_restore(sizes, tmp_path / "plain") < 2.01

    ranks.run(3, job)


def test_a_host_fetches_from_a_bucket_once(ranks, bucket):
    relight.save({"model": weights()}, bucket)
    assert 1 <= ranks.run(2, lambda: bytes_to_restore(count_reads(), bucket))[0] < 1.01


@simulator.needed
def test_what_a_neighbour_sends_goes_on_to_the_device(ranks, tmp_path):
    relight.save({"model": weights()}, tmp_path)
    assert ranks.run(2, lambda: bytes_to_restore(count_reads(), tmp_path, simulator.install(dist.get_rank())))[0] < 1.01


def test_damage_is_found_and_a_broken_link_is_done_without(ranks, tmp_path):
    for name in ("sound", "damaged"):
        relight.save({"model": weights()}, tmp_path / name)
    torch.save({"model": weights()}, tmp_path / "damaged.pt")
    flip_bit(next((tmp_path / "damaged").glob("model-*")), 9 << 20)
    flip_bit(tmp_path / "damaged.pt", 9 << 20)

    def job():
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        sizes = count_reads()
        for name in ("damaged", "damaged.pt"):
            with pytest.raises(relight.CorruptCheckpointError, match="checksum"):
                bytes_to_restore(sizes, tmp_path / name)

        send = host_links.HostLinks.send

        def send_half(links, rank, number, data):
            if len(data) > 1 << 20:
                send(links, rank, number, data[: len(data) // 2])
                raise BrokenPipeError
            send(links, rank, number, data)

        if dist.get_rank() == 1:
            host_links.HostLinks.send = send_half
        assert bytes_to_restore(sizes, tmp_path / "sound") > 1.2

    ranks.run(3, job)


def test_a_neighbour_that_dies_or_stalls_holds_nobody_up(ranks, tmp_path):
    relight.save({"model": weights()}, tmp_path)

    def job():
        sizes = count_reads()
        host_links._PATIENCE = 0.2
        read = LocalReader.read_into

        def after(event):
            return lambda reader, at, buffer: (len(buffer) > 1 << 20 and event()) or read(reader, at, buffer)

        if dist.get_rank() == 1:
            LocalReader.read_into = after(lambda: time.sleep(0.5))
        assert bytes_to_restore(sizes, tmp_path) > 1.2

        host_links._PATIENCE = 1000
        if dist.get_rank() == 1:
            LocalReader.read_into = after(lambda: os.kill(os.getpid(), signal.SIGKILL))
        bytes_to_restore(sizes, tmp_path)

    error, died = ranks.outcomes(2, job, time_limit=60)
    assert isinstance(error, relight.RankError) and "rank 1" in str(error)
    assert died == Died(-signal.SIGKILL)
