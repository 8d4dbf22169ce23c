"""The ways in which real stores differ from MinIO."""

import pytest
import torch
from safetensors.torch import save
from support.quirky_store import error

import relight
from relight._storage import locate
from relight._storage.bucket import regions

STATE = {"weight": torch.arange(4.0)}


def is_conditional_write(request):
    return request.method == "PUT" and ("If-Match" in request.headers or "If-None-Match" in request.headers)


@pytest.mark.parametrize(("status", "code"), [(301, "PermanentRedirect"), (400, "AuthorizationHeaderMalformed")])
def test_a_bucket_in_another_region_is_found_once(store, status, code):
    moved = error(status, code, x_amz_bucket_region="eu-west-1")
    store.quirk = lambda request: None if request.signer[1] == "eu-west-1" else moved
    relight.save(STATE, "s3://b/one", storage_options=store.options)
    assert [request.signer[1] for request in store.requests[:3]] == ["us-east-1", None, "eu-west-1"]
    assert {request.signer[1] for request in store.requests[3:]} == {"eu-west-1"}
    assert torch.equal(relight.load("s3://b/one", storage_options=store.options)["weight"], STATE["weight"])


@pytest.mark.parametrize("headers", [{}, {"x_amz_bucket_region": "eu-west-1"}])
def test_a_redirect_that_leads_nowhere_says_to_set_the_region(store, headers):
    store.quirk = lambda request: error(301, "PermanentRedirect", **headers)
    with pytest.raises(relight.StorageError, match="set `region`"):
        relight.list_checkpoints("s3://b/run", storage_options=store.options)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("https://s3.amazonaws.com", "https://s3.eu-west-1.amazonaws.com"),
        ("https://s3.dualstack.us-east-1.amazonaws.com", "https://s3.dualstack.eu-west-1.amazonaws.com"),
    ],
)
def test_an_endpoint_of_amazons_moves_with_the_region(before, after):
    assert regions.moved_to("eu-west-1", {"endpoint": before})["endpoint"] == after


def like_ceph(request):
    if request.method == "PUT" and '"' in request.headers.get("If-Match", ""):
        return error(412, "PreconditionFailed")
    return None


def test_a_store_that_wants_tags_without_quotes_replaces_files(store):
    store.quirk = like_ceph
    folder = locate("s3://b/run", store.options)
    for replacing, data in [(None, b"1"), (b"1", b"2"), (b"2", b"3")]:
        folder.publish("root", data, replacing)
    assert store.objects == {"run/root": b"3"}
    assert len([request for request in store.requests if like_ceph(request)]) == 1


@pytest.mark.parametrize("quoted", [True, False])
def test_a_rival_still_wins_on_such_a_store(store, quoted):
    def let_rival_in(request):
        if request.method == "PUT" and ('"' in request.headers["If-Match"]) == quoted:
            store.objects["run/root"] = b"theirs"
        return like_ceph(request)

    store.objects["run/root"], store.quirk = b"old", let_rival_in
    with pytest.raises(relight.RunConflictError):
        locate("s3://b/run", store.options).publish("root", b"ours", b"old")
    assert store.objects["run/root"] == b"theirs"


def test_a_store_without_conditional_writes_works_and_says_what_that_risks(store):
    store.quirk = lambda request: error(501, "NotImplemented") if is_conditional_write(request) else None
    with (
        pytest.warns(relight.CheckpointWarning, match="no conditional writes") as caught,
        relight.Checkpointer("s3://b/run", dict(STATE), storage_options=store.options) as checkpointer,
    ):
        checkpointer.save(1)
    assert len(caught) == 1

    accepted = store.options | {"conditional_put": "disabled"}
    with relight.Checkpointer("s3://b/run", dict(STATE), keep=1, storage_options=accepted) as checkpointer:
        assert checkpointer.resume().step == 1
        checkpointer.save(2)
    assert [found.step for found in relight.list_checkpoints("s3://b/run", storage_options=accepted)] == [2]
    with pytest.raises(relight.RunConflictError):
        locate("s3://b/run/step-00000002", accepted).publish("checkpoint.json", b"ours", None)


@pytest.mark.parametrize("name", ["model.safetensors", "model.pt"])
def test_one_file_loads_with_only_the_right_to_read_it(store, home, name):
    torch.save(STATE, home / "saved")
    store.objects[f"models/{name}"] = (home / "saved").read_bytes() if name.endswith(".pt") else save(STATE)
    store.quirk = lambda request: None if request.key == f"models/{name}" else error(403, "AccessDenied")
    loaded = relight.load(f"s3://b/models/{name}", storage_options=store.options)
    assert torch.equal(loaded["weight"], STATE["weight"])
    with pytest.raises(relight.StorageError, match="403"):
        relight.list_checkpoints("s3://b/models", storage_options=store.options)


def test_azures_entry_for_a_folder_goes_once_it_is_empty(container):
    import obstore

    run = locate(container)
    for name in ("empty", "full"):  # This is how a hierarchical namespace shows a folder.
        obstore.put(run._client.store, run._at(name), b"", attributes={"hdi_isfolder": "true"})
    run.child("full").write("data", b"content")
    run.write("file", b"")
    for name in ("empty", "full", "file", "absent"):
        run.child(name).delete_if_empty()
    assert sorted(run.entries()) == ["file", "full"]
    assert run._head("full")


def test_folders_that_outlive_their_files_do_not_make_saves_dearer(store):
    def keep_folders(request):
        if request.method == "PUT":
            store.objects.setdefault(request.key.rpartition("/")[0] + "/", b"")

    store.quirk, costs = keep_folders, []
    options = {"keep": 1, "background": False, "storage_options": store.options}
    with relight.Checkpointer("s3://b/run", dict(STATE), **options) as checkpointer:
        for step in range(1, 7):
            store.requests.clear()
            checkpointer.save(step)
            costs.append(len(store.requests))
    assert costs[-1] == costs[2], costs


def test_such_a_folder_is_listed_again_once_someone_writes_there(store):
    store.objects["run/step/"] = b""
    run = locate("s3://b/run", store.options)
    run.child("step").delete_if_empty()
    assert run.entries() == {}
    store.objects["run/step/data"] = b"theirs"
    assert list(run.entries()) == ["step"]
