# `make run` and `make test` set everything up themselves, in .venv and build/.
PYTHON ?= python3
VENV ?= .venv
JOBS ?= $(shell nproc)
export PATH := $(abspath $(VENV))/bin:$(PATH)
export FUSIUM_CACHE_DIR ?= $(abspath build/kernels)

CXX_FILES = $(shell find include src python/native examples tests -name '*.[ch]pp' -o -name '*.cuh' -o -name '*.inc')
CONFIGURE = cmake -DPython_EXECUTABLE=$(abspath $(VENV))/bin/python --log-level=NOTICE --preset
# clang-tidy comes without omp.h, so it is lent the compiler's.
TIDY = clang-tidy -p build --quiet --extra-arg=-idirafter$(shell $(CXX) -print-file-name=include) '--extra-arg=-D__malloc__(f)='
# Without a toolkit, the C++ programs use the libnvrtc of NVIDIA's wheel.
export LD_LIBRARY_PATH := $(if $(LD_LIBRARY_PATH),$(LD_LIBRARY_PATH):)$(abspath $(VENV))/cuda/lib

.PHONY: run build test test-gpu test-slow lint format clean

run: $(VENV)/.tools
	$(CONFIGURE) examples
	cmake --build build -j$(JOBS) --target examples
	build/examples/sdpa --verify-cpu
	build/examples/layers --verify-cpu
	build/examples/decode --verify-cpu

build: $(VENV)/.tests
	$(CONFIGURE) dev
	cmake --build build -j$(JOBS)

test: build lint
	ctest --test-dir build -j$(JOBS) --output-on-failure
	python -m pytest

test-gpu: build
	PYTHONPATH=python python -c "import fusium; assert len(fusium.devices()) > 1, 'there is no GPU here'"
	ctest --test-dir build -j$(JOBS) --output-on-failure -L gpu
	python -m pytest -m gpu

# It installs the last commit into clean environments, which takes three more builds, qemu-user and 15 GB.
test-slow: build
	pip install --quiet --no-compile --group slow
	python -m pytest -m '' -k 'slow or jax'

lint: build
	clang-format --dry-run --Werror $(CXX_FILES)
	ruff format --check --quiet
	ruff check --quiet
	mypy
	printf '%s\n' $(filter %.cpp,$(CXX_FILES)) | xargs -P$(JOBS) -n1 $(TIDY)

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
