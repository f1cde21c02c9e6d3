PYTHON ?= python3
VENV ?= .venv
WORKLOAD ?= workloads/bert.yaml
BIN := $(VENV)/bin

# CUDA 13 needs driver 580. Without a driver there is no CUDA extra, and runs are predicted.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -Eom1 '^[0-9]+')
CUDA ?= $(if $(DRIVER),$(shell [ $(DRIVER) -ge 580 ] && echo cuda13 || echo cuda12))

# The versions that ran on a GPU, all of which are of CUDA 13.
CONSTRAINTS := $(if $(filter cuda12,$(CUDA)),,--constraint constraints.txt)

RUN_READY := $(VENV)/.ready-run-$(CUDA)
DEV_READY := $(VENV)/.ready-dev-$(CUDA)

.PHONY: run dashboard dev test test-slow test-gpu test-gpu-quick memcheck lint docs check-wheel check-lowest check-installs

run: $(RUN_READY)
	$(BIN)/python -m engine.run $(WORKLOAD) $(ARGS)

dashboard: $(RUN_READY)
	$(BIN)/gemmscope dashboard $(ARGS)

dev: $(DEV_READY)

test: $(DEV_READY)
	$(BIN)/python -m pytest $(ARGS)

test-slow: $(DEV_READY)
	$(BIN)/python -m pytest -m slow $(ARGS)

# Fails, instead of skipping, where there is no GPU.
test-gpu: $(DEV_READY)
	GEMMSCOPE_REQUIRE_GPU=1 $(BIN)/python -m pytest -m gpu $(ARGS)

test-gpu-quick: $(DEV_READY)
	GEMMSCOPE_REQUIRE_GPU=1 $(BIN)/python -m pytest -m quick tests/gpu/test_quick.py tests/backends $(ARGS)

# test_routing in test_hgemm_weights.py launches move_rows.cu, and the two cases of test_our_kernels combine.cu.
# The bindings probe the driver for functions that it may lack, which is no fault of a kernel.
memcheck: $(DEV_READY)
	GEMMSCOPE_REQUIRE_GPU=1 compute-sanitizer --tool memcheck --report-api-errors no --error-exitcode 1 \
		$(BIN)/python -m pytest tests/gpu/test_hgemm.py tests/gpu/test_hgemm_weights.py \
		tests/gpu/test_hgemm_spread.py::test_every_spread_tile_at_the_edges \
		tests/gpu/test_hgemm_in_models.py::test_the_kernel_for_few_rows \
		tests/gpu/test_hgemm_in_models.py::test_a_norm_in_the_epilogue \
		tests/gpu/test_caches_and_blocks.py::test_our_decode_attention \
		'tests/gpu/test_model_kernels.py::test_our_kernels[experts-bf16]' \
		'tests/gpu/test_model_kernels.py::test_our_kernels[latent-fp16]' \
		tests/gpu/test_model_kernels.py::test_our_decode_attention \
		tests/gpu/test_model_kernels.py::test_our_latent_attention $(ARGS)

lint: $(DEV_READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(DEV_READY)
	$(BIN)/python -m docs.tools

check-wheel:
	PYTHON=$(PYTHON) .ci/wheel

check-lowest:
	PYTHON=$(PYTHON) RESOLUTION=lowest-direct .ci/wheel

# It installs PyTorch twice, which is too slow for CI. ARGS go to pip, as in ARGS=torch==2.13.0.
check-installs:
	PYTHON=$(PYTHON) .ci/installs $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(RUN_READY): pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install $(CONSTRAINTS) --editable ".$(if $(CUDA),[$(CUDA)])"
	@touch $@

$(DEV_READY): pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install $(CONSTRAINTS) --editable ".[dev,$(or $(CUDA),nvrtc)]"
	@touch $@ $(RUN_READY)
