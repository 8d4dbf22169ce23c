# Round trips through the real DeepSpeed, fairseq and timm, and published weights. Each tool has a folder under
# .envs/, which is made on first use. relight isn't installed there: the tools see only the files.

FAIRSEQ := $(CURDIR)/.envs/fairseq
DEEPSPEED := $(CURDIR)/.envs/deepspeed
TIMM := $(CURDIR)/.envs/timm

.PHONY: test-interop bench-deepspeed

# On Intel's processors, MKL otherwise rounds by where a weight lies in memory, which DeepSpeed's stage 3 changes.
test-interop: $(DEEPSPEED)/.ready $(FAIRSEQ)/.ready $(TIMM)/.ready .venv/.test
	MKL_CBWR=COMPATIBLE RELIGHT_INTEROP=1 $(PYTHON) -m pytest tests/interop

bench-deepspeed: $(DEEPSPEED)/.ready
	$(PYTHON) -m benchmarks.zero --libraries $(DEEPSPEED)

# DeepSpeed shares the torch of .venv, and is only on the path of the processes that train with it.
$(DEEPSPEED)/.ready: | .venv/.test
	$(PYTHON) -m pip install --quiet --upgrade --target $(DEEPSPEED) \
		einops hjson msgpack ninja psutil py-cpuinfo pydantic tqdm wheel
	PYTHONPATH=$(DEEPSPEED) DS_ACCELERATOR=cpu $(PYTHON) -m pip install --quiet --target $(DEEPSPEED) \
		--no-deps --no-build-isolation deepspeed==0.19.9
	touch $@

$(FAIRSEQ)/.ready:
	micromamba create --yes --quiet --prefix $(FAIRSEQ) --channel conda-forge \
		python=3.10 fairseq=0.12.3 'pytorch=2.3*=cpu_generic*' 'numpy<1.24' 'setuptools<70' 'pip<24.1'
	touch $@

$(TIMM)/.ready:
	micromamba create --yes --quiet --prefix $(TIMM) --channel conda-forge \
		python=3.11 'pytorch=2.13*=cpu_generic*' 'torchvision=0.28*=cpu*' pyyaml pip safetensors
	$(TIMM)/bin/python -m pip install --quiet --no-deps timm==1.0.32
	touch $@
