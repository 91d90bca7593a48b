PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow test-models test-lowest test-arm test-windows lint bench bench-compare peers notebooks docs clean

demo: $(VENV)/.has-base
	$(BIN)/zenjit demo

test: $(VENV)/.has-test
	$(BIN)/pytest -n auto --dist loadfile -q -m "not slow" $(ARGS)

# This CPU's other tiers; those that it lacks, in emulation and as assembly; and the longest searches.
test-slow: $(VENV)/.has-test
	$(BIN)/pytest -n auto --dist worksteal -q -m slow $(ARGS)

# The tests that skip without PyTorch, transformers or hls4ml, and those that download models.
NEED_TORCH = $(shell grep -rlE --include='test_*.py' --exclude-dir=models 'importorskip."(torch|transformers|hls4ml)' tests)
test-models: $(VENV)/.has-models
	$(BIN)/python -c "import torch, transformers, hls4ml"
	ZENJIT_TEST_MODELS=1 $(BIN)/pytest -n auto --dist loadfile -q -rs -m "not slow" tests/models $(NEED_TORCH) $(ARGS)

# The tests on the oldest release of each dependency that pyproject.toml admits; then those that drive
# Numba's compiler, on each of its minor releases between the oldest and the newest.
NUMBAS_BETWEEN = 0.66 0.67
test-lowest: $(VENV)/.has-lint
	$(BIN)/uv venv -q --clear --python $(BIN)/python $(VENV)/lowest
	$(BIN)/uv pip install -q --python $(VENV)/lowest --resolution lowest-direct -e ".[test,notebooks]"
	$(VENV)/lowest/bin/pytest -n auto --dist loadfile -q $(ARGS)
	for minor in $(NUMBAS_BETWEEN); do \
	  $(BIN)/uv pip install -q --python $(VENV)/lowest "numba==$$minor.*" && \
	  $(VENV)/lowest/bin/pytest -n auto --dist loadfile -q tests/kernels tests/api/test_user_simd.py \
	    tests/api/test_stored_vectors.py tests/api/test_custom.py || exit 1; \
	done

# The table of cases under qemu on each Arm tier (ARGS=--short for a sample), and that sample under Wine.
test-arm: $(VENV)/.has-test
	$(BIN)/python -m scripts.emulate arm $(ARGS)

test-windows: $(VENV)/.has-test
	$(BIN)/python -m scripts.emulate windows --short

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p zenjit

bench: $(VENV)/.has-test
	$(BIN)/pytest bench -q $(ARGS)

bench-compare: bench
	$(BIN)/python -m bench.compare $(BASE)

# zentorch pins its own build of torch, so it comes without dependencies. llama.cpp compiles for this CPU.
peers: $(VENV)/.has-peers
	$(BIN)/pip install -q --no-deps zentorch==2.13.0.2
	$(BIN)/pip install -q llama-cpp-python

notebooks: $(VENV)/.has-notebooks
	$(BIN)/python notebooks/run.py $(ARGS)

docs: $(VENV)/.has-test
	$(BIN)/python -m docs.generate

clean:
	rm -rf $(VENV) build dist *.egg-info

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra in pyproject.toml.
$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".$(if $(filter base,$*),,[$*])"
	touch $@
