VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
BIN := .venv/bin

.PHONY: test lint docs configs demo label benchmark benchmark-label check-gpu test-cuda test-label test-install FORCE
.PRECIOUS: .venv/.made .venv-label/.made .venv-peers/.made

test: .venv/.test
	$(BIN)/pytest -n 2 --dist worksteal

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/.test
	$(BIN)/python -m sphinx --fail-on-warning --keep-going --fresh-env --quiet -c docs . build/site

configs: .venv/.test
	$(BIN)/python -m bundles.config.template

demo: .venv/.demo
	$(BIN)/medseg demo

# MONAI Label needs pydicom 2, so it has a separate environment.
label: .venv-label/.installed
	@echo "Start the server with: .venv-label/bin/medseg label --studies DIRECTORY"

# The peers have many dependencies, so they have a separate environment.
benchmark: .venv-peers/.installed
	.venv-peers/bin/python -m benchmarks $(DATA) $(ONLY)

benchmark-label: .venv-label/.installed
	.venv-label/bin/python -m benchmarks.monai_label $(DATA)

check-gpu: .venv/.test
	$(BIN)/python -m benchmarks.gpu $(DATA)

test-cuda: .venv/.test
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'no CUDA device'"
	$(BIN)/pytest

test-label: .venv-label/.test
	.venv-label/bin/pytest tests/label tests/io/dicom tests/io/test_discovery.py tests/integration/test_invalid_inputs.py \
		tests/real/test_shipped_models.py::test_jpeg_2000_series_gives_the_mask_of_its_nifti_conversion

# Installs the last commit as users do, and segments the DICOM series in SERIES.
test-install:
	.ci/check-install "$(SERIES)" "$$($(PYTHON) -c 'import sys; print(sys.executable)')" python3.15

# An environment is recreated whenever the interpreter or the dependencies differ from those that it was created with.
%/.made: FORCE
	@$(PYTHON) -c "" 2>/dev/null || { echo "This needs Python $(VERSION), but $(PYTHON) does not run. Install it from \
	python.org, or with \`pyenv install $(VERSION)\` or \`uv python install $(VERSION)\`, or name it: make PYTHON=PATH"; exit 1; } >&2
	@expected="$$($(PYTHON) -VV; cksum < setup.cfg)"; [ "$$expected" = "$$(cat $@ 2>/dev/null)" ] || \
		{ echo "Making $*" && $(PYTHON) -m venv --clear $* && echo "$$expected" > $@; }

.venv/.demo .venv/.test: .venv/.%: .venv/.made
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@

.venv-label/.installed: .venv-label/.made
	.venv-label/bin/pip install --quiet --editable ".[label]"
	.venv-label/bin/pip install --quiet --no-deps monailabel==0.8.5 pydicom-seg==0.4.1
	touch $@

.venv-label/.test: .venv-label/.installed
	.venv-label/bin/pip install --quiet hypothesis pytest
	touch $@

.venv-peers/.installed: .venv-peers/.made
	.venv-peers/bin/pip install --quiet --editable ".[peers]"
	touch $@
