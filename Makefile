PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# The version that development uses. The package itself takes any torch from 2.11.
TORCH = torch==2.13.0

.PHONY: demo test lint bench

demo: $(VENV)/.installed
	$(BIN)/python -m anyrnn demo $(FILES)

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n 2 --dist loadfile

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.installed
	$(BIN)/pip install --quiet $(TORCH) --editable ".[bench]"
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/speed.py --odd --skip "compiled cell"
	$(BIN)/python benchmarks/families.py
	$(BIN)/python benchmarks/zoo.py
	$(BIN)/python benchmarks/layers.py
	$(BIN)/python benchmarks/costs.py
	$(BIN)/python benchmarks/streaming.py
	$(BIN)/python benchmarks/bounded.py --plot docs/memory.png
	$(BIN)/python benchmarks/keyed.py $(if $(EARTHQUAKES),--earthquakes $(EARTHQUAKES))

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH) --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install --quiet $(TORCH) --editable ".[dev]"
	touch $@
