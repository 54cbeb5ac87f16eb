PYTHON ?= python3
BIN := .venv/bin
INSTALL_STAMP := .venv/installed
PYTEST := $(BIN)/python -m pytest -q
DEVICE_TESTS := \
	$(addprefix tests/backends/test_,cuda.py differential.py triton.py) \
	$(addprefix tests/core/test_,contract.py devices.py formula.py gradients.py) \
	$(addprefix tests/core/test_,changing_parameters.py host_inputs.py metric_options.py) \
	tests/ir/test_operations.py tests/stats/test_order_statistics.py tests/test_stitched.py

.PHONY: demo test test-integration test-slow test-cuda lint docs benchmark benchmark-cuda

demo: $(INSTALL_STAMP)
	$(BIN)/python examples/pad_emotion.py
	$(BIN)/python examples/nilm.py

test: $(INSTALL_STAMP)
	$(PYTEST) -n 2 --dist worksteal

test-integration: $(INSTALL_STAMP)
	$(PYTEST) -n 2 --dist worksteal --integration -m integration

test-slow: $(INSTALL_STAMP)
	$(PYTEST) --slow -m slow

test-cuda: $(INSTALL_STAMP)
	$(PYTEST) --device cuda $(DEVICE_TESTS)

lint: $(INSTALL_STAMP)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(INSTALL_STAMP)
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs build/docs

benchmark: $(INSTALL_STAMP)
	$(BIN)/python -m benchmarks

benchmark-cuda: $(INSTALL_STAMP)
	$(BIN)/python -m benchmarks --device cuda --threads 1 \
		--only headline metrics wide_batches losses custom_scores bandwidth wrappers epoch_overhead

$(INSTALL_STAMP): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --requirement requirements-dev.txt --editable .
	@# pip would compile on one core, including thousands of files that nothing here imports.
	-$(BIN)/python -m compileall -qq -j0 -x '/tests/|/py312_|/transformers/models/' .venv/lib
	touch $@
