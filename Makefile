MODEL ?= retrieval-mixed
CONFIG ?= retrieval-mixed
MODELS ?= retrieval-mixed construction:one-sparse
PYTHON ?= python3

BIN := .venv/bin
READY := .venv/.installed
BUILD_INPUTS := pyproject.toml uv.lock setup.py circuits/engine/native.c
# An install that was cut short, or made before the clone was moved, is made again.
ifneq ($(shell cat .venv*/.clone 2>/dev/null | grep -vxF "$$(pwd -P)"),)
BUILD_INPUTS += stale
endif
# Passed through the environment, so that the shell never interprets a path.
export MODEL CONFIG OUT PYTHON
# A module is compiled on its first import, and not at install, so that must be kept.
unexport PYTHONDONTWRITEBYTECODE
OPTIONS = $${OUT:+--out "$$OUT"} $(ARGS)

.PHONY: probe compare circuit train replicate notebooks install lint bench stale
.PHONY: test test-slow test-cuda test-oldest test-newest test-tl4

probe: $(READY)
	@exec $(BIN)/iclprobe probe "$$MODEL" $(OPTIONS)

compare: $(READY)
	@exec $(BIN)/iclprobe compare $(MODELS) $(OPTIONS)

circuit: $(READY)
	@exec $(BIN)/iclprobe circuit "$$MODEL" $(OPTIONS)

train: $(READY)
	@exec $(BIN)/iclprobe train "$$CONFIG" $(OPTIONS)

replicate: $(READY)
	@exec $(BIN)/iclprobe replicate $(EXPERIMENTS) $(OPTIONS)

notebooks: $(READY)-notebooks
	$(BIN)/jupyter lab analysis/notebooks $(ARGS)

install: $(READY)-dev
	@$(BIN)/python -c "from iclprobe import probe; import transformer_lens"

test: $(READY)-test
	$(BIN)/pytest -m "not slow and not versions and not cuda" -n auto --maxprocesses 4 --dist loadfile

test-slow: $(READY)-test
	$(BIN)/pytest -m slow -n 2 --dist worksteal

test-cuda: $(READY)-test
	$(BIN)/pytest -m cuda -n auto --maxprocesses 8 --dist worksteal

# The newest versions have TransformerLens 4.
test-newest test-tl4: .venv-newest/.installed
	.venv-newest/bin/pytest -m "lens and not slow or versions" -n 2 --dist loadfile

test-oldest: .venv-oldest/.installed
	.venv-oldest/bin/pytest -m versions tests/test_versions.py -n 2

# mypy and import-linter cannot follow package-dir, so they read a folder of links.
lint: $(READY)-lint
	$(BIN)/uv lock -q --check --offline
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@mkdir -p .lint/iclprobe
	@cd .lint/iclprobe && ln -sfn ../../iclprobe/*.py ../../analysis ../../probes \
		../../circuits ../../trained_models . && ln -sfn ../benchmarks ..
	cd .lint && ../$(BIN)/mypy --config-file ../pyproject.toml -p iclprobe -p benchmarks
	cd .lint && ../$(BIN)/lint-imports ../pyproject.toml --no-cache

bench: $(READY)-bench
	$(BIN)/python -m benchmarks $(ARGS)

# Each target installs only what it needs: the base, or the base and one extra.
$(READY): $(BUILD_INPUTS)
	@echo "Installing into .venv; this takes a minute or two, once."
	@./install.sh .venv locked
	@touch $@
	@# While the command compiles torch, another core compiles what it will import later.
	@$(BIN)/python -c "import sympy, datasets, transformers, seaborn; \
		import matplotlib.backends.backend_pdf" >/dev/null 2>&1 &

$(READY)-%: $(BUILD_INPUTS)
	./install.sh .venv locked $*
	@touch $@ $(READY)

.venv-%/.installed: $(BUILD_INPUTS)
	./install.sh .venv-$* $* test
	@touch $@
