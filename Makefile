# PYTHON=... names an interpreter that already has moe_ep. Without it, targets set up .venv first.
ifeq ($(PYTHON),)
override PYTHON := .venv/bin/python
READY := .venv/.installed
endif
export PYTHON

# The wheel and the C++ tests compile the same sources.
ifneq ($(shell command -v ccache),)
export CMAKE_CXX_COMPILER_LAUNCHER ?= ccache
export CMAKE_CUDA_COMPILER_LAUNCHER ?= ccache
# So that they match across build folders. ccache hashes the folder on seeing nvcc's -gencode.
export CCACHE_BASEDIR ?= $(CURDIR)
export CCACHE_NOHASHDIR ?= 1
endif

# Folders are listed too, so that deleting a file also rebuilds.
SOURCES := CMakeLists.txt \
           $(shell find cmake include src python -name __pycache__ -prune -o -print)

# The engines stay out of .venv, whose transformers is older than theirs, and apart from each other.
VLLM ?= 0.36.0
ENGINES := $(CURDIR)/build/engines
INSTALL_ALONE = rm -rf $@; "$(PYTHON)" -m pip install --quiet --no-compile --no-deps --target $@
TEST_WITH = PYTHONDONTWRITEBYTECODE= PYTHONPATH="$<:$(ENGINES)/common$${PYTHONPATH:+:$$PYTHONPATH}" \
            "$(PYTHON)" -m pytest -k '$(ONLY)'

.PHONY: setup engines run test test-vllm test-sglang lint format clean

setup: $(READY)

run: $(READY)
	"$(PYTHON)" -m moe_ep run --ranks 4

test: $(READY)
	tests/run_tests.sh all

engines: $(addprefix $(ENGINES)/,common vllm-$(VLLM) sglang-1.0.1)

test-vllm: $(ENGINES)/vllm-$(VLLM) $(ENGINES)/common $(READY)
	$(TEST_WITH) tests/python/test_vllm.py tests/python/test_vllm_serve.py

test-sglang: $(ENGINES)/sglang-1.0.1 $(ENGINES)/common $(READY)
	$(TEST_WITH) tests/python/test_sglang.py

lint: $(READY)
	scripts/lint.sh

format: $(READY)
	scripts/lint.sh format

clean:
	rm -rf build .venv/.installed

.venv/.dependencies: pyproject.toml
	scripts/install_packages.sh build
	python3 -m venv .venv
	.venv/bin/python -m pip install --quiet "pip>=25.1"
	.venv/bin/python -m pip install --no-compile --group dev
	touch $@

$(ENGINES)/common: pyproject.toml | $(READY)
	$(INSTALL_ALONE) --group engines

$(ENGINES)/%: | $(READY)
	$(INSTALL_ALONE) $(subst -,==,$*)

# The stamp bears the time at which the build began, so an edit made meanwhile still counts.
.venv/.installed: .venv/.dependencies $(SOURCES)
	touch $@.new
	PATH="$(CURDIR)/.venv/bin:$$PATH" .venv/bin/python -m pip install --no-compile --no-build-isolation \
	    --config-settings build-dir=build/wheel .
	mv $@.new $@
