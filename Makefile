VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/uv pip install --quiet

# The tests start hundreds of interpreters, and timings without bytecode mislead.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint lint-systems docs bench soak test-slow test-lowest test-all test-windows

run: $(VENV)/.for-run
	$(BIN)/langcode run notebooks/quickstart.ipynb

test: $(VENV)/.for-development
	$(BIN)/pytest --numprocesses 3 --dist worksteal -m "not slow"

lint: $(VENV)/.for-development
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Leaving these out for the other systems also proves that nothing imports them there.
LINUX_ONLY = _backends/(forked|sandbox)/|_kernel/(forking|process|confinement|files/watching)/|_kernel/shell/(forkable|output)\.py
lint-systems: $(VENV)/.for-development
	$(BIN)/mypy --platform darwin --cache-dir .mypy_cache/darwin --exclude '$(LINUX_ONLY)'
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32 --exclude '$(LINUX_ONLY)'

docs: $(VENV)/.for-development
	$(BIN)/zensical build --clean --strict

bench: $(VENV)/.for-development
	$(INSTALL) --python $(VENV) --group bench
	$(BIN)/python benchmarks/kernel.py --plot docs/images/speed.png
	$(BIN)/python benchmarks/notebook.py
	$(BIN)/python benchmarks/growth.py
	$(BIN)/python benchmarks/copies.py
	$(BIN)/python benchmarks/files.py
	$(BIN)/python benchmarks/sandboxes.py
	$(BIN)/python benchmarks/frameworks.py
	$(BIN)/python benchmarks/web.py

soak: $(VENV)/.for-development
	$(BIN)/python benchmarks/soak.py
	$(BIN)/python benchmarks/soak.py --sandbox --parts 2
	for way in watched sandboxed scanned; do for seed in 0 1; do \
		$(BIN)/python -m tests.jupyter.undo.stress $$way --seed $$seed --rounds 500 || exit; done; done

test-slow: $(VENV)/.for-development
	$(INSTALL) --python $(VENV) --group slow
	$(BIN)/pytest -m slow

# The tools that the tests use stay at their newest, where langcode's lowest dependencies let them. The agent
# frameworks need newer ones, so their tests are left out. Old libraries use what their own dependencies deprecate.
WITHOUT_FRAMEWORKS = --ignore tests/test_api.py --ignore-glob "*/test_framework*" \
	-k "not frameworks and not langchain and not pydantic_ai" -W ignore::DeprecationWarning
test-lowest: $(VENV)/.for-development
	$(BIN)/uv venv --quiet --clear --python 3.11 .venv-lowest
	$(BIN)/uv pip compile --quiet --resolution lowest-direct --extra all pyproject.toml > .venv-lowest/lowest.txt
	$(INSTALL) --python .venv-lowest --constraints .venv-lowest/lowest.txt --editable ".[all]" --group test
	.venv-lowest/bin/pytest --numprocesses 3 --dist worksteal -m "not slow" $(WITHOUT_FRAMEWORKS) $(TESTS)

test-windows: $(VENV)/.for-development
	PATH="$(CURDIR)/$(BIN):$$PATH" scripts/windows-tests

# What depends on the version of Python, on other versions. The last run has kernels on an old Python, without langcode.
EXECUTOR = -m pytest --numprocesses 3 --dist worksteal tests/jupyter/conformance tests/jupyter/test_time_travel.py \
	tests/jupyter/copies/test_types.py tests/jupyter/test_newer_pythons.py $(NOTEBOOK_KERNEL)
FOR_EXECUTOR = --editable ".[data,server]" duckdb hypothesis ipywidgets polars pytest pytest-timeout pytest-xdist \
	scikit-learn
test-all: test-on-3.12 test-on-3.13 test-on-3.14 test-on-3.15
	$(BIN)/uv venv --quiet --clear --python 3.9 .venv-3.9
	$(INSTALL) --python .venv-3.9 ipykernel duckdb matplotlib pandas polars pyarrow scikit-learn tqdm
	LANGCODE_TEST_ENV=$(CURDIR)/.venv-3.9 $(BIN)/python $(EXECUTOR) -k "not remote"

test-on-%: NOTEBOOK_KERNEL = tests/jupyter/served/test_ordinary.py tests/jupyter/served/test_steps.py
test-on-3.12: FOR_EXECUTOR += "ipykernel==6.29.*"
test-on-%: $(VENV)/.for-development
	$(BIN)/uv venv --quiet --clear --python $* .venv-$*
	$(INSTALL) --python .venv-$* $(FOR_EXECUTOR)
	.venv-$*/bin/python $(EXECUTOR)

$(BIN)/uv:
	python3 -m venv $(VENV)
	$(BIN)/pip install --quiet uv

$(VENV)/.for-run: pyproject.toml | $(BIN)/uv
	$(INSTALL) --python $(VENV) --editable ".[data]"
	touch $@

$(VENV)/.for-development: pyproject.toml | $(BIN)/uv
	$(INSTALL) --python $(VENV) --editable ".[all]" --group dev
	touch $@
