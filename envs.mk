# The tests on other versions of torch, Python and the other dependencies.
# Each has an environment under .envs/, which is made on first use.

OLDEST_TORCH := 2.9.1
NEWEST_TORCH := 2.14.1
TORCH_XLA := 2.9.0
NEWEST_PYTHON := 3.14
NEWEST_PYTHON_TORCH := 2.10.0
OLDEST := $(CURDIR)/.envs/oldest
NEWEST := $(CURDIR)/.envs/newest
LOWEST := $(CURDIR)/.envs/lowest
NEW_PYTHON := $(CURDIR)/.envs/python-$(NEWEST_PYTHON)
OLDEST_TRANSFORMERS := $(CURDIR)/.envs/transformers-oldest
TESTS ?= tests

.PHONY: test-oldest test-newest test-lowest test-newest-python test-xla test-oldest-transformers

test-oldest: $(OLDEST)/.ready
	$(OLDEST)/bin/python -m pytest $(TESTS)

test-newest: $(NEWEST)/.ready
	$(NEWEST)/bin/python -m pytest $(TESTS)

test-lowest: $(LOWEST)/.ready
	$(LOWEST)/bin/python -m pytest $(TESTS)

test-newest-python: $(NEW_PYTHON)/.ready
	$(NEW_PYTHON)/bin/python -m pytest $(TESTS)

# The pinned transformers is the newest that `attach` claims. The oldest goes in front of it, with what it needs.
test-oldest-transformers: $(OLDEST_TRANSFORMERS)/.ready
	PYTHONPATH=$(OLDEST_TRANSFORMERS) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		$(PYTHON) -m pytest -p pytest_timeout tests/integrations/test_trainer.py

$(OLDEST_TRANSFORMERS)/.ready: | .venv/.test
	$(PYTHON) -m pip install --quiet --upgrade --no-deps --target $(OLDEST_TRANSFORMERS) \
		transformers==5.3.0 tokenizers==0.22.2 huggingface-hub==1.33.0 httpx==0.28.1 httpcore==1.0.9 kernels==0.12.3
	touch $@

# torch_xla needs the libpython and the C++ runtime of that environment.
test-xla: $(OLDEST)/.xla-ready
	PYTHONPATH=$(OLDEST)/xla LD_LIBRARY_PATH=$(OLDEST)/lib PJRT_DEVICE=CPU TPU_SKIP_MDS_QUERY=1 \
		sh -c '$(OLDEST)/bin/python -c "import torch_xla" && $(OLDEST)/bin/python -m pytest tests/xla'

$(OLDEST)/bin/python $(LOWEST)/bin/python: %/bin/python:
	micromamba create --yes --quiet --prefix $* --channel conda-forge \
		python=3.11 'pip>=25.1' pytorch-cpu=$(OLDEST_TORCH)

$(OLDEST)/.ready: pyproject.toml | $(OLDEST)/bin/python
	$(OLDEST)/bin/python -m pip install --quiet torch==$(OLDEST_TORCH) --editable . --group test
	touch $@

# Apart from the other packages, because transformers and Accelerate switch to XLA wherever they can import it.
$(OLDEST)/.xla-ready: $(OLDEST)/.ready
	$(OLDEST)/bin/python -m pip install --quiet absl-py pyyaml requests
	$(OLDEST)/bin/python -m pip install --quiet --upgrade --no-deps --target $(OLDEST)/xla torch_xla==$(TORCH_XLA)
	touch $@

$(NEWEST)/bin/python: | $(VENV)
	$(PYTHON) -m venv --upgrade-deps $(NEWEST)

$(NEWEST)/.ready: pyproject.toml envs.mk | $(NEWEST)/bin/python
	$(NEWEST)/bin/python -m pip install --quiet torch==$(NEWEST_TORCH) --editable . --group test
	touch $@

# The versions are lowered afterwards, because some of the tests' own tools declare that they need newer ones.
$(LOWEST)/.ready: pyproject.toml tools/lowest_versions.py | $(LOWEST)/bin/python
	$(LOWEST)/bin/python -m pip install --quiet torch==$(OLDEST_TORCH) --editable . --group test
	$(LOWEST)/bin/python tools/lowest_versions.py > $(LOWEST)/lowest.txt
	$(LOWEST)/bin/python -m pip install --quiet --no-warn-conflicts --requirement $(LOWEST)/lowest.txt
	touch $@

$(NEW_PYTHON)/bin/python:
	micromamba create --yes --quiet --prefix $(NEW_PYTHON) --channel conda-forge \
		python=$(NEWEST_PYTHON) 'pip>=25.1' pytorch-cpu=$(NEWEST_PYTHON_TORCH)

$(NEW_PYTHON)/.ready: pyproject.toml | $(NEW_PYTHON)/bin/python
	$(NEW_PYTHON)/bin/python -m pip install --quiet torch==$(NEWEST_PYTHON_TORCH) --editable . --group test
	touch $@
