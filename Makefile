PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo playground test test-all test-browser lint

demo: $(VENV)/.has-cubelet
	$(BIN)/cubelet demo

playground: | $(BIN)/python
	$(BIN)/python examples/browser/serve.py

test: $(VENV)/.has-test
	$(BIN)/pytest -q -n auto --dist worksteal

test-all: $(VENV)/.has-test
	$(BIN)/pytest -q -n auto --dist worksteal --all

test-browser: $(VENV)/.has-test
	CUBELET_TEST_NETWORK=1 $(BIN)/pytest -q --all tests/browser

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# A machine with an NVIDIA driver gets the CUDA extra that the driver can run.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: \(1[23]\).*/[cuda\1]/p')

$(VENV)/.has-cubelet: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e '.$(CUDA)'
	touch $@

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e '.[$*]'
	touch $@
