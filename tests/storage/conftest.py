import errno
import fcntl
import os
import secrets
import socket

import pytest
from support import azurite
from support.proxy import Proxy
from support.quirky_store import QuirkyStore

from relight._storage import locate


@pytest.fixture(scope="session")
def azure_endpoint():
    if not azurite.binary():
        pytest.skip("needs node, and `azurite-blob` on PATH or in .envs/azurite (npm's azurite)")
    with azurite.running() as endpoint:
        yield endpoint


@pytest.fixture
def container(azure_endpoint, monkeypatch):
    """An unused "az://..." folder on Azurite, with the environment set."""
    for name in [name for name in os.environ if name.startswith("AZURE_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", azure_endpoint)
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", azurite.ACCOUNT)
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", azurite.KEY)
    return f"az://{azurite.CONTAINER}/{secrets.token_hex(6)}"


@pytest.fixture
def disk(tmp_path):
    return str(tmp_path / "run")


@pytest.fixture
def plain_disk(disk, monkeypatch):
    """A file system without direct I/O, `flock`, `fallocate` or hard links, whose writes come up short."""

    def refuse(*args, **kwargs):
        raise OSError(errno.EOPNOTSUPP, os.strerror(errno.EOPNOTSUPP))

    def short_write(fd, data, offset, pwrite=os.pwrite):
        if fcntl.fcntl(fd, fcntl.F_GETFL) & getattr(os, "O_DIRECT", 0):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        return pwrite(fd, data[: len(data) // 2 + 1], offset)

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(os, "posix_fallocate", refuse, raising=False)
    monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr(os, "pwrite", short_write)
    return disk


@pytest.fixture(params=["disk", "plain_disk", "bucket", "container"])
def place(request):
    """The path or URL of an unused folder, on each back end in turn."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def folder(place):
    folder = locate(place)
    folder.create()
    return folder


@pytest.fixture
def proxy(minio, bucket, monkeypatch):
    """Stands between `bucket` and its server."""
    with Proxy(minio.port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A user with no credentials and no cloud's command line, whose libraries can reach only this machine."""
    for name in list(os.environ):
        if name.upper().startswith(("AWS_", "GOOGLE_", "AZURE_", "CLOUDSDK_", "BOTO_")) or "PROXY" in name.upper():
            monkeypatch.delenv(name)
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("BOTO_CONFIG", os.devnull)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "AzureCliCredential")
    elsewhere, look_up = [], socket.getaddrinfo

    def look_up_only_loopback(host, *args, **kwargs):
        if host != "127.0.0.1":
            elsewhere.append(host)
            raise OSError(f"a test may not reach {host}")
        return look_up(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", look_up_only_loopback)
    yield tmp_path
    assert elsewhere == []


@pytest.fixture
def store(home):
    with QuirkyStore() as store:
        yield store
