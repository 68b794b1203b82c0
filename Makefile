PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo test lint sanitize bench gpu-build gpu-check gpu-paper gpu-cifar

$(READY): pyproject.toml setup.py CMakeLists.txt $(wildcard csrc/*)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/fastlife demo

test: $(READY)
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadgroup

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The C++ tests under the address and undefined-behaviour sanitizers (GCC on Linux).
SANITIZED := build/sanitize
sanitize: $(READY)
	mkdir -p $(SANITIZED)/fastlife_kernels
	cp kernels/fastlife_kernels/*.py $(SANITIZED)/fastlife_kernels
	cmake -S . -B $(SANITIZED)/cmake -DFASTLIFE_SANITIZE=ON -DPython_EXECUTABLE=$(abspath $(BIN))/python \
		-Dpybind11_DIR=$$($(BIN)/python -m pybind11 --cmakedir) \
		-DCMAKE_LIBRARY_OUTPUT_DIRECTORY=$(abspath $(SANITIZED))/fastlife_kernels
	cmake --build $(SANITIZED)/cmake --parallel 2
	PYTHONPATH=$(SANITIZED) ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(BIN)/pytest -q --capture=sys tests/test_primitives.py tests/test_networks.py -k cpp

bench: $(READY)
	$(BIN)/pytest -q bench/test_cpu.py bench/test_onnx.py --benchmark-quiet --table bench/results/cpu.json
	$(BIN)/pytest -q bench/test_reading.py bench/test_recognition.py --benchmark-quiet --table bench/results/photos.json

# These use the Python that is already there. They need the dev dependencies and CMake.
gpu-check gpu-paper gpu-cifar: export PYTHONPATH := $(CURDIR):$(CURDIR)/kernels:$(CURDIR)/export
gpu-build:
	$(PYTHON) -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "PyTorch sees no GPU")'
	$(PYTHON) setup.py --quiet build_ext --inplace

gpu-check: gpu-build
	$(PYTHON) -m pytest -q -m gpu tests --numprocesses auto --maxprocesses 12 --junitxml build/gpu-tests.xml
	$(PYTHON) -m pytest -q bench/test_gpu.py --benchmark-quiet --table bench/results/gpu.json --tests build/gpu-tests.xml

# D-TS as the thesis ran it. It reads MNIST and Fashion-MNIST under FASTLIFE_DATA, and Inception's weights from timm.
gpu-paper: gpu-build
	$(PYTHON) -m bench.protocols domains --device cuda --brief --set "preset='paper'" | tee -a bench/results/protocols.jsonl

# The whole of Split CIFAR-10 from scratch, with wider networks. --minutes is for each of the five tasks.
gpu-cifar: gpu-build
	$(PYTHON) -m bench.protocols split-whole-cifar10 --device cuda --minutes 1.4 \
		--set width=96 flow_effort=10 classifier_width=64 classifier_effort=2 | tee -a bench/results/protocols.jsonl
