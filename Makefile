PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo playground test test-all test-browser lint test-arm64 test-arm64-sve test-windows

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

# Other hosts, under emulators. Each runs the self-test, and a sample of the suite on the CPU.
# qemu is some twenty times slower than Wine, so it keeps to the tests of generated code.
test-arm64 test-arm64-sve: SAMPLE ?= 40
test-arm64 test-arm64-sve: SAMPLED ?= $(patsubst %,tests/conformance/test_%.py,assert_and_print atomics \
	barriers bounds casts control_flow floats integers lines planes storage_types) tests/ops/test_scans.py
test-windows: SAMPLE ?= 300
test-windows: SAMPLED ?= tests/conformance tests/ops
# qemu itself aborts when the child of a fork starts a thread, so the tests of fork are left out.
test-arm64 test-arm64-sve: RUNTIME_TESTS := tests/test_cpu.py -k 'threads or wild'
test-windows: RUNTIME_TESTS := $(patsubst %,tests/test_%.py,cpu devices graphs runtime warm_calls) -k 'not sm_90a'
test-arm64 test-arm64-sve test-windows: test-%:
	tools/other_host $* -m cubelet selftest
	CUBELET_TEST_DEVICES=cpu tools/other_host $* -m pytest -q --named-devices \
		--sample $(SAMPLE) --sample-seed $* $(SAMPLED)
	tools/other_host $* -m pytest -q $(RUNTIME_TESTS)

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
