# For whoever has one GPU. docs/architecture.md has the parts, and the way to a machine with no network.
DEVICE ?= cuda
PARTS ?= *
GPU_OUT ?= build/gpu
# A machine with a GPU brings its own torch, and may have no network to set anything up from.
GPU_PYTHON ?= $(if $(filter cpu,$(DEVICE)),$(PY),$(PYTHON))
# The machine that the kit is prepared for, and that test-gpu-kit imitates.
KIT_PYTHON ?= 3.12
KIT_TORCH ?= torch==2.11.0
BARE_PYTHON ?= python$(KIT_PYTHON)
BARE_VENV ?= .venv-bare

.PHONY: test-gpu gpu-kit test-gpu-kit

test-gpu: $(if $(filter $(PY),$(GPU_PYTHON)),setup)
	set -f; $(GPU_PYTHON) -m tests.gpu --device $(DEVICE) --out "$(GPU_OUT)" $(PARTS)

gpu-kit:
	$(PYTHON) -m tests.gpu.wheels $(KIT_PYTHON)

test-gpu-kit: gpu-kit $(BARE_VENV)/.bare
	HF_HUB_OFFLINE=1 $(MAKE) test-gpu DEVICE=cpu GPU_PYTHON=$(BARE_VENV)/bin/python

$(BARE_VENV)/.bare:
	$(BARE_PYTHON) -m venv $(BARE_VENV)
	$(BARE_VENV)/bin/python -m pip install -q "$(KIT_TORCH)"
	touch $@
