# The CUDA path with no GPU. docs/architecture.md says what that proves.
CUDA_TORCH ?= torch==2.14.1
CUDA_VENV ?= .venv-cuda
CUDA_STANDIN := $(abspath $(CUDA_VENV))/libcuda.so.1
# Inductor gets a cache of its own, so that nothing made for the stand-in reaches a real GPU.
CUDA_PYTHON = LD_PRELOAD=$(CUDA_STANDIN) TRITON_LIBCUDA_PATH=$(abspath $(CUDA_VENV)) \
	TORCHINDUCTOR_CACHE_DIR=$(abspath $(CUDA_VENV))/inductor \
	TORCHINDUCTOR_COMPILE_THREADS=1 OMP_NUM_THREADS=1 \
	$(CUDA_VENV)/bin/python
CUDA_PYTEST = $(CUDA_PYTHON) -m pytest -q -n $(JOBS) --dist worksteal
CUDA_INTERPRETED := $(addprefix tests/targets/cuda/test_,values.py tiles.py copies.py hash.py \
	attention_values.py)

.PHONY: test-cuda bench-cuda

# Triton either compiles or interprets, and chooses when it is imported.
test-cuda: $(CUDA_STANDIN)
	TRITON_INTERPRET=0 $(CUDA_PYTEST) tests/targets/cuda $(addprefix --ignore ,$(CUDA_INTERPRETED))
	TRITON_INTERPRET=1 STANDIN_COPIES=1 $(CUDA_PYTEST) $(CUDA_INTERPRETED)

bench-cuda: $(CUDA_STANDIN)
	$(CUDA_PYTHON) -m bench.host_time $(ROWS)

$(CUDA_VENV)/.cuda: pyproject.toml tests/targets/cuda/cuda.mk
	$(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/python -m pip install -q "$(CUDA_TORCH)" pytest pytest-timeout pytest-xdist -e .
	touch $@

$(CUDA_STANDIN): $(CUDA_VENV)/.cuda tests/targets/cuda/runtime.c tests/targets/cuda/standin.py
	$(CUDA_VENV)/bin/python tests/targets/cuda/standin.py $@
