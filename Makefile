# Each target sets up what it needs in $(VENV). They need Python 3.11+ and a C++20 compiler.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export RATINGS
# Packages are installed without bytecode, so each module must keep its own once it is imported.
unexport PYTHONDONTWRITEBYTECODE

CPP = $(shell find native -type f) $(wildcard tests/native/*.cpp tests/native/*.h)
PROTOC := $(BIN)/python -m grpc_tools.protoc -Iproto proto/hotrows/v1/hotrows.proto
stubs_into = $(PROTOC) --python_out=$(1) --pyi_out=$(1) --grpc_python_out=$(1)
# The tests take every core, and BLAS's idle threads would spin in each process that imports NumPy.
PARALLEL_PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --dist worksteal

.PHONY: demo test test-all lint format stubs bench peers sanitize sanitize-lanes install clean

demo: install
	@$(BIN)/python -m examples.demo $(if $(RATINGS),"$$RATINGS")

test: install extra-test
	HOTROWS_TEST_QUICK=1 $(PARALLEL_PYTEST) $(ARGS)

# The second run is of the tests that fill the GPU, and so must have it to themselves.
test-all: install extra-test
	$(PARALLEL_PYTEST) -m 'not whole_gpu' $(ARGS)
	$(BIN)/python -m pytest -m whole_gpu $(ARGS) || [ $$? = 5 ]  # ARGS may select none of them.

bench: install extra-test extra-bench
	$(BIN)/python -m benchmarks $(ARGS)

# Beside Valkey and plain gRPC servers. It needs valkey-server, and writes to benchmarks/RESULTS.md.
peers: install extra-test
	$(BIN)/python -m benchmarks.peers $(ARGS)

# The tests that run the CUDA backend in their own process.
sanitize: install extra-test
	PYTHON=$(BIN)/python tests/sanitize.sh

# The Executor and lanes on the CPU backend, under clang's sanitizers and libFuzzer.
sanitize-lanes:
	tests/native/run.sh $(ARGS)

# mypy reads the types of packages that the examples and benchmarks share with the tests.
lint: install extra-test extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/python -m build_support.check_includes
	@$(BIN)/clang-format --dry-run --Werror $(CPP)
	rm -rf build/stubs && mkdir -p build/stubs && $(call stubs_into,build/stubs)
	diff -r -x __init__.py -x __pycache__ build/stubs/hotrows/v1 client/hotrows/v1 \
	  || { echo "The stubs are out of date: run make stubs"; exit 1; }

format: extra-lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CPP)

stubs: extra-lint
	$(call stubs_into,client)

# These two return at once if there is nothing to do. Two installs at a time would spoil $(VENV).
.NOTPARALLEL:
install: | $(BIN)/pip
	@$(BIN)/python -m build_support.install

extra-%: | $(BIN)/pip
	@$(BIN)/python -m build_support.install $*

# The target is pip, since a failed `python -m venv` leaves bin/python behind.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' \
	  || { echo "hotrows needs Python 3.11 or later: make PYTHON=python3.12 ..."; exit 1; }
	@echo "Making a virtual environment in $(VENV)."
	@$(PYTHON) -m venv $(VENV)

# hotrows, Prometheus and Grafana in containers, which need Docker alone. GPU=0 is for the CPU.
.PHONY: up down check-image dashboard
up:
	@deploy/up.sh

down:
	@deploy/compose.sh down

check-image:
	$(PYTHON) -m deploy.check_image $(ARGS)

dashboard:
	$(PYTHON) -m deploy.dashboard deploy/grafana/dashboards/hotrows.json

clean:
	rm -rf build $(VENV)/*.json
