"""A real MinIO on the loopback interface, with made-up keys."""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

ENVS = Path(__file__).resolve().parents[2] / ".envs"
KEY, SECRET, BUCKET = "relight-test-key", "relight-test-secret", "checkpoints"
SETTINGS = {
    "MINIO_ROOT_USER": KEY,
    "MINIO_ROOT_PASSWORD": SECRET,
    "MINIO_UPDATE": "off",
    "MINIO_BROWSER": "off",
    "MINIO_CALLHOME_ENABLE": "off",
}


def binary():
    return shutil.which("minio") or shutil.which("minio", path=ENVS / "minio" / "bin")


@dataclass(frozen=True)
class Minio:
    port: int
    data: Path

    @property
    def endpoint(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def environment(self):
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
            "AWS_ALLOW_HTTP": "true",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    @property
    def options(self):
        return {"endpoint": self.endpoint, "access_key_id": KEY, "secret_access_key": SECRET}

    def fresh_url(self):
        return f"s3://{BUCKET}/{secrets.token_hex(6)}"

    def unfinished_uploads(self):
        # By their records, which an abort removes; a part that was still arriving can leave an empty folder.
        return set(self.data.glob(".minio.sys/multipart/*/*/xl.meta"))


@contextlib.contextmanager
def running():
    """Starts a server that has the one bucket `BUCKET`, and deletes its data afterwards."""
    with tempfile.TemporaryDirectory(prefix="minio-") as home:
        server = Minio(free_port(), Path(home, "data"))
        (server.data / BUCKET).mkdir(parents=True)
        command = [binary(), "server", server.data, "--address", f"127.0.0.1:{server.port}"]
        with serving(command, Path(home), SETTINGS, lambda: _fetch(f"{server.endpoint}/minio/health/cluster")):
            yield server


@contextlib.contextmanager
def serving(command, home, settings, probe):
    """Runs a server, and enters once `probe` stops raising `OSError`."""
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), **settings}
    with open(home / "log", "wb") as log:
        process = subprocess.Popen(command, env=environment, cwd=home, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 120
        while True:
            try:
                probe()
                break
            except OSError as error:
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{command[0]} did not start:\n{(home / 'log').read_text()}") from error
                time.sleep(0.1)
        yield
    finally:
        process.kill()
        process.wait()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _fetch(url):
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=5).close()
