# `make demo` and `make test` set up all that they need in .venv.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
# Every install repeats the pins, so that no other package can replace them.
PINS := "torch==2.13.0"
TEST_EXTRAS := compiler,plot,test,references,integrations
# Without their dependencies, which they do not need here: torchvision, and bitsandbytes, which goes online when imported.
BARE_REFERENCES := galore-torch==1.0 timm==1.0.32

# `make test-newest` has no pins, and so an environment of its own.
NEWEST_VENV ?= .venv-newest
NEWEST_PIP := $(NEWEST_VENV)/bin/python -m pip install --quiet --upgrade

WRAPPERS := wrapper_specs -o generated/optdsl_wrappers

.PRECIOUS: %/bin/pip
.PHONY: demo generated test test-newest lint docs benchmark gpu

demo: generated
	$(BIN)/python examples/demo.py

generated: $(VENV)/.installed-demo
	$(BIN)/optdsl build
	$(BIN)/optdsl build $(WRAPPERS)

# Two workers with a thread each: OpenMP threads that spin would take the cores from the other worker.
pytest = OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(1)/bin/python -m pytest -n 2 --dist worksteal $(ARGS)

test: $(VENV)/.installed-test
	$(call pytest,$(VENV))

# Triton comes last and by itself, since a CUDA build of torch asks for an older one than `pip install triton` picks.
test-newest: | $(NEWEST_VENV)/bin/pip
	$(NEWEST_PIP) torch --editable ".[$(TEST_EXTRAS)]"
	$(NEWEST_PIP) --no-deps $(BARE_REFERENCES)
	$(NEWEST_PIP) --no-warn-conflicts "triton; sys_platform == 'linux'"
	@$(NEWEST_VENV)/bin/python -m pip list 2>/dev/null | grep -E '^(torch|triton) '
	$(call pytest,$(NEWEST_VENV))

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/optdsl build --check
	$(BIN)/optdsl build --check $(WRAPPERS)

benchmark: $(VENV)/.installed-benchmark
	$(BIN)/python -m benchmarks.speed $(ARGS)

# With the torch, Triton and pytest that $(PYTHON) already has: a machine with a GPU may have no network.
gpu:
	PYTHONPATH="generated$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -m benchmarks.gpu $(ARGS)

docs: $(VENV)/.installed-demo
	$(BIN)/python -m optdsl.report.catalogue docs/catalogue.md

$(VENV)/.installed-demo: EXTRAS := plot
$(VENV)/.installed-test: EXTRAS := $(TEST_EXTRAS)
$(VENV)/.installed-test: PINS += "triton==3.7.*; sys_platform == 'linux'"
$(VENV)/.installed-benchmark: EXTRAS := benchmarks
$(VENV)/.installed-lint: EXTRAS := plot,lint
$(VENV)/.installed-test $(VENV)/.installed-benchmark: BARE := $(BARE_REFERENCES)
$(VENV)/.installed-%: pyproject.toml Makefile | $(BIN)/pip
	@echo "Installing torch, then optdsl[$(EXTRAS)], in $(VENV)"
	$(PIP) "torch==2.13.0"
	$(PIP) $(PINS) --editable ".[$(EXTRAS)]"
	$(if $(BARE),$(PIP) --no-deps $(BARE))
	@touch $@

%/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
		echo "optdsl needs Python 3.11 or later, but '$(PYTHON)' is $$($(PYTHON) --version 2>/dev/null || echo 'too old or missing')."; \
		echo "Name another one, as in: make $(MAKECMDGOALS) PYTHON=python3.12"; exit 1; } >&2
	$(PYTHON) -m venv $*
