MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=
PYTHON ?= python3
PLATFORM ?= $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo cuda || echo cpu)

BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet -c constraints/$(PLATFORM).txt
PLUGINS := $(patsubst %/pyproject.toml,%,$(wildcard plugins/*/pyproject.toml))
INSTALLED := .venv/installed-$(PLATFORM)
DEV_INSTALLED := $(INSTALLED)-dev
FLASH_MLA := .venv/share/sgl_kernel/flash_mla.py
CPU_TORCH := $(shell grep '^torch==' constraints/cpu.txt)+cpu

.PHONY: install serve test lint docs

install: $(INSTALLED)

serve: $(INSTALLED)
	$(BIN)/core serve $(MODEL) $(ARGS)

test: $(DEV_INSTALLED) $(if $(filter cpu-Linux,$(PLATFORM)-$(shell uname)),$(FLASH_MLA))
	@# Hundreds of processes share the bytecode. Reordering would leave the longest files, which have few tests, for last.
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses auto --maxprocesses 4 \
		--dist loadfile --no-loadscope-reorder -m 'not slow' $(ARGS)

docs: $(INSTALLED)
	$(BIN)/python -m docs.generate

lint: $(DEV_INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy core docs $(dir $(wildcard plugins/*/core_*/__init__.py))
	$(BIN)/lint-imports

$(INSTALLED): pyproject.toml constraints/$(PLATFORM).txt $(PLUGINS:=/pyproject.toml)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
ifeq ($(PLATFORM)-$(shell uname),cpu-Linux)
	@# PyPI's torch for Linux is a CUDA build of several gigabytes, and pins a Triton of its own.
	$(PIP) --no-deps $(CPU_TORCH) 2>/dev/null || $(PIP) --no-deps --index-url https://download.pytorch.org/whl/cpu $(CPU_TORCH)
endif
	$(PIP) -e . $(foreach plugin,$(PLUGINS),-e './$(plugin)$(if $(filter cuda,$(PLATFORM)),[cuda])')
	touch $@

$(DEV_INSTALLED): $(INSTALLED)
	$(PIP) -e '.[dev]'
	@# Plugins' calls are tested against the real signatures. FlashInfer imports without its CUDA dependencies.
	$(PIP) --no-deps $(shell grep '^flashinfer-python==' constraints/cuda.txt)
	touch $@

# sgl_kernel unpacks to 2 GB and cannot be imported without CUDA. Its signatures need only this one file of it.
$(FLASH_MLA): constraints/cuda.txt | $(INSTALLED)
	$(BIN)/python -m pip download --quiet --no-deps --dest $(@D) $(shell grep '^sglang-kernel==' constraints/cuda.txt)
	$(BIN)/python -c 'import sys, zipfile; zipfile.ZipFile(sys.argv[1]).extract("sgl_kernel/$(@F)", ".venv/share")' $(@D)/*.whl
	rm $(@D)/*.whl
