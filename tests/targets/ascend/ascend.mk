# The vendor's own compiler front ends, run on a CPU. docs/ascend.md says what that proves.
ASCEND := $(CURDIR)/.vendor/ascend
ASCEND_PYTEST = PYTHONPATH=$(ASCEND)/site LD_LIBRARY_PATH=$(ASCEND)/lib OMP_NUM_THREADS=1 \
	$(PY) -m pytest -q -n $(JOBS) --dist worksteal

.PHONY: ascend-wheel test-ascend test-ascend-all

ascend-wheel: setup
	$(PY) tests/targets/ascend/unpack.py $(ASCEND)

test-ascend: ascend-wheel
	$(ASCEND_PYTEST) -m "not exhaustive" tests/targets/ascend

test-ascend-all: ascend-wheel
	$(ASCEND_PYTEST) tests/targets/ascend
