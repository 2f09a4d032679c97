MODEL ?= retrieval-mixed
CONFIG ?= retrieval-mixed
MODELS ?= retrieval-mixed construction:one-sparse
PYTHON ?= python3

BIN := .venv/bin
READY := .venv/.installed
READY_TL4 := .venv-tl4/.installed
BUILD_INPUTS := pyproject.toml pins.txt setup.py circuits/engine/native.c
# Passed through the environment, so that the shell never interprets a path.
export MODEL CONFIG OUT
OPTIONS = $${OUT:+--out "$$OUT"} $(ARGS)

.PHONY: probe compare circuit train replicate notebooks install test test-slow test-tl4 lint bench

probe: $(READY)
	@$(BIN)/iclprobe probe "$$MODEL" $(OPTIONS)

compare: $(READY)
	@$(BIN)/iclprobe compare $(MODELS) $(OPTIONS)

circuit: $(READY)
	@$(BIN)/iclprobe circuit "$$MODEL" $(OPTIONS)

train: $(READY)
	@$(BIN)/iclprobe train "$$CONFIG" $(OPTIONS)

replicate: $(READY)
	@$(BIN)/iclprobe replicate $(EXPERIMENTS) $(OPTIONS)

notebooks: $(READY)
	$(BIN)/pip install -q -c pins.txt -e ".[notebooks]"
	$(BIN)/jupyter lab analysis/notebooks $(ARGS)

install: $(READY)

test: $(READY)
	$(BIN)/pytest -m "not slow" -n auto --maxprocesses 4 --dist loadfile

test-slow: $(READY)
	$(BIN)/pytest -m slow -n 2 --dist worksteal

test-tl4: $(READY_TL4)
	.venv-tl4/bin/pytest -m "lens and not slow" -n 2 --dist loadfile

# mypy and import-linter cannot follow package-dir, so they read a folder of links.
lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@mkdir -p .lint/iclprobe
	@cd .lint/iclprobe && ln -sfn ../../iclprobe/*.py ../../analysis ../../probes \
		../../circuits ../../trained_models . && ln -sfn ../benchmarks ..
	cd .lint && ../$(BIN)/mypy --config-file ../pyproject.toml -p iclprobe -p benchmarks
	cd .lint && ../$(BIN)/lint-imports ../pyproject.toml --no-cache

bench: $(READY)
	$(BIN)/pip install -q -c pins.txt -e ".[bench]"
	$(BIN)/python -m benchmarks $(ARGS)

$(READY): $(BUILD_INPUTS)
	@echo "Installing into .venv; this takes a few minutes, once."
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c pins.txt -e ".[dev]"
	@touch $@

$(READY_TL4): $(BUILD_INPUTS)
	$(PYTHON) -m venv .venv-tl4
	.venv-tl4/bin/pip install -q -e . pytest pytest-xdist "transformer-lens>=4,<5" \
		$$(grep ^torch== pins.txt)
	@touch $@
