# Development is on one torch release. The package itself accepts the range in pyproject.toml.
TORCH ?= torch==2.13.0
# Other releases to install in place of the newest.
PINS ?=
PYTHON ?= python3
VENV ?= .venv
PY := $(VENV)/bin/python
JOBS ?= 2
PYTEST := OMP_NUM_THREADS=1 $(PY) -m pytest -q -n $(JOBS) --dist worksteal --ignore tests/targets/ascend
CORE_TESTS := tests/test_*.py $(addprefix tests/,support geometry cost capture simplify partition \
	optimize lower targets runtime)
# Each stage of the compiler on simulated ranks, generated programs, and both compatibility promises.
QUICK_TESTS := $(addprefix tests/,support geometry capture simplify partition/rules \
	partition/test_verify.py partition/test_fallback.py partition/test_search.py cost/test_time.py \
	fuzz runtime/sync/test_consistency.py aot/test_version_1.py test_interface.py \
	test_passes.py test_options.py test_docs.py)

.PHONY: setup demo seams check test-quick test test-slow test-ci test-all models test-torch test-core \
	lint bench predict profile
.DEFAULT_GOAL := test

setup: $(VENV)/.ready

$(VENV)/.ready: pyproject.toml
	test -x $(PY) || $(PYTHON) -m venv $(VENV)
	$(PY) -m pip install -q "$(TORCH)" $(PINS) -e ".[dev]"
	touch $@

demo: $(VENV)/.demo
	$(PY) examples/demo.py

seams: $(VENV)/.demo
	$(PY) examples/seams.py docs/seams.jpg

# The inner loop. `make test` and CI also run all of it.
check: setup
	$(MAKE) -j2 --output-sync lint test-quick

test-quick: setup
	$(PYTEST) -m "not slow and not exhaustive" $(QUICK_TESTS)

test: setup
	$(PYTEST) -m "not slow and not exhaustive and not browser" $(TESTS)

test-slow: setup
	$(PYTEST) -m "slow and not exhaustive"

# Both in one run, so that they share its ranks and its caches.
test-ci: setup
	$(PYTEST) -m "not exhaustive and not browser"

test-all: setup
	$(PYTEST) -m "not browser"

# The core tests and one pipeline, on the oldest releases that pyproject.toml accepts and on the
# newest torch that has been tested.
test-torch:
	$(MAKE) test-core VENV=.venv-oldest TORCH=torch==2.10.0 PINS="diffusers==0.37.0 av==16.1.0"
	$(MAKE) test-core VENV=.venv-newest TORCH=torch==2.14.1

test-core: setup
	$(PYTEST) -m "not slow and not exhaustive" $(CORE_TESTS)
	$(PYTEST) tests/frontend/test_pipelines.py

models: setup
	$(PYTEST) -p tests.model_table tests/test_zoo.py::test_model tests/test_zoo.py::test_audio

lint: setup
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(VENV)/bin/lint-imports --no-cache --no-logo
	$(PY) -m mypy

# BENCH selects and configures, as in: make bench BENCH="bench/test_decode.py -k sd --device cuda"
BENCH ?= bench
bench: $(VENV)/.bench
	$(PY) -m pytest -q $(BENCH)

# As in: make predict PREDICT="--model sdxl --size 2048x2048 --gpu a100"
predict: setup
	$(PY) -m bench.prediction $(PREDICT)

profile: $(VENV)/.bench
	$(PY) -m bench.profile

$(VENV)/.bench $(VENV)/.demo: $(VENV)/.%: $(VENV)/.ready
	$(PY) -m pip install -q "$(TORCH)" -e ".[$*]"
	touch $@

include $(wildcard tests/*/*.mk tests/*/*/*.mk)
