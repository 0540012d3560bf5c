# `make run` and `make test` set everything up themselves, in .venv and build/.
PYTHON ?= python3
VENV ?= .venv
JOBS ?= $(shell nproc)
NEON_CXX ?= aarch64-linux-gnu-g++
PRESET = dev
export PATH := $(abspath $(VENV))/bin:$(PATH)
export FUSIUM_CACHE_DIR ?= $(abspath build/kernels)

CXX_FILES = $(shell find include src python/native examples tests -name '*.[ch]pp' -o -name '*.cuh' -o -name '*.inc')
CONFIGURE = cmake -DPython_EXECUTABLE=$(abspath $(VENV))/bin/python --log-level=NOTICE --preset
# clang-tidy comes without omp.h, so it is lent the compiler's.
TIDY_FLAGS = -p build -quiet -extra-arg=-idirafter$(shell $(CXX) -print-file-name=include) '-extra-arg=-D__malloc__(f)='
# Without a toolkit, the C++ programs use the libnvrtc of NVIDIA's wheel.
export LD_LIBRARY_PATH := $(if $(LD_LIBRARY_PATH),$(LD_LIBRARY_PATH):)$(abspath $(VENV))/cuda/lib

.PHONY: run build test test-cpp test-python test-gpu test-neon test-slow lint lint-cpp lint-python format clean

run: $(VENV)/.tools
	$(CONFIGURE) examples
	cmake --build build -j$(JOBS) --target examples
	build/examples/sdpa --verify-cpu
	build/examples/layers --verify-cpu
	build/examples/decode --verify-cpu

build: $(VENV)/.tests
	$(CONFIGURE) $(PRESET)
	cmake --build build -j$(JOBS)

# Python's checks keep only one core busy, so the others run beside them.
test: PRESET = sanitized
test: build
	OMP_WAIT_POLICY=passive $(MAKE) --no-print-directory --jobs=2 --old-file=build test-python lint test-cpp

# Told of make's jobs, ctest would run no more than those.
test-cpp: build
	MAKEFLAGS= ctest --test-dir build -j$(JOBS) --output-on-failure

test-python: build
	python -m pytest

test-gpu: build
	PYTHONPATH=python python -c "import fusium; assert len(fusium.devices()) > 1, 'there is no GPU here'"
	ctest --test-dir build -j$(JOBS) --output-on-failure -L gpu
	python -m pytest -m gpu

# It needs a cross compiler and qemu-user.
test-neon: $(VENV)/.tools
	$(CONFIGURE) neon -DCMAKE_CXX_COMPILER=$(NEON_CXX)
	cmake --build build/neon -j$(JOBS) --target fusium_tests
	ctest --test-dir build/neon -j$(JOBS) --output-on-failure --timeout 10000

# It installs the last commit into clean environments, which takes three more builds, qemu-user and 15 GB.
test-slow: build
	pip install --quiet --no-compile --group slow
	python -m pytest -m '' -k 'slow or jax'

lint: lint-python lint-cpp

lint-python: build
	ruff format --check --quiet
	ruff check --quiet
	mypy

lint-cpp: build
	clang-format --dry-run --Werror $(CXX_FILES)
	run-clang-tidy.py $(TIDY_FLAGS) -j$(JOBS) -hide-progress '^$(CURDIR)/(src|python|examples|tests|build/.*Unity)/'
	clang-tidy $(TIDY_FLAGS) tests/outside/main.cpp

format: $(VENV)/.tests
	clang-format -i $(CXX_FILES)
	ruff check --quiet --fix --select I
	ruff format --quiet

clean:
	rm -rf build python/fusium/*.so

$(VENV)/.tools:
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet 'pip>=25.1' cmake ninja 'nvidia-cuda-runtime==13.0.*' 'nvidia-cuda-nvrtc==13.0.*'
	ln -sfn $(abspath $(VENV))/lib/python3*/site-packages/nvidia/cu13 $(VENV)/cuda
	touch $@

$(VENV)/.tests: pyproject.toml $(VENV)/.tools
	$(VENV)/bin/pip install --quiet --no-compile --group test
	touch $@
