"""URLs and `storage_options`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import azurite
from support.minio import BUCKET, KEY, SECRET, free_port

from relight import StorageError
from relight._storage import locate, urls
from relight._storage.bucket.settings import resolve


def assert_usable(folder):
    folder.write("file", b"content")
    assert folder.read("file", 10) == b"content"


@pytest.mark.parametrize(
    ("text", "cloud", "root", "key"),
    [
        ("s3://b", "aws", "s3://b", ""),
        ("S3A://b//runs/./gpt/", "aws", "s3a://b", "runs/gpt"),
        ("s3://b/me@host:1/x", "aws", "s3://b", "me@host:1/x"),
        ("s3://id:hun/t@er2@b/me@host", "aws", "s3://b", "me@host"),
        ("gs://b/x", "google", "gs://b", "x"),
        ("gcs://b/x", "google", "gcs://b", "x"),
        ("az://b/x?sv=1&sig=hun/ter2", "azure", "az://b", "x"),
        ("abfss://b@me.dfs.core.windows.net/x", "azure", "abfss://b@me.dfs.core.windows.net", "x"),
    ],
)
def test_a_url_is_split_and_keeps_its_secrets_apart(text, cloud, root, key):
    url = urls.parse(text)
    assert (url.cloud, url.root, url.bucket, url.key) == (cloud, root, "b", key)
    assert "hun" not in repr(url)


@pytest.mark.parametrize(
    "path",
    [
        *["hdfs://me:hunter2@b/x", "https://b/x?sig=hunter2", "simplecache::s3://b/x", "file://host/x"],
        *["s3://", "s3:///x", "s3://hunter2@b/x", "s3://b/x?sig=hunter2", "s3://b/../x", "gs://me:hunter2@b/x"],
        *[Path("s3://me:hunter2@b/x"), Path("gs://b/x").absolute(), Path("hdfs://b/x")],
    ],
    ids=lambda path: str(path)[-24:],
)
def test_a_url_that_is_unknown_or_mangled_never_becomes_a_local_folder(path):
    with pytest.raises(ValueError) as caught:
        urls.parse(os.fspath(path))
    assert "hunter2" not in str(caught.value)


def test_local_paths_stay_local(tmp_path):
    target = tmp_path / "a b"
    for path in (target.as_uri(), Path(target.as_uri()), f"file://localhost{target}"):
        assert locate(path).location == str(target)
    for path in ("runs/12:30:00/x", "gpt:small", "s3"):
        assert locate(path, {"key": "meant for a mirror"}).location == path


def test_a_local_run_never_imports_obstore():
    script = "import sys; from relight._storage import locate; locate('.').entries(); print('obstore' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_the_top_of_a_bucket_is_a_folder(bucket):
    assert_usable(locate(bucket))
    top = locate(f"s3://{BUCKET}/")
    assert top.parent().stat(top.name).is_folder
    assert top.entries()[locate(bucket).name].is_folder


@pytest.mark.parametrize(
    "spell",
    [
        lambda endpoint: {"access_key_id": KEY, "secret_access_key": SECRET, "endpoint": endpoint, "allow_http": True},
        lambda endpoint: {"AWS_ACCESS_KEY_ID": KEY, "aws_secret_access_key": SECRET, "AWS_ENDPOINT_URL": endpoint},
        lambda endpoint: {"key": KEY, "secret": SECRET, "token": None, "anon": False, "endpoint_url": endpoint},
        lambda endpoint: {"key": KEY, "secret": SECRET, "client_kwargs": {"endpoint_url": endpoint}},
        lambda endpoint: {
            "config": {"endpoint": endpoint},
            "client_options": {"allow_http": True, "timeout": "30s"},
            "credential_provider": lambda: {"access_key_id": KEY, "secret_access_key": SECRET, "expires_at": None},
        },
    ],
)
def test_options_in_any_spelling_win_over_the_environment(bucket, minio, monkeypatch, spell):
    monkeypatch.delenv("AWS_ALLOW_HTTP")
    for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
        monkeypatch.setenv(name, "another-account")
    assert_usable(locate(bucket, spell(minio.endpoint)))


def test_keys_in_a_url_are_used_and_dropped_from_its_location(bucket, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-account")
    folder = locate(bucket.replace("//", f"//{KEY}:{SECRET}@"))
    assert_usable(folder)
    assert folder.location == bucket


@pytest.mark.parametrize("options", [{"sekret": "hunter2"}, {"endpoint": "http://me:hunter2@127.0.0.1:1"}])
def test_wrong_options_are_refused_at_once(bucket, options):
    with pytest.raises(ValueError, match=next(iter(options))) as caught:
        locate(bucket, options)
    assert "hunter2" not in str(caught.value)
    assert caught.value.__context__ is None


def test_azure_takes_a_signature_or_a_connection_string(container, azure_endpoint, monkeypatch):
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_KEY")
    signed = locate(f"{container}/a?{azurite.signature()}")
    assert_usable(signed)
    assert signed.location == f"{container}/a"
    text = f"AccountName={azurite.ACCOUNT};AccountKey={azurite.KEY};BlobEndpoint={azure_endpoint};"
    assert resolve(urls.parse(container), {"connection_string": text}).config["account_key"] == azurite.KEY
    assert_usable(locate(f"{container}/b", {"connection_string": text}))


def test_google_requests_go_to_the_given_endpoint_with_the_given_token(proxy, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in [name for name in os.environ if name.startswith(("GOOGLE_", "SERVICE_ACCOUNT"))]:
        monkeypatch.delenv(name)
    proxy.fail("", 403)
    with pytest.raises(StorageError, match=r"gs://b/run.*403"):
        locate("gs://b/run", {"endpoint_url": proxy.endpoint, "token": "made-up", "project": "p"}).entries()
    assert proxy.headers[0]["authorization"] == "Bearer made-up"
