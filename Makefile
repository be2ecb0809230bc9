# Each target sets up the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
MODEL ?= vilar
PLOT := output/$(basename $(notdir $(MODEL))).png

.PHONY: run docs test test-slow test-kernels lint benchmark

run: $(VENV)/.installed
	mkdir -p output
	$(BIN)/jaxsim run "$(MODEL)" --plot "$(PLOT)"

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal $(TESTS)

test-slow: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal -m slow $(TESTS)

# The engines' contracts, through the kernels that a GPU would be given.
test-kernels: $(VENV)/.installed-dev
	JAXSIM_KERNELS=host $(BIN)/python -m pytest -n 2 --dist worksteal \
	    $(or $(TESTS),tests/ssa tests/leap tests/ensemble/test_saving.py \
	    tests/dde/test_contracts.py tests/dde/test_rosenbrock.py tests/dde/test_values.py \
	    tests/validation/test_dsmts_processes.py)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed-docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

benchmark: $(VENV)/.installed-benchmark
	$(BIN)/python benchmarks/ssa.py
	$(BIN)/python benchmarks/delays.py
	$(BIN)/python benchmarks/filters.py
	$(BIN)/python benchmarks/leaping.py
	$(BIN)/python benchmarks/dde.py
	$(BIN)/python benchmarks/gradients.py
	$(BIN)/python benchmarks/patients.py
	$(BIN)/python benchmarks/lattice.py
	$(BIN)/python benchmarks/sweep.py
	$(BIN)/python benchmarks/vmap.py

# JAX's plugin without CUDA's libraries, which is enough to compile whole programs for a card.
$(VENV)/cuda-plugin: $(VENV)/.installed-dev
	version=$$($(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)') && rm -rf $@ && \
	    $(BIN)/python -m pip install --disable-pip-version-check --quiet --no-deps --target $@ \
	    jax-cuda13-plugin==$$version jax-cuda13-pjrt==$$version

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	    { echo "jaxsim needs Python 3.11 or later; name one with make PYTHON=..." >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --disable-pip-version-check --quiet --editable .
	@touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --disable-pip-version-check --quiet --editable ".[$*]"
	@touch $@ $(VENV)/.installed
