PYTHON ?= python3
VENV := .venv
CONSTRAINTS := third_party/constraints.txt
BIN := $(VENV)/bin
# The install is editable, so an environment is ready for one checkout at a time.
READY := $(VENV)/.ready-$(firstword $(shell pwd | cksum))
CXX_FILES := $(wildcard csrc/*/*.cpp csrc/*/*.h)

# Further arguments for pytest, pip and the extension's build.
ARGS :=
ALSO :=
BUILD :=

# The folders of `make quick`, which start few processes and load no library.
CORE := csrc executor compat jax_calls
SANITIZED := $(CORE:%=tests/%) tests/torch/test_graphs.py \
	$(patsubst %,tests/lowering/test_%.py,own_cpu_kernels zero_rows)

# The stacks of `make matrix`, each with its own environment in STACKS_FOLDER.
STACKS := torch2.13 torch2.11 torch2.16
STACKS_FOLDER := .venvs
PYTHON311 := python3.11
PYTHON312 := python3.12
torch2.13 := PYTHON='$(PYTHON311)' CONSTRAINTS=third_party/constraints.txt
torch2.11 := PYTHON='$(PYTHON312)' CONSTRAINTS=third_party/constraints-torch2.11.txt
torch2.16 := PYTHON='$(PYTHON312)' CONSTRAINTS=third_party/constraints-torch2.16.txt ALSO=torchvision

.PHONY: setup demo quick test lint format api matrix install-check conformance benchmark
.PHONY: gpu-compile gpu-check sweeps sanitize

setup: $(READY)
	$(BIN)/python -P torch_xlaplugin/_base/build.py $(BUILD)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(READY): pyproject.toml compat/pyproject.toml $(CONSTRAINTS) | $(BIN)/pip
	rm -f $(VENV)/.ready*
	$(BIN)/pip install --quiet -c $(CONSTRAINTS) -e '.[dev,dry-run,profile]' -e compat $(ALSO)
	touch $@

demo: setup
	$(BIN)/python examples/mnist_amp.py

quick: setup
	$(MAKE) test ARGS='$(CORE:%=tests/%) $(ARGS)'

# Many tests start a Python, which should not have to compile the package each time.
test: setup
	$(BIN)/python -m compileall -q torch_xlaplugin torch_xlaplugin_loader
	OMP_NUM_THREADS=1 PYTHONPATH="$(CURDIR)/tests/startup" $(BIN)/pytest -n 2 --dist worksteal -m "not sweep" $(ARGS)

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/lint-imports --no-cache
	$(BIN)/python .ci/check_includes.py csrc
	$(BIN)/python .ci/check_platforms.py torch_xlaplugin
	$(BIN)/mypy
	$(BIN)/python -P torch_xlaplugin/_base/build.py --warnings-as-errors

format: $(READY)
	$(BIN)/ruff check --fix
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CXX_FILES)

api: setup
	$(BIN)/python tests/install/public_api.py
	$(BIN)/python tests/install/api_reference.py

matrix:
	$(MAKE) --keep-going --jobs=1 $(STACKS:%=matrix-%)

matrix-%:
	$(if $($*),,$(error There is no stack $*: use torch2.13, torch2.11 or torch2.16))
	$(MAKE) test VENV=$(STACKS_FOLDER)/$* BUILD=--warnings-as-errors $($*)

install-check:
	PYTHON='$(PYTHON)' bash .ci/install-check

conformance: setup
	$(BIN)/python tests/conformance/run.py --write docs/reference/operators.md
	$(BIN)/python tests/conformance/run.py --execution padded --modes float32 gradient

benchmark: setup
	$(BIN)/python -m benchmarks.jobs
	$(BIN)/python -m benchmarks.jobs --rounds 1 chat embedding fine_tuning photos
	$(BIN)/python -m benchmarks --stock --contenders eager inductor-tuned lazy --rounds 5 --seconds 0.3 \
		--inductor-cache build/inductor --chart docs/images/speed.png
	$(BIN)/python -m benchmarks --contenders eager lazy captured --rounds 5 --json build/benchmarks.json
	$(BIN)/python -m benchmarks.decoding
	$(BIN)/python -m benchmarks.recording
	$(BIN)/python -m benchmarks.depth
	$(BIN)/python -m benchmarks.shapes
	$(BIN)/python -m benchmarks.plans
	$(BIN)/torchrun --nproc-per-node 2 --master-addr 127.0.0.1 -m benchmarks.ranks

sweeps:
	$(MAKE) test ARGS='-m sweep $(ARGS)'

sanitize: $(READY)
	bash .ci/sanitize $(BIN) $(SANITIZED) $(ARGS)

gpu-compile: setup
	$(BIN)/python tests/libraries/gpu_architectures.py $(ARGS)

# It installs nothing. It takes the Python that is named, or else that of `make setup` if there is one.
gpu-check:
	$(or $(if $(filter file,$(origin PYTHON)),$(wildcard $(BIN)/python)),$(PYTHON)) tests/accelerator/check.py
