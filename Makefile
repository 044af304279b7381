PYTHON ?= python3
VERSION := $(shell sed -n 's/^__version__ = "\(.*\)"/\1/p' extender/__init__.py)
REPOSITORY ?= kube-placement-extender
IMAGE ?= $(REPOSITORY):$(VERSION)
BUILDER ?= $(if $(shell command -v docker),docker,buildah)
VENV := build/venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
PIN := uv pip compile pyproject.toml --quiet --universal --python-version 3.11 \
	--no-header --no-annotate

.PHONY: demo test test-slow quick test-nodes test-versions fuzz lint bench stubs overlays reasons pins image push

demo: $(VENV)/.demo
	@$(BIN)/extender demo $(ARGS)

test: $(VENV)/.dev
	$(BIN)/pytest --numprocesses=2 --dist=loadfile -m "not slow" $(ARGS)

test-slow: $(VENV)/.dev
	$(BIN)/pytest -m slow $(ARGS)

quick: lint
	$(BIN)/pytest --quiet --numprocesses=auto --dist=worksteal --ignore=tests/e2e $(ARGS)

test-nodes: $(VENV)/.dev
	@$(BIN)/python -m tests.nodes $(ARGS)

test-versions: $(VENV)/.dev
	for version in 1.30.3 1.32.3 1.34.3; do \
		EXTENDER_SANDBOX_VERSION=$$version $(BIN)/pytest tests/e2e $(ARGS) || exit; \
	done

fuzz: $(VENV)/.dev
	$(BIN)/pytest tests/fuzz --hypothesis-profile=long --timeout=0 $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev
	$(BIN)/python -m tests.bench $(ARGS)

image:
	$(BUILDER) build --tag $(IMAGE) $(ARGS) .

push:
	$(BUILDER) push $(IMAGE)

stubs: $(VENV)/.dev
	$(BIN)/python -m grpc_tools.protoc -I. --python_out=. --pyi_out=. --grpc_python_out=. \
		extender/pods/policies/wire/*.proto

overlays: $(VENV)/.dev
	$(BIN)/python -m tests.overlays

reasons: $(VENV)/.dev
	$(BIN)/python -m tests.reasons

# Needs uv. Run it after changing the dependencies in pyproject.toml.
pins:
	$(PIN) --extra demo --group dev --output-file requirements-dev.txt
	$(PIN) --constraint requirements-dev.txt --output-file requirements.txt

$(VENV)/.demo: pyproject.toml requirements-dev.txt
	@echo "Installing Python packages into $(VENV)"
	@$(PYTHON) -m venv $(VENV)
	@$(PIP) --constraint requirements-dev.txt --editable '.[demo]'
	@touch $@

$(VENV)/.dev: $(VENV)/.demo
	@echo "Installing the test tools into $(VENV)"
	@$(PIP) --requirement requirements-dev.txt
	@touch $@
