# torchao stays out of the environment: diffusers would import it in every process that tests start.
TORCHAO := .vendor/torchao

.PHONY: test-torchao

test-torchao: $(TORCHAO)
	PYTHONPATH=$(TORCHAO) OMP_NUM_THREADS=1 $(PY) -m pytest -q tests/capture/torchao_weights.py

$(TORCHAO): | $(VENV)/.ready
	$(PY) -m pip install -q --no-deps --target $@ torchao==0.18.0
