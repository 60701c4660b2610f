# A version for uv to find or download, or an interpreter's path.
PYTHON ?= $(shell cat .python-version)
VENV ?= .venv
MODEL ?= models/faces.safetensors
CHANGE ?= smile=0.8 mouth_open=0.4
BIN = $(VENV)/bin
INSTALL = scripts/uv.sh pip install --python $(BIN)/python --editable

.PHONY: demo edit studio install test lint

demo: $(VENV)/.installed
	$(BIN)/python run_train.py --config configs/demo.py

# For example: make edit PHOTO=me.jpg CHANGE="smile=0.6 nose_width=-0.3"
edit: $(VENV)/.installed
	$(BIN)/fenerf edit $(MODEL) --photo "$${PHOTO:?name a photo, as in: make edit PHOTO=me.jpg}" \
		--change $(CHANGE) --out "runs/edits/$$(basename "$${PHOTO%.*}")"

# For example: make studio MODEL=runs/demo STUDIO_FLAGS=--no-browser
studio: $(VENV)/.installed
	$(BIN)/fenerf studio $(MODEL) $(STUDIO_FLAGS)

# For example: make install EXTRAS=cuda,gcs
install: $(VENV)/.installed$(if $(EXTRAS),-$(EXTRAS))

test: $(VENV)/.installed-test
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile \
		--no-loadscope-reorder $(PYTEST_FLAGS)

lint: $(VENV)/.installed-lint node_modules/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	node_modules/.bin/tsc --project jsconfig.json

node_modules/.installed: package.json
	npm install --engine-strict --no-package-lock --no-audit --no-fund
	@touch $@

$(BIN)/python:
	@echo "Creating $(VENV) with Python $(PYTHON)."
	@scripts/uv.sh venv --seed --python $(PYTHON) $(VENV)

$(VENV)/.installed: pyproject.toml requirements.txt | $(BIN)/python
	@echo "Installing fenerf_jax in $(VENV)."
	@$(INSTALL) .
	@touch $@

$(VENV)/.installed-%: pyproject.toml requirements.txt | $(BIN)/python
	@echo "Installing fenerf_jax[$*] in $(VENV)."
	@$(INSTALL) ".[$*]"
	@touch $@
