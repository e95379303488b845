# Every target sets up what it needs: `packages` in a scratch folder, the others in .venv.
PYTHON ?= python3
BIN := .venv/bin
SOURCES := pyproject.toml CMakeLists.txt $(wildcard native/*.* native/*/*)

.PHONY: demo test hosts servers lint packages clean

demo: .venv/installed
	$(BIN)/tensorlift bench

test: .venv/installed
	$(BIN)/pytest --numprocesses logical --maxprocesses 4

# Host libraries that cannot share the environment. Without them, their tests are skipped.
hosts: .venv/installed
	for host in tests/integrations/*.txt; do \
	  $(BIN)/pip install --quiet --no-deps --no-compile --upgrade --requirement $$host \
	    --target .venv/hosts/$$(basename $$host .txt) || exit; \
	done

# Storage servers, by micromamba and npm. Without them, their tests are skipped.
servers: .venv/installed
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv/servers --channel conda-forge minio-server nginx
	npm install --silent --prefix .venv/servers azurite

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

packages:
	PYTHON=$(PYTHON) .ci/check-packages

.venv/installed: $(SOURCES)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

clean:
	rm -rf .venv build dist
