MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=
PYTHON ?= python3
# Names a file in constraints/: cpu, cuda, or blackwell if a GPU has compute capability 10 or above.
CAPABILITIES := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -E '^[0-9]+\.[0-9]+$$')
PLATFORM ?= $(if $(filter-out 5.% 6.% 7.% 8.% 9.%,$(CAPABILITIES)),blackwell,$(if $(CAPABILITIES),cuda,cpu))

BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet -c constraints/$(PLATFORM).txt
PLUGINS := $(patsubst %/pyproject.toml,%,$(wildcard plugins/*/pyproject.toml))
CUDA_PLUGINS := $(if $(filter-out cpu,$(PLATFORM)),$(patsubst %/pyproject.toml,%,$(shell grep -l '^cuda = ' $(PLUGINS:=/pyproject.toml))))
INSTALLED := .venv/installed-$(PLATFORM)
DEV_INSTALLED := $(INSTALLED)-dev
DOCS_INSTALLED := $(INSTALLED)-docs
SGL_KERNEL := .venv/share/sgl_kernel/version.py
# FlashInfer as Blackwell gets it, and the newest release of each library that the plugins declare.
LATER_FLASHINFERS := $(subst ==,@,$(shell grep '^flashinfer-python==' constraints/blackwell.txt)) flashinfer-python@0.7.8
LATER_SGL_KERNEL := sglang-kernel@0.4.10
LIBRARY_TESTS := $(addprefix plugins/,attn_flashinfer attn_nsa/tests/test_libraries.py moe_cutlass moe_flashinfer_trtllm quant_cutlass)
CPU_TORCH := $(shell grep '^torch==' constraints/cpu.txt)+cpu

.PHONY: install media serve test test-libraries lint docs

install: $(INSTALLED)

media: $(INSTALLED)
	$(PIP) -e '.[media]'

serve: $(INSTALLED)
	$(BIN)/core serve $(MODEL) $(ARGS)

test: $(DEV_INSTALLED) $(if $(filter cpu-Linux,$(PLATFORM)-$(shell uname)),$(SGL_KERNEL))
	@# Hundreds of processes share the bytecode. Reordering would leave the longest files, which have few tests, for last.
	@# Without -c, ARGS that name one plugin's folder would select that plugin's own pytest config.
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -c pyproject.toml --numprocesses auto --maxprocesses 4 \
		--dist loadfile --no-loadscope-reorder -m 'not slow' $(ARGS)

# The tests of calls into kernel libraries again, against the Python sources of later releases than `make test` uses.
test-libraries: $(DEV_INSTALLED) $(patsubst %,.venv/share/%/unpacked,$(LATER_FLASHINFERS) $(LATER_SGL_KERNEL))
	for release in $(LATER_FLASHINFERS); do \
		PYTHONPATH=.venv/share/$$release:.venv/share/$(LATER_SGL_KERNEL) OMP_NUM_THREADS=1 CUDA_VISIBLE_DEVICES= \
			$(BIN)/pytest $(LIBRARY_TESTS) $(ARGS) || exit; \
	done

# Rewrites the generated pages, then builds the site in site/.
docs: $(DOCS_INSTALLED)
	$(BIN)/python -m docs.generate
	$(BIN)/mkdocs build --strict

lint: $(DEV_INSTALLED) $(DOCS_INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy core docs $(dir $(wildcard plugins/*/core_*/__init__.py))
	$(BIN)/lint-imports
	$(BIN)/mkdocs build --strict

$(INSTALLED): pyproject.toml constraints/$(PLATFORM).txt $(PLUGINS:=/pyproject.toml)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
ifeq ($(PLATFORM)-$(shell uname),cpu-Linux)
	@# PyPI's torch for Linux is a CUDA build of several gigabytes, and pins a Triton of its own.
	$(PIP) --no-deps $(CPU_TORCH) 2>/dev/null || $(PIP) --no-deps --index-url https://download.pytorch.org/whl/cpu $(CPU_TORCH)
endif
	$(PIP) -e . $(foreach plugin,$(PLUGINS),-e './$(plugin)$(if $(filter $(plugin),$(CUDA_PLUGINS)),[cuda])')
	touch $@

$(DEV_INSTALLED): $(INSTALLED)
	$(PIP) -e '.[dev]'
	@# Plugins' calls are tested against the real signatures. FlashInfer imports without its CUDA dependencies.
	$(PIP) --no-deps $(shell grep -h '^flashinfer-python==' constraints/$(PLATFORM).txt constraints/cuda.txt | head -1)
ifeq ($(shell uname),Linux)
	@# NIXL runs between CPU processes. Its own dependencies would add a second build, and might replace torch.
	$(PIP) --no-deps nixl nixl-cu$(if $(filter cpu,$(PLATFORM)),12,13)
endif
	touch $@

$(DOCS_INSTALLED): $(INSTALLED)
	$(PIP) -e '.[docs]'
	touch $@

# sgl_kernel unpacks to 2 GB, and neither it nor deep_gemm can be imported without CUDA. Tests need only their Python files.
$(SGL_KERNEL): constraints/cuda.txt | $(INSTALLED)
	$(BIN)/python -m tests.support.wheels .venv/share $(shell grep -e '^sglang-kernel==' -e '^sgl-deep-gemm==' constraints/cuda.txt)

.venv/share/%/unpacked: | $(INSTALLED)
	$(BIN)/python -m tests.support.wheels $(@D) $(subst @,==,$*)
	touch $@
