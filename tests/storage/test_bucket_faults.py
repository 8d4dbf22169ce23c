import subprocess
import sys
import threading
import traceback
from datetime import timedelta

import pytest
from support import azurite
from support.blocks import MIB, noise, read_blocks, write_blocks
from support.minio import KEY, SECRET, free_port
from support.proxy import CUT, CUT_BODY, LOSE_REPLY

from relight import CheckpointNotFoundError, RunConflictError, StorageError
from relight._base.parallel import run_each
from relight._storage import LOCK, locate
from relight._storage.bucket import folder as bucket_folder
from relight._storage.bucket import pool, upload

QUICK = {"retry_config": {"max_retries": 2, "backoff": {"init_backoff": timedelta(milliseconds=1)}}}
OPERATIONS = [
    lambda folder: folder.entries(),
    lambda folder: folder.stat("name"),
    lambda folder: folder.reader("name"),
    lambda folder: folder.read("name", 10),
    lambda folder: folder.write("name", b"x"),
    lambda folder: folder.publish("name", b"x", None),
    lambda folder: folder.lock(),
]


def assert_everything_fails(folder, message, *secrets):
    for operation in OPERATIONS:
        with pytest.raises(StorageError, match=message) as caught:
            operation(folder)
        assert caught.value.__context__ is None
        shown = "".join(traceback.format_exception(caught.value, limit=0)) + repr(folder) + folder.location
        assert not [secret for secret in secrets if secret in shown]


@pytest.mark.parametrize("fault", [500, 503, 429, CUT, LOSE_REPLY])
def test_every_kind_of_request_outlasts_a_passing_fault(proxy, bucket, fault):
    kinds = ["^HEAD", "^GET .*list-type", "^GET .*/data", "^GET .*/root", r"^POST .*\?uploads", "partNumber=2"]
    kinds += ["^POST .*uploadId", "^PUT .*/root", "^PUT .*/small", "^PUT .*/copy", "^DELETE .*/small"]
    rules = [proxy.fail(kind, fault, times=1) for kind in kinds]
    folder, data = locate(bucket), noise(9 * MIB)
    write_blocks(folder, "data", data)
    folder.write("small", b"abc")
    folder.publish("root", b"whole", None)
    assert folder.link("copy", folder, "small")
    folder.delete(["small"])
    assert sorted(folder.entries()) == ["copy", "data", "root"]
    assert read_blocks(folder, "data") == data
    assert [rule.pattern for rule in rules if not rule.hits] == []


def test_a_body_that_is_cut_is_read_on(proxy, bucket):
    folder, data = locate(bucket), noise(7 * MIB)
    write_blocks(folder, "data", data)
    rules = [proxy.fail(pattern, CUT_BODY, times=2) for pattern in ("^GET .*/data", "list-type")]
    assert read_blocks(folder, "data") == data
    assert not proxy.headers[-1]["range"].startswith("bytes=0-")
    assert list(folder.entries()) == ["data"]
    assert [rule.hits for rule in rules] == [2, 2]


@pytest.mark.parametrize("before", [None, b"old"])
@pytest.mark.parametrize("retries", [0, 3])
def test_a_commit_whose_reply_is_lost_is_recognised(proxy, bucket, before, retries):
    folder = locate(bucket, {"retry_config": {"max_retries": retries}})
    if before:
        folder.publish("root", before, None)
    rule = proxy.fail("^PUT", LOSE_REPLY, times=1)
    folder.publish("root", b"new", before)
    assert (rule.hits, folder.read("root", 10)) == (1, b"new")


@pytest.mark.parametrize("before", [None, b"old"])
def test_a_rival_who_commits_between_our_look_and_our_put_wins(proxy, bucket, minio, before):
    rival = locate(bucket, minio.options)
    if before:
        rival.publish("root", before, None)
    proxy.fail("^PUT", lambda: rival.publish("root", b"theirs", before), times=1)
    with pytest.raises(RunConflictError):
        locate(bucket).publish("root", b"ours", before)
    assert rival.read("root", 10) == b"theirs"


@pytest.mark.parametrize("request_", ["partNumber=1", "partNumber=3", "^POST .*uploadId"])
def test_a_failed_upload_is_aborted(proxy, bucket, minio, request_):
    folder, before = locate(bucket, QUICK), minio.unfinished_uploads()
    proxy.fail(request_, 500)
    with pytest.raises(StorageError, match="500"):
        write_blocks(folder, "data", bytes(17 * MIB))
    assert folder.entries() == {}
    assert any(request.startswith("DELETE") for request in proxy.requests)
    assert minio.unfinished_uploads() <= before


def test_an_abandoned_upload_is_aborted(bucket, minio):
    before = minio.unfinished_uploads()
    with locate(bucket).writer("data", 20 * MIB) as writer:
        writer.write(0, memoryview(bytes(9 * MIB)))
        started = minio.unfinished_uploads() - before
        assert started
    assert not started & minio.unfinished_uploads()


def test_parts_go_in_parallel_and_a_slow_store_holds_writers_back(proxy, bucket, monkeypatch):
    monkeypatch.setattr(pool, "_BUDGET", 24 * MIB)
    arrived, release, accepted = threading.Semaphore(0), threading.Event(), []
    proxy.fail("partNumber", lambda: (arrived.release(), release.wait(60)))
    folder, block = locate(bucket), memoryview(bytes(8 * MIB))

    def write_file(name, _):
        with folder.writer(name, 3 * len(block)) as writer:
            for number in range(3):
                writer.write(number * len(block), block)
                accepted.append(name)
            writer.finish()

    saving = threading.Thread(target=run_each, args=(write_file, ["a", "b"], 2))
    saving.start()
    try:
        assert all(arrived.acquire(timeout=60) for _ in range(3))
        assert not arrived.acquire(timeout=0.3)
        assert len(accepted) == 3
    finally:
        release.set()
        saving.join()
    assert [entry.size for entry in folder.entries().values()] == [24 * MIB] * 2


