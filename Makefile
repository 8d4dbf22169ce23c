# Every target sets up what it needs, in .venv and .envs.

SYSTEM_PYTHON ?= python3
PYTHON := .venv/bin/python
INSTALL := $(PYTHON) -m pip install --quiet --constraint constraints.txt
VENV := .venv/.ready
ON_GPU := PYTHONPATH=src:$$PYTHONPATH $(or $(GPU_PYTHON),$(PYTHON))
BENCHMARKS ?= race first_save lost_time growth memory loader ranks replicas scale scale_nodes convert average torch_file object_store fewer_bytes listing trainer snapshots

export GLOO_SOCKET_IFNAME ?= $(if $(filter Darwin,$(shell uname)),lo0,lo)

.PHONY: test test-slow test-gpu demo lint bench torture servers reference

test: lint servers
	$(PYTHON) -m pytest --numprocesses 2 --dist worksteal -m 'not slow'

test-slow: .venv/.test servers
	RELIGHT_TORTURE=1 $(PYTHON) -m pytest -m slow

# With GPU_PYTHON=python, it uses an environment of your own, which needs pytest, pytest-timeout, hypothesis and cloudpickle.
test-gpu: $(if $(GPU_PYTHON),,.venv/.test .venv/.bench)
	@$(ON_GPU) -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "This torch finds no CUDA device.")'
	$(ON_GPU) -m pytest tests/gpu tests/devices/test_accelerator.py -k 'not simulated'
	$(ON_GPU) -m benchmarks.race --device cuda

demo: $(VENV)
	$(PYTHON) examples/demo.py

lint: .venv/.test
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	.venv/bin/lint-imports

reference: .venv/.test
	$(PYTHON) tools/reference.py

bench: .venv/.bench servers
	set -e; for name in $(BENCHMARKS); do echo "== $$name"; $(PYTHON) -m benchmarks.$$name; done
	$(PYTHON) -m benchmarks.chart

torture: .venv/.test servers
	RELIGHT_TORTURE=1 $(PYTHON) -m pytest tests/torture --capture=no

$(VENV): pyproject.toml constraints.txt
	$(SYSTEM_PYTHON) -m venv .venv
	$(INSTALL) 'pip>=25.1'
	$(INSTALL) --editable .
	touch $@

.venv/.test .venv/.bench: .venv/.%: $(VENV)
	$(INSTALL) --group $*
	touch $@

# Real object stores for the tests, which skip with a reason if one can't be had.
servers:
	@command -v minio >/dev/null || test -x .envs/minio/bin/minio \
		|| micromamba create --yes --quiet --prefix $(CURDIR)/.envs/minio --channel conda-forge minio-server \
		|| echo "MinIO could not be installed (it needs micromamba), so the S3 tests will be skipped."
	@test -x .envs/azurite/node_modules/.bin/azurite-blob \
		|| npm install --silent --no-audit --no-fund --prefix .envs/azurite azurite \
		|| echo "Azurite could not be installed (it needs npm), so the Azure tests will be skipped."

include clusters.mk envs.mk interop.mk optimizers.mk
