# Development is on one torch release. The package itself accepts the range in pyproject.toml.
TORCH ?= torch==2.13.0
PYTHON ?= python3
VENV ?= .venv
PY := $(VENV)/bin/python
JOBS ?= 2
PYTEST := OMP_NUM_THREADS=1 $(PY) -m pytest -q -n $(JOBS) --dist worksteal --ignore tests/ascend
CORE_TESTS := tests/core tests/rules tests/scale tests/training tests/faults

.PHONY: setup demo test test-slow test-all models test-torch lint bench scaling
.DEFAULT_GOAL := test

setup: $(VENV)/.ready

$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PY) -m pip install -q "$(TORCH)" -e ".[dev]"
	touch $@

demo: setup
	$(PY) -m fxvae decode --model sd --size 256x256 --ranks 2 --check -o demo.png

test: setup
	$(PYTEST) -m "not slow and not exhaustive and not browser" $(TESTS)

test-slow: setup
	$(PYTEST) -m "slow and not exhaustive"

test-all: setup
	$(PYTEST) -m "not browser"

# The core tests on the oldest and the newest torch that pyproject.toml accepts.
OTHER_TORCHES ?= 2.11.0 2.14.1
test-torch:
	for version in $(OTHER_TORCHES); do \
		$(MAKE) test VENV=.venv-$$version TORCH=torch==$$version TESTS="$(CORE_TESTS)" || exit; \
	done

models: setup
	$(PYTEST) -p tests.model_table tests/core/test_zoo.py::test_model

lint: setup
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy

# BENCH selects and configures, as in: make bench BENCH="bench/test_decode.py -k sd --device cuda"
BENCH ?= bench
bench: $(VENV)/.bench
	$(PY) -m pytest -q $(BENCH)

scaling: $(VENV)/.bench
	$(PY) -m bench.scaling

$(VENV)/.bench: $(VENV)/.ready
	$(PY) -m pip install -q "$(TORCH)" -e ".[bench]"
	touch $@

include $(wildcard tests/*/*.mk)