def test_a_block_that_never_comes_hangs_nobody(bucket, monkeypatch):
    monkeypatch.setattr(pool, "_BUDGET", 8 * MIB)
    monkeypatch.setattr(upload, "_GAP_SECONDS", 0.05)
    with locate(bucket).writer("data", 24 * MIB) as writer:
        writer.write(MIB, memoryview(bytes(23 * MIB)))
        with pytest.raises(ValueError, match="gap"):
            writer.finish()
    assert locate(bucket).entries() == {}


@pytest.mark.parametrize("size", [1, 80_000 * MIB, 80_000 * MIB + 1, 5 << 40])
def test_parts_keep_within_the_limits_of_every_store(size):
    assert 5 * MIB <= upload.part_size(size) <= 4000 * MIB
    assert upload.part_size(size) * 10_000 >= size


def test_a_listing_goes_past_the_first_page(proxy, bucket, minio):
    direct, names = locate(bucket, minio.options), [f"{number:04}" for number in range(1005)]
    run_each(lambda name, _: direct.write(name, b""), names, 4)
    assert sorted(locate(bucket).entries()) == names
    assert "continuation-token" in proxy.requests[-1]


def test_a_link_moves_no_bytes_and_is_declined_past_the_limit(proxy, bucket, monkeypatch):
    folder = locate(bucket)
    folder.write("a", b"12345")
    assert folder.link("b", folder, "a")
    assert not [request for request in proxy.requests if request.startswith("GET")]
    monkeypatch.setattr(bucket_folder, "_LARGEST_COPY", 4)
    assert not folder.link("c", folder, "a")


def test_a_copy_that_was_only_accepted_is_no_link(proxy, bucket):
    folder = locate(bucket)
    folder.write("a", b"12345")
    proxy.fail("^PUT .*/b", 202)
    assert not folder.link("b", folder, "a")


@pytest.mark.parametrize("replaced", [False, True])
def test_an_object_that_goes_under_a_reader_is_missing_not_damaged(bucket, replaced):
    folder = locate(bucket)
    folder.write("data", b"content")
    with folder.reader("data") as reader:
        folder.delete(["data"])
        if replaced:
            folder.write("data", b"CONTENT")
        with pytest.raises(CheckpointNotFoundError):
            reader.read(0, 7)


def test_a_writer_is_fenced_even_after_its_successor_has_left(bucket, monkeypatch):
    with locate(bucket).lock() as old:
        monkeypatch.setattr("socket.gethostname", lambda: "elsewhere")
        locate(bucket).lock().close()
        with pytest.raises(RunConflictError):
            old.check()


def test_a_lock_that_was_copied_with_a_live_run_does_not_hold_the_copy(bucket, disk):
    for number, original in enumerate([locate(disk), locate(bucket)]):
        with original.lock():
            copy = locate(f"{bucket}-{number}")
            copy.write(LOCK, original.read(LOCK, 1000))
            copy.lock().close()


def test_a_missing_bucket_is_never_an_empty_folder(bucket):
    assert_everything_fails(locate("s3://no-such-bucket/run"), "NoSuchBucket")


def test_a_missing_container_is_never_an_empty_folder(container):
    assert_everything_fails(locate("az://no-such-container/run"), "ContainerNotFound")


def test_an_endpoint_that_is_no_store_is_never_an_empty_folder(proxy, bucket):
    proxy.fail("", 404)
    assert_everything_fails(locate(bucket), "404")


def test_refused_keys_are_an_error_that_does_not_show_them(bucket):
    assert_everything_fails(locate(bucket, {"key": KEY, "secret": "hunter2"}), "403.*credentials", "hunter2")
    assert_everything_fails(locate(bucket.replace("//", f"//{KEY}:hun/ter2@")), "403", "hun/ter2", "ter2", KEY)


def test_a_refused_signature_is_an_error_that_does_not_show_it(container, monkeypatch):
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_KEY")
    forged = azurite.signature().partition("sig=")[0] + "sig=hunter2"
    assert_everything_fails(locate(f"{container}?{forged}"), "403", "hunter2")


def test_a_reply_that_quotes_the_request_is_not_passed_on(proxy, bucket):
    body = f"<Error><Code>ExpiredToken</Code><Token-0>hunter2</Token-0><Key>{KEY}</Key></Error>"
    proxy.fail("", 400, body=body.encode())
    assert_everything_fails(locate(bucket), "400", "hunter2", KEY)


def test_an_unreachable_store_is_never_an_empty_folder(bucket):
    options = {"endpoint": f"http://127.0.0.1:{free_port()}", **QUICK}
    assert_everything_fails(locate(bucket, options), r"no answer from 127.0.0.1:\d+ \(Connection refused\)", SECRET)


def test_a_store_that_says_nothing_is_given_up_on(proxy, bucket):
    silence = threading.Event()
    proxy.fail("", lambda: silence.wait(60))
    try:
        with pytest.raises(StorageError, match="no answer"):
            locate(bucket, {"read_timeout": "50ms", **QUICK}).entries()
    finally:
        silence.set()


def test_a_forked_child_gets_an_error_not_a_hang(bucket):
    script = """
import os, sys
from relight._storage import locate
locate(sys.argv[1]).entries()
if os.fork():
    os.wait()
else:
    import signal; signal.alarm(30)
    locate(sys.argv[1]).entries()
"""
    done = subprocess.run([sys.executable, "-c", script, bucket], capture_output=True, text=True)
    assert "StorageError" in done.stderr
    assert "'spawn'" in done.stderr
