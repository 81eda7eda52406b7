# Other people's VAEs as their authors wrote them. docs/models.md says which repositories to clone.
COMPILER ?= auto

.PHONY: test-upstream

test-upstream: $(VENV)/.upstream
	OMP_NUM_THREADS=1 $(PY) -m tests.upstream.check --compiler $(COMPILER) "$(UPSTREAM)" $(MODELS)

$(VENV)/.upstream: $(VENV)/.ready
	$(PY) -m pip install -q einops loguru
	touch $@
