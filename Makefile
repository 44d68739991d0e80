# Every target does its own set-up.

PYTHON ?= python3
BIN := .venv/bin
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
APT_INSTALL := $(SUDO) apt-get update -qq && $(SUDO) apt-get install -qq -y --no-install-recommends

# Intel's runtime, which the `cpu` extra installs, exists only for x86-64.
DRIVER := $(if $(filter x86_64 Darwin,$(shell uname -sm)),,/etc/OpenCL/vendors/pocl.icd)

.PHONY: demo test lint bench

demo: .venv/installed-all | $(DRIVER)
	$(BIN)/python examples/demo.py

test: .venv/installed-dev | $(DRIVER) /usr/bin/oclgrind
	$(BIN)/pytest -n 2

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: .venv/installed-bench | $(DRIVER)
	$(BIN)/python -m benchmarks

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# One stamp for each extra.
.venv/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[$*]'
	touch $@

/usr/bin/oclgrind:
	$(APT_INSTALL) oclgrind

/etc/OpenCL/vendors/pocl.icd:
	$(APT_INSTALL) pocl-opencl-icd
