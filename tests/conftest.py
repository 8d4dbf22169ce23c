import os
from pathlib import Path

import hypothesis
import pytest
from support.warned import background_warnings_raised

# Everything that a test starts stays on this machine.
os.environ.update(GLOO_SOCKET_IFNAME="lo", AWS_EC2_METADATA_DISABLED="true")
os.environ.update(NO_GCE_CHECK="true", GOOGLE_APPLICATION_CREDENTIALS=os.devnull)
os.environ.update(AZURE_TOKEN_CREDENTIALS="EnvironmentCredential")
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Ranks are forked. They couldn't use CUDA if an import before the fork had asked the driver whether there is a GPU.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_warning_is_lost_in_the_background():
    with background_warnings_raised():
        yield


@pytest.fixture(scope="session")
def shared():
    """The folder of outside files beside the checkout."""
    path = Path(__file__).resolve().parents[2] / "shared"
    if not path.is_dir():
        pytest.skip("needs the ../shared folder")
    return path


@pytest.fixture(scope="session")
def scale():
    """A campaign's size: all of it under `make torture`, and a small share otherwise."""
    whole = os.environ.get("RELIGHT_TORTURE") == "1"
    return lambda count: count if whole else max(2, count // 50)


@pytest.fixture(scope="session")
def minio():
    from support import minio

    if not minio.binary():
        pytest.skip("needs `minio` on PATH or in .envs/minio/bin (conda-forge's minio-server)")
    with minio.running() as server:
        yield server


@pytest.fixture
def bucket(minio, monkeypatch):
    """An unused "s3://..." folder on MinIO, with the environment set for this process and its children."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in minio.environment.items():
        monkeypatch.setenv(name, value)
    return minio.fresh_url()


@pytest.fixture(scope="session")
def ranks():
    """Real processes in a gloo group: `ranks.run(n, function, *args)` gives the results by rank."""
    from support.ranks import Ranks

    return Ranks()
