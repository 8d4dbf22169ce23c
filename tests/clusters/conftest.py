import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def only_under_their_target():
    if os.environ.get("RELIGHT_CLUSTERS") != "1":
        pytest.skip("run by `make test-slurm` and `make test-mounts`")
