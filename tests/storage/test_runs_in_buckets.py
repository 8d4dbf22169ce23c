"""The public interface, with a URL for a path."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from support.minio import KEY, SECRET, free_port
from support.proxy import CUT, CUT_BODY, LOSE_REPLY

import relight
from relight._storage import locate

QUICK = {"retry_config": {"max_retries": 1}}
remote = pytest.mark.parametrize("place", ["bucket", "container"], indirect=True)


def training(seed, width=16):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.Dropout())
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


def train(state):
    state["optimizer"].zero_grad()
    state["model"](torch.randn(2, state["model"][0].in_features)).square().sum().backward()
    state["optimizer"].step()


def run(place, state, until, **options):
    with relight.Checkpointer(place, state, **options) as checkpointer:
        start = checkpointer.resume().step
        for step in range(start + 1, until + 1):
            train(state)
            checkpointer.save(step)
    return start


def assert_same(left, right):
    for name in left:
        expected, found = left[name].state_dict(), right[name].state_dict()
        torch.testing.assert_close(found.get("state", found), expected.get("state", expected), rtol=0, atol=0)


def files_in(folder):
    for name, entry in folder.entries().items():
        if entry.is_folder:
            yield from ((f"{name}/{path}", data) for path, data in files_in(folder.child(name)))
        else:
            yield name, folder.read(name, entry.size)


def copy_files(source, destination):
    for path, data in files_in(locate(source)):
        target = locate(f"{destination}/{path}")
        target.parent().create()
        target.parent().write(target.name, data)


def steps(place, **options):
    return [checkpoint.step for checkpoint in relight.list_checkpoints(place, **options)]


@remote
def test_a_run_resumes_exactly_and_is_pruned(place):
    unbroken = training(0)
    for _ in range(5):
        train(unbroken)
    assert run(place, training(0), until=3, keep=2) == 0
    resumed = training(1)
    assert run(place, resumed, until=5, keep=2) == 3
    assert_same(unbroken, resumed)
    assert steps(place) == [4, 5]
    assert sorted(locate(place).entries()) == ["step-00000004", "step-00000005"]


@remote
def test_saving_again_replaces_a_checkpoint_and_its_files(place):
    relight.save({"x": torch.zeros(3)}, place)
    first = set(locate(place).entries())
    relight.save({"x": torch.ones(3)}, place)
    assert torch.equal(relight.load(place)["x"], torch.ones(3))
    assert first & set(locate(place).entries()) == {"checkpoint.json"}


def test_a_run_copied_file_by_file_goes_on_in_either_place(disk, bucket, tmp_path):
    run(disk, training(0), until=1)
    copy_files(disk, bucket)
    assert run(bucket, training(1), until=2) == 1
    copy_files(bucket, tmp_path / "back")
    travelled, stayed = training(2), training(3)
    assert run(tmp_path / "back", travelled, until=3) == 2
    run(disk, stayed, until=3)
    assert_same(stayed, travelled)


def test_a_second_writer_is_refused_here_and_takes_over_from_elsewhere(bucket, monkeypatch):
    with relight.Checkpointer(bucket, training(0), background=False, keep=1) as old:
        old.save(1)
        with pytest.raises(relight.RunConflictError):
            run(bucket, training(1), until=2)
        monkeypatch.setattr("socket.gethostname", lambda: "elsewhere")
        successor = training(1)
        run(bucket, successor, until=2)
        before = dict(files_in(locate(bucket)))
        for step in (2, 3):
            with pytest.raises(relight.RunConflictError):
                old.save(step)
    assert dict(files_in(locate(bucket))) == before


def test_a_run_outlasts_a_faulty_network(proxy, bucket):
    rules = [
        proxy.fail("partNumber", 500, times=2),
        proxy.fail("partNumber", CUT, times=1),
        proxy.fail("list-type", 503, times=2),
        proxy.fail(r"^PUT .*checkpoint\.json", LOSE_REPLY, times=1),
        proxy.fail(r"^GET .*\.safetensors", CUT_BODY, times=2),
    ]
    saved, resumed = training(0, width=1500), training(1, width=1500)
    run(bucket, saved, until=1)
    assert run(bucket, resumed, until=1) == 1
    assert_same(saved, resumed)
    assert [rule.hits for rule in rules] == [rule.times for rule in rules]


def test_a_failed_save_leaves_the_last_checkpoint_and_no_debris(proxy, bucket, minio):
    state, uploads = training(0, width=1500), minio.unfinished_uploads()
    run(bucket, state, until=1)
    before = dict(files_in(locate(bucket)))
    proxy.fail("optimizer.*partNumber=2", 500)
    with pytest.raises(relight.StorageError, match="500"):
        run(bucket, state, until=2, keep=1, storage_options=QUICK)
    assert dict(files_in(locate(bucket))) == before
    assert minio.unfinished_uploads() <= uploads


def test_a_commit_whose_outcome_is_unknown_keeps_its_data(proxy, bucket):
    relight.save({"x": torch.zeros(3)}, bucket)

    def go_blind():
        proxy.fail(r"^(PUT|GET) .*checkpoint\.json", 503, times=4)

    # The PUT is carried out, its reply is lost, and the root can't be read back for a while.
    proxy.fail(r"^PUT .*checkpoint\.json", LOSE_REPLY, times=1, then=go_blind)
    with pytest.raises(relight.StorageError):
        relight.save({"x": torch.ones(3)}, bucket, storage_options=QUICK)
    proxy.rules.clear()
    assert torch.equal(relight.load(bucket)["x"], torch.ones(3))


@pytest.mark.parametrize("fault", ["no bucket", "wrong keys", "unreachable", "unreadable data"])
def test_a_store_that_fails_never_starts_a_run_afresh_or_from_an_older_step(proxy, bucket, fault):
    run(bucket, training(0), until=2)
    place = "s3://no-such-bucket/run" if fault == "no bucket" else bucket
    options = {"wrong keys": {"secret": "wrong"}, "unreachable": {"endpoint": f"http://127.0.0.1:{free_port()}"}}
    options = QUICK | options.get(fault, {})
    proxy.fail(r"^GET .*step-00000002/.*\.safetensors", 503)
    with pytest.raises(relight.StorageError):
        run(place, training(1), until=0, storage_options=options)
    with pytest.raises(relight.StorageError):
        relight.load(place, storage_options=options)


def test_no_secret_is_stored_or_shown(bucket):
    url = bucket.replace("//", f"//{KEY}:{SECRET}@")
    run(url, training(0), until=1, storage_options={"secret": SECRET})
    checkpoint = relight.open(url)
    assert str(checkpoint.path) == f"{bucket}/step-00000001"
    assert SECRET not in repr(checkpoint)
    assert not [path for path, data in files_in(locate(bucket)) if SECRET.encode() in data]


def test_an_empty_prefix_holds_no_checkpoint(bucket):
    assert steps(bucket) == []
    with pytest.raises(relight.CheckpointNotFoundError, match=bucket):
        relight.load(bucket)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    ("kind", "save"),
    [
        ("torch", torch.save),
        ("safetensors", save_file),
        ("dcp", lambda weights, path: dcp.save(weights, checkpoint_id=path, no_dist=True)),
    ],
)
def test_another_tools_checkpoint_is_read_from_a_bucket(bucket, tmp_path, kind, save):
    saved, live = training(0)["model"], training(1)["model"]
    save(saved.state_dict(), tmp_path / "theirs")
    copy_files(tmp_path, bucket)
    assert relight.open(f"{bucket}/theirs").format == kind
    relight.restore({"model": live}, f"{bucket}/theirs")
    assert_same({"model": saved}, {"model": live})


def test_a_checkpoint_is_converted_from_bucket_to_bucket(bucket, tmp_path):
    saved, live = training(0)["model"], training(1)["model"]
    torch.save(saved.state_dict(), tmp_path / "theirs.pt")
    copy_files(tmp_path, bucket)
    relight.convert(f"{bucket}/theirs.pt", f"{bucket}/ours")
    assert relight.open(f"{bucket}/ours").format == "relight"
    relight.restore({"model": live}, f"{bucket}/ours")
    assert_same({"model": saved}, {"model": live})
