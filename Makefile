# Every target does its own set-up.

PYTHON ?= python3
BIN := .venv/bin
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
APT_INSTALL := $(SUDO) apt-get update -qq && $(SUDO) apt-get install -qq -y --no-install-recommends

POCL := /etc/OpenCL/vendors/pocl.icd
# Intel's runtime, which the `cpu` extra installs, exists only for x86-64.
DRIVER := $(if $(filter x86_64 Darwin,$(shell uname -sm)),,$(POCL))
COST_MODEL := /usr/bin/clang-22 /usr/bin/gcc /usr/include/CL/cl_layer.h
EMULATOR := /usr/bin/qemu-hexagon
ADB_PEER := .venv/adb /usr/bin/ss

.PHONY: demo test test-models fuzz onnx-suite lint bench

demo: .venv/installed-all | $(DRIVER)
	$(BIN)/python examples/demo.py

test: .venv/installed-dev | $(ADB_PEER) $(POCL) $(COST_MODEL) $(EMULATOR) /usr/bin/oclgrind
	$(BIN)/pytest -n 2

test-models: .venv/installed-dev | $(DRIVER)
	$(BIN)/pytest -m whole_models

fuzz: .venv/installed-dev | $(POCL) $(EMULATOR) /usr/bin/oclgrind
	$(BIN)/python -m tests.fuzz $(ARGS)

onnx-suite: .venv/installed-dev | $(DRIVER)
	$(BIN)/python -m tests.onnx_suite $(OPERATORS)

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: .venv/installed-bench | $(DRIVER) $(COST_MODEL) $(EMULATOR)
	$(BIN)/python -m benchmarks $(if $(DEVICE),--device "$$DEVICE")

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# One stamp for each extra.
.venv/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[$*]'
	touch $@

/usr/bin/oclgrind /usr/bin/clang-22 /usr/bin/gcc:
	$(APT_INSTALL) $(notdir $@)

# Unpacked, not installed: the adbd package would start a shell with no password as a service.
.venv/adb: | $(BIN)/pip
	tests/runtime/adb_fetch.sh $@

/usr/bin/ss:
	$(APT_INSTALL) iproute2

$(EMULATOR):
	$(APT_INSTALL) qemu-user

/usr/include/CL/cl_layer.h:
	$(APT_INSTALL) opencl-c-headers

$(POCL):
	$(APT_INSTALL) pocl-opencl-icd
