.PHONY: test-install

test-install:
	PYTHON="$(PYTHON)" TORCH="$(TORCH)" tests/install/check.sh
