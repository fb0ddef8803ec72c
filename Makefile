# Each target does its own set-up. It needs a C++20 compiler, and Python 3.10 or later with its headers.
#
#   make demo            Qwen3.5, plain and patched; MODEL=<hub name or folder> for a checkpoint
#   make test            the C++ and Python tests
#   make test-oldest     the tests of `patch` on the oldest supported transformers
#   make test-fla        the tests that need flash-linear-attention, which it installs
#   make test-ggml       the ggml back end against ggml's own op; ARGS=--llama, --cuda or --peer for llama.cpp
#   make test-engines    the plugins in vLLM and SGLang, against the plain engines
#   make test-rust       the Rust crates: their tests, clippy and rustfmt
#   make bench           the benchmark
#   make bench-cpu       the CPU kernels alone, without Python; ARGS lists the rows
#   make lint            clang-format, clang-tidy, ruff and mypy
#   make release-check   every way of installing, tried outside the checkout
#
#   PYTHON=<interpreter>   use it as it is, offline, instead of creating .venv
#   CUDA=ON|OFF            build the GPU kernels or not; by default, where there is a GPU and nvcc
#   ARGS=...               passed to the demo, pytest or the benchmark
#   CMAKE_ARGS=...         passed to CMake

BUILD ?= build/dev
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
CUDA ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo AUTO || echo OFF)

ifdef PYTHON
  interpreter := $(shell command -v $(PYTHON))
  ifeq ($(interpreter),)
    $(error PYTHON: $(PYTHON) was not found)
  endif
else
  interpreter := .venv/bin/python
  environment := .venv/installed
endif
python := $(abspath $(interpreter))

export PATH := $(dir $(python)):$(PATH)
export PYTHONPATH := $(CURDIR)/python$(if $(PYTHONPATH),:$(PYTHONPATH))

has_gtest := $(shell $(CXX) -E -x c++ -include gtest/gtest.h /dev/null >/dev/null 2>&1 && echo ON)
# More workers than this only wait for each other on one GPU.
test_workers = $(shell $(python) -c "import xdist; print('-n', min($(JOBS), 16), '--dist worksteal')" 2>/dev/null)
oldest_transformers := $(shell sed -n 's/^transformers = .*"transformers>=\([0-9.]*\)".*/\1/p' pyproject.toml)
oldest_packages := $(BUILD)/transformers-$(oldest_transformers)
fla_version := 0.6.2
fla_packages := $(BUILD)/fla-$(fla_version)

.PHONY: demo test test-oldest test-fla test-ggml test-engines test-rust bench bench-cpu lint release-check extension configure clean
.NOTPARALLEL:

demo: extension
	@echo "==> Running the demo"
	@$(python) examples/demo/qwen3_5.py $(if $(MODEL),--model "$(MODEL)") $(ARGS)

test: configure
	@echo "==> Building the library, the extension and the tests"
	@cmake --build $(BUILD) --parallel $(JOBS)
ifeq ($(has_gtest),ON)
	@echo "==> C++ tests"
	@ctest --test-dir $(BUILD) --parallel $(JOBS) --output-on-failure --no-tests=error --progress
else
	@echo "==> C++ tests SKIPPED: GoogleTest is not installed (on Debian: libgtest-dev)"
endif
	@echo "==> Python tests"
	@OMP_WAIT_POLICY=passive $(python) -m pytest -q $(test_workers) $(ARGS)

# The newest packages register pytest plug-ins that the oldest, which hide them, do not have.
test-oldest: extension $(oldest_packages)/installed
	@echo "==> Python tests on transformers $(oldest_transformers)"
	@PYTHONPATH=$(abspath $(oldest_packages)):$$PYTHONPATH OMP_WAIT_POLICY=passive \
	  $(python) -m pytest -q --disable-plugin-autoload $(if $(test_workers),-p xdist $(test_workers)) \
	  tests/python/compat/test_transformers*.py $(ARGS)

test-fla: extension $(fla_packages)/installed
	@echo "==> Python tests with flash-linear-attention $(fla_version)"
	@PYTHONPATH=$(abspath $(fla_packages)):$$PYTHONPATH OMP_WAIT_POLICY=passive \
	  $(python) -m pytest -q tests/python/compat/test_fla_*.py $(ARGS)

test-ggml: configure
	@PYTHON=$(python) CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) bash adapters/ggml/test/check.sh $(BUILD) $(ARGS)

test-engines: extension
	@set -f; PYTHON=$(python) bash tests/engines/check.sh $(ARGS)

test-rust: configure
	@CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) bash rust/check.sh $(BUILD)

bench: extension
	@$(python) -m bench $(ARGS)

bench-cpu: configure
	@cmake --build $(BUILD) --parallel $(JOBS) --target cpu_bench
	@$(BUILD)/bench/cpu/cpu_bench $(or $(ARGS),tokens=1 tokens=512 tokens=4096)

lint: configure
	@PYTHON=$(python) JOBS=$(JOBS) bash .ci/lint $(BUILD)

release-check: $(environment)
	@env -u PYTHONPATH PYTHON=$(python) bash tests/release/check.sh $(ARGS)
ifndef ARGS
	@$(python) tests/release/call_sites.py
endif

extension: configure
	@echo "==> Building the library and the extension"
	@cmake --build $(BUILD) --parallel $(JOBS) --target python_package

configure: $(environment)
	@echo "==> Configuring $(BUILD) (CUDA=$(CUDA))"
	@cmake -S . -B $(BUILD) $$(test -f $(BUILD)/CMakeCache.txt || ! command -v ninja >/dev/null || echo -GNinja) \
	  --log-level=WARNING -DCMAKE_EXPORT_COMPILE_COMMANDS=ON -DPython_EXECUTABLE=$(python) \
	  -DDELTARULE_BUILD_PYTHON=ON -DDELTARULE_BUILD_TESTS=$(or $(has_gtest),OFF) \
	  -DDELTARULE_BUILD_EXAMPLES=$(if $(wildcard examples/CMakeLists.txt),ON,OFF) -DDELTARULE_CUDA=$(CUDA) $(CMAKE_ARGS)

.venv/installed: pyproject.toml
	@echo "==> Creating .venv (PyTorch is a large download)"
	python3 -m venv .venv
	.venv/bin/python -m pip install --quiet "pip>=25.1"
	.venv/bin/python -m pip install --no-compile --upgrade --group dev
	@touch $@

# A folder that goes before the environment on the path, so PyTorch is not installed twice.
$(oldest_packages)/installed: $(environment)
	$(python) -m pip install --quiet --no-compile --upgrade --target $(@D) "transformers==$(oldest_transformers)"
	@touch $@

# Kept out of the environment, where transformers would run it in the tests' plain models.
$(fla_packages)/installed: $(environment)
	$(python) -m pip install --quiet --no-compile --no-deps --upgrade --target $(@D) \
	  einops fla-core==$(fla_version) flash-linear-attention==$(fla_version)
	@touch $@

clean:
	rm -rf build python/deltarule/_native*.so
