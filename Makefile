PYTHON ?= python3
BIN := .venv/bin
FOLDERS := agents cellstate cli client lab local migrations schedulers server transactions

PIP_INSTALL := $(BIN)/python -m pip install --quiet --only-binary :all: --constraint constraints.txt
WORKER_COUNT ?= 4

.PHONY: install demo test test-unit test-cgroup2 test-install test-soak soak coverage lint format bench validate constraints clean

install: .venv/development-installed

# Only wheels, so that a pinned version without one fails here, and is not compiled for minutes.
.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15) and "Python 3.15 or later is needed: make PYTHON=/path/to/python3")'
	$(PYTHON) -m venv .venv
	$(PIP_INSTALL) --editable '.[postgres]'
	touch $@

.venv/development-installed: .venv/installed
	$(PIP_INSTALL) --group dev
	touch $@

demo: .venv/installed
	$(BIN)/cellsched demo

# The tests start hundreds of processes, and wait for them, so more run at once than there are cores.
test test-unit coverage: export PYTHONDONTWRITEBYTECODE =
test: install
	$(BIN)/pytest -m 'not (alone or install or soak)' --numprocesses $(WORKER_COUNT) --dist worksteal
	$(BIN)/pytest -m alone

test-unit: install
	$(BIN)/pytest -m 'not (integration or alone or install or soak)' --numprocesses auto --dist worksteal

# Includes the servers, schedulers, agents and commands that the tests start.
coverage: install
	$(BIN)/coverage erase
	$(BIN)/coverage run -m pytest -m 'not (alone or install or soak)' --numprocesses $(WORKER_COUNT) --dist worksteal
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report

# The agent's tests again, on a cgroup v2 kernel in a virtual machine. See docs/contributing.md.
test-cgroup2: install
	tests/run-in-cgroup2-vm env EXPECTED_CGROUP_VERSION=2 \
		$(BIN)/pytest -p no:cacheprovider tests/agents/test_limits.py tests/agents/test_delegation.py

# Installs the last commit from a wheel and from a git URL, and runs the demo from each.
test-install: install
	$(BIN)/pytest -m install

test-soak: install
	$(BIN)/pytest -m soak

# A campaign of 1,000 faults over 100,000 real tasks. Needs root. See docs/reliability.md.
soak: install
	$(BIN)/python -m tests.soak

lint: install .names
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy $(addprefix -p cellsched.,$(FOLDERS))
	$(BIN)/mypy --exclude 'peers|test_|solver' benchmarks examples
	PYTHONPATH=.names $(BIN)/lint-imports --no-cache

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# PEERS is a folder with Nomad and Kubernetes in it. See docs/performance.md.
bench: install
	$(BIN)/python -m benchmarks.placement
ifdef PEERS
	$(BIN)/python -m benchmarks.beside_peers "$(PEERS)"
endif
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.sharing
	$(BIN)/python -m benchmarks.conflicts
	$(BIN)/python -m benchmarks.breadth
	$(BIN)/python -m benchmarks.recovery
	$(BIN)/python -m benchmarks.simulator
	$(BIN)/python -m benchmarks.pages
	$(BIN)/python -m benchmarks.scale churn

# TRACES is a folder of public traces. See docs/validation.md.
validate: install
	$(BIN)/python -m benchmarks.validate_omega
ifdef TRACES
	$(BIN)/python -m benchmarks.validate_traces "$(TRACES)"
else
	@echo "Backfilling and GPU packing were not checked. For those: make validate TRACES=FOLDER"
endif

# The folders under the names that they are installed with, for mypy and import-linter.
.names: Makefile
	@rm -rf $@ && mkdir -p $@/cellsched
	@for folder in $(FOLDERS); do ln -s ../../$$folder $@/cellsched/$$folder; done

constraints: install
	$(BIN)/python -m pip freeze --exclude-editable > constraints.txt

clean:
	rm -rf .venv .names build dist *.egg-info
