# Each target sets up what it needs in $(VENV). They need Python 3.11+ and a C++20 compiler.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# What installs the tests' and the linters' packages. CI uses uv, which is quicker.
PIP_INSTALL ?= $(BIN)/python -m pip install
export RATINGS

# With a GPU, build for it alone, which is quicker, and bring the CuPy that its driver can run.
# With none that nvcc knows, build for sm_86, whose PTX also runs on newer ones.
GPUS := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null \
          | grep -E '^[0-9]+\.[0-9]+$$' | tr -d . | sort -u)
KNOWN := $(shell $(or $(CUDACXX),nvcc) --list-gpu-code 2>/dev/null | grep -oE '[7-9][0-9]$$|[0-9]{3}$$')
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null \
            | head -n1 | cut -d. -f1)
CUPY := $(if $(GPUS),$(shell [ "$(DRIVER)" -ge 580 ] && echo ,cuda13 || echo ,cuda12))
export HOTROWS_CUDA_ARCHITECTURES ?= $(or $(shell echo $(filter $(KNOWN),$(GPUS)) | tr ' ' ';'),86)

NATIVE := $(shell find native -type f)
CPP := $(NATIVE) $(wildcard tests/native/*.cpp tests/native/*.h)
PROTOC := $(BIN)/python -m grpc_tools.protoc -Iproto proto/hotrows/v1/hotrows.proto
stubs_into = $(PROTOC) --python_out=$(1) --pyi_out=$(1) --grpc_python_out=$(1)

# Installs the requirements of some extras, without building hotrows again.
extras = $(BIN)/python -c 'import tomllib; \
  all = tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]; \
  print(*(need for name in "$(1)".split(",") for need in all[name]), sep="\n")' > $@.txt \
  && $(PIP_INSTALL) -q -r $@.txt && touch $@

.PHONY: demo test lint format stubs bench peers sanitize sanitize-lanes install clean

demo: install
	@$(BIN)/python -m examples.demo $(if $(RATINGS),"$$RATINGS")

test: install $(VENV)/test.done
	$(BIN)/python -m pytest $(ARGS)

bench: install $(VENV)/test.done $(VENV)/bench.done
	$(BIN)/python -m benchmarks $(ARGS)

# Beside Redis and plain gRPC servers. It needs redis-server, and writes to docs/.
peers: install $(VENV)/test.done
	$(BIN)/python -m benchmarks.peers $(ARGS)

# The tests that run the CUDA backend in their own process.
sanitize: install $(VENV)/test.done
	PYTHON=$(BIN)/python tests/sanitize.sh

# The Executor and lanes on the CPU backend, under clang's sanitizers and libFuzzer.
sanitize-lanes:
	tests/native/run.sh $(ARGS)

lint: install $(VENV)/lint.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	rm -rf build/stubs && mkdir -p build/stubs && $(call stubs_into,build/stubs)
	diff -r -x __init__.py -x __pycache__ build/stubs/hotrows/v1 client/hotrows/v1 \
	  || { echo "The stubs are out of date: run make stubs"; exit 1; }

format: $(VENV)/lint.done
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP)

stubs: $(VENV)/lint.done
	$(call stubs_into,client)

install: $(VENV)/install.done

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' \
	  || { echo "hotrows needs Python 3.11 or later: make PYTHON=python3.12 ..."; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/install.done: pyproject.toml CMakeLists.txt $(NATIVE) | $(BIN)/python
	@echo "Building hotrows. The first time takes a few minutes."
	$(BIN)/python -m pip install -q --config-settings=build-dir=build/dev -e .
	@$(BIN)/python -c 'from hotrows_server._native import cuda_build; \
	  print("Built with", cuda_build() or "the CPU backend alone: no nvcc 12+, or HOTROWS_CUDA=OFF")'
	@touch $@

$(VENV)/test.done: pyproject.toml | $(BIN)/python
	@echo "Installing what the tests need."
	@$(call extras,test$(CUPY))

$(VENV)/bench.done: pyproject.toml | $(BIN)/python
	@$(call extras,bench)

$(VENV)/lint.done: pyproject.toml | $(BIN)/python
	@echo "Installing the linters."
	@$(call extras,lint)

# hotrows, Prometheus and Grafana in containers, which need Docker alone. GPU=0 is for the CPU.
.PHONY: up down dashboard
up:
	@deploy/up.sh

down:
	@deploy/compose.sh down

dashboard:
	$(PYTHON) -m deploy.dashboard deploy/grafana/dashboards/hotrows.json

clean:
	rm -rf build $(VENV)/*.done
