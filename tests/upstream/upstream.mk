# Other people's VAEs and serving frameworks, as their authors wrote them. docs/models.md and
# docs/frameworks.md say which repositories to clone.
COMPILER ?= auto
FRAMEWORKS := tests/upstream/frameworks
FRAMEWORKS_VENV ?= .venv-upstream

.PHONY: test-upstream test-upstream-models test-frameworks

test-upstream: test-upstream-models test-frameworks

test-upstream-models: $(VENV)/.upstream
	OMP_NUM_THREADS=1 $(PY) -m tests.upstream.check --compiler $(COMPILER) "$(UPSTREAM)" $(MODELS)

test-frameworks: $(FRAMEWORKS_VENV)/.ready-frameworks
	UPSTREAM="$(UPSTREAM)" OMP_NUM_THREADS=1 $(FRAMEWORKS_VENV)/bin/python -m pytest -q -rP \
		--timeout 1800 $(or $(TESTS),$(FRAMEWORKS)/check_*.py)

$(VENV)/.upstream: $(VENV)/.ready
	$(PY) -m pip install -q einops loguru
	touch $@

$(FRAMEWORKS_VENV)/.ready-frameworks: pyproject.toml $(FRAMEWORKS)/*.txt
	$(PYTHON) -m venv $(FRAMEWORKS_VENV)
	$(FRAMEWORKS_VENV)/bin/python -m pip install -q -r $(FRAMEWORKS)/requirements.txt -e .
	$(FRAMEWORKS_VENV)/bin/python -m pip install -q --no-deps -r $(FRAMEWORKS)/frameworks.txt
	touch $@
