# Every target creates .venv if it is missing. PYTHON=/path/to/python selects the interpreter.
BIN := .venv/bin
INSTALL_STAMP := .venv/.installed
# pytest-xdist starts one worker per core, so OpenMP threads would oversubscribe the CPU.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal
# Many broad tests wait for subprocesses or the disk, so one more worker than cores fills the CPU.
BROAD_WORKER_COUNT = $$(($$($(BIN)/python -c "import os; print(os.process_cpu_count())") + 1))

.PHONY: install demo test test-docs test-broad test-long bench lint site

install: $(INSTALL_STAMP)

$(INSTALL_STAMP): pyproject.toml constraints.txt
	@test -x $(BIN)/python || { python=$$(sh scripts/find_python.sh) && "$$python" -m venv .venv; }
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt -e ".[dev]"
	@touch $@

demo: $(INSTALL_STAMP)
	$(BIN)/python -m bmc_pymc

test: $(INSTALL_STAMP)
	$(PYTEST) -m "not docs and not broad and not long"

test-docs: $(INSTALL_STAMP)
	$(PYTEST) -m docs

test-broad: $(INSTALL_STAMP)
	$(PYTEST) --numprocesses=$(BROAD_WORKER_COUNT) -m broad

test-long: $(INSTALL_STAMP)
	$(PYTEST) -m long

bench: $(INSTALL_STAMP)
	$(BIN)/python benchmarks/peers.py

# scripts/notebook_pages.py executes the notebooks that have no current copy in build/notebooks.
site: $(INSTALL_STAMP)
	$(BIN)/mkdocs build --quiet

lint: $(INSTALL_STAMP)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
