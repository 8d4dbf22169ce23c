# Resumes the optimizers of other libraries. They go in a folder of their own, and use the torch in .venv.

ZOO := $(CURDIR)/.envs/optimizers
ZOO_PACKAGES := pytorch_optimizer==4.1.0 torchao==0.18.0 bitsandbytes==0.51.0 schedulefree==1.4.1 \
	tensordict==0.16.1 importlib_metadata orjson pyvers zipp

.PHONY: test-optimizers

test-optimizers: $(ZOO)/.ready .venv/.test
	PYTHONPATH=$(ZOO) RELIGHT_ZOO=1 RELIGHT_TORTURE=1 $(PYTHON) -m pytest --timeout 1800 tests/zoo tests/state/test_exactness.py

$(ZOO)/.ready: optimizers.mk | $(VENV)
	$(PYTHON) -m pip install --quiet --upgrade --no-deps --target $(ZOO) $(ZOO_PACKAGES)
	touch $@
