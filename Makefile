PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable
UV := .venv/uv/bin/uv

.PHONY: demo test test-installs test-peers live lint dev pins

# make demo LAKE=s3://bucket/prefix
demo: .venv/.all
	$(BIN)/routelake demo $(if $(LAKE),"$$LAKE")

test: dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

# The wheel in new environments with no pins, at the newest versions and at the lowest that it declares.
test-installs: dev $(UV)
	PATH="$$PATH:$(abspath $(dir $(UV)))" $(BIN)/python -m pytest tests/install -m installs --numprocesses 2

# Whether routelake resolves beside vLLM, SGLang and the trainers. It reads only their metadata.
test-peers: dev $(UV)
	PATH="$$PATH:$(abspath $(dir $(UV)))" $(BIN)/python -m pytest tests/install -m peers --numprocesses 2

# Real vLLM, SGLang, TRL and verl on the CPU. The first time, it builds three environments of about 3.5 GB.
live: dev
	PYTHON=$(PYTHON) .ci/vllm-env .engines/vllm
	PYTHON=$(PYTHON) .ci/sglang-env .engines/sglang
	PYTHON=$(PYTHON) .ci/verl-env .engines/verl
	ROUTELAKE_VLLM_PYTHON=$(CURDIR)/.engines/vllm/bin/python ROUTELAKE_SGLANG_PYTHON=$(CURDIR)/.engines/sglang/bin/python \
		ROUTELAKE_VERL_PYTHON=$(CURDIR)/.engines/verl/bin/python $(BIN)/python -m pytest -m live

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

dev: .venv/.dev

# Rewrites the pins from what is installed. Triton is left out: a CUDA build of torch pins its own.
pins:
	$(BIN)/python -m pip freeze --exclude-editable --exclude triton | sed 's/+cpu$$//' > constraints.txt

$(UV): | dev
	$(BIN)/python -m pip install --quiet --target .venv/uv uv

.venv/.all .venv/.dev: .venv/.%: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "routelake needs Python 3.11 or newer: try make PYTHON=python3.12")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) '.[$*]'
	touch $@
