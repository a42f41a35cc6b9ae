# Each target creates the environment in .venv if it is missing or out of date.
PYTHON_VERSION := $(strip $(shell cat .python-version))
PRINT_VERSION := -c 'import sys; print("%d.%d" % sys.version_info[:2])'
PYTHON ?= $(if $(shell python$(PYTHON_VERSION) $(PRINT_VERSION) 2>/dev/null),python$(PYTHON_VERSION),python3)
BIN := $(CURDIR)/.venv/bin
INSTALL := "$(BIN)/python" -m pip install --quiet --constraint constraints.txt
# Toy models gain little from a second thread, and with one their results do not depend on the cores.
ONE_THREAD := OMP_NUM_THREADS=1
PYTEST := $(ONE_THREAD) "$(BIN)/pytest" --numprocesses 2 --dist worksteal
SPHINX_BUILD := $(ONE_THREAD) "$(BIN)/sphinx-build" --quiet --jobs 2 --conf-dir docs
export PATH := $(BIN):$(PATH)

.PHONY: quickstart test pytest lint book book-preview notebooks

quickstart: .venv/library
	"$(BIN)/python" -m nmt_core.course.quickstart

test: .venv/tools
	$(MAKE) --jobs 2 lint pytest

# Many tests start the command, which would compile the library each time if no bytecode is cached.
pytest: .venv/tools
	"$(BIN)/python" -m compileall -q nmt_core
	$(PYTEST) -m "not book"

lint: .venv/tools
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"

# The chapters that the tests run as scripts reuse the training runs of the build.
book: export NMT_RUNS := $(or $(NMT_RUNS),$(CURDIR)/runs)
book: .venv/tools
	rm -rf build/book
	$(SPHINX_BUILD) --fail-on-warning . build/book
	$(PYTEST) -m book -rfEs

# Shows the outputs saved in the notebooks, and executes nothing.
book-preview: .venv/tools
	$(SPHINX_BUILD) --define nb_execution_mode=off . build/preview

notebooks: .venv/tools
	$(ONE_THREAD) "$(BIN)/python" -m nmt_core.course.notebooks
	"$(BIN)/python" -m nmt_core.course.pages

.venv/library: pyproject.toml constraints.txt .python-version
	@test -x "$(BIN)/python" || test "$$($(PYTHON) $(PRINT_VERSION))" = "$(PYTHON_VERSION)" || { \
		echo "error: $(PYTHON) is not Python $(PYTHON_VERSION); install that version, or run make PYTHON=/path/to/python$(PYTHON_VERSION)" >&2; exit 1; }
	test -x "$(BIN)/python" || $(PYTHON) -m venv .venv
	@test "$$("$(BIN)/python" $(PRINT_VERSION))" = "$(PYTHON_VERSION)" || { \
		echo "error: .venv does not use Python $(PYTHON_VERSION); delete .venv and run make again" >&2; exit 1; }
	$(INSTALL) --editable .
	touch $@

.venv/tools: .venv/library
	$(INSTALL) --editable ".[dev]"
	touch $@
