.PHONY: test-browser

AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo)

test-browser: setup
	command -v chromium >/dev/null || { $(AS_ROOT) apt-get update -qq && $(AS_ROOT) \
		env DEBIAN_FRONTEND=noninteractive \
		apt-get install -y -qq --no-install-recommends chromium fonts-dejavu-core; }
	OMP_NUM_THREADS=1 $(PY) -m pytest -q -m browser tests/debug
