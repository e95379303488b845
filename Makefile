# Every target sets up what it needs: `packages` in a scratch folder, the others in .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --no-compile
PYTEST := $(BIN)/pytest --numprocesses logical --maxprocesses 4 --maxschedchunk 1
SOURCES := pyproject.toml CMakeLists.txt $(wildcard native/*.* native/*/*)
CORE_TESTS := $(addprefix tests/,compat format load move os pump released save) \
  $(addprefix --ignore=tests/,pump/test_endurance.py pump/test_process.py save/test_save_safety.py)
# What `make windows` runs. Wine is slow, so it is what rests most on the system.
WINDOWS_TESTS ?= -m "not hypothesis and not slow" -k "not cuda and not benchmark" \
  $(addprefix tests/,os/test_every_system.py os/test_windows.py released save/test_save.py \
  save/test_writer.py load/test_stream.py)
MYPY_OS := $(BIN)/mypy src/tensorlift/_os --follow-imports skip

# Python compiles only the modules that are imported, and must keep them for the next process.
unexport PYTHONDONTWRITEBYTECODE
# A compiler's error must stop the build, and not give a pure-Python package.
export TENSORLIFT_REQUIRE_NATIVE ?= 1

.PHONY: demo quick test libraries servers windows lint docs kernel packages clean

demo: .venv/with-demo
	$(BIN)/tensorlift bench --repeats 2

quick: .venv/with-quick
	$(PYTEST) -p support.quick -m "not slow and not hub" $(CORE_TESTS)

test: .venv/with-dev
	$(PYTEST)

# Versions of libraries that cannot share the environment. Without them, their tests are skipped.
libraries: .venv/with-dev
	for list in tests/integrations/*.txt; do \
	  $(INSTALL) --no-deps --upgrade --requirement $$list \
	    --target .venv/libraries/$$(basename $$list .txt) || exit; \
	done

# Storage servers, by micromamba and npm. Without them, their tests are skipped.
servers: .venv/pyvenv.cfg
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv/servers --channel conda-forge minio-server nginx
	npm install --silent --prefix .venv/servers azurite

windows: .venv/windows/installed
	.ci/wine -m pytest -p no:cacheprovider $(WINDOWS_TESTS)

lint: .venv/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(MYPY_OS) --platform win32 --exclude '/(linux|macos|posix)/' --cache-dir .mypy_cache/win32
	$(MYPY_OS) --platform darwin --exclude '/(linux|windows)/' --cache-dir .mypy_cache/darwin
	$(BIN)/lint-imports

docs: .venv/with-docs
	$(BIN)/mkdocs build --strict

packages:
	PYTHON=$(PYTHON) .ci/check-packages

# The GPU kernels' PTX is committed, so that building needs no CUDA. An old compiler suits old drivers.
kernel:
	$(PYTHON) -m pip install --quiet --upgrade --target build/nvrtc nvidia-cuda-nvrtc-cu12==12.0.140
	LD_LIBRARY_PATH=build/nvrtc/nvidia/cuda_nvrtc/lib $(PYTHON) native/cuda/compile_kernels.py libnvrtc.so.12

clean:
	rm -rf .venv build dist

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/windows/installed: pyproject.toml .ci/install-windows
	PYTHON=$(PYTHON) .ci/install-windows
	touch $@

.venv/built: $(SOURCES) | .venv/pyvenv.cfg
	$(INSTALL) --editable .
	touch $@

# The name means the project that is already installed, so pip adds the extra and compiles nothing.
.venv/with-%: pyproject.toml | .venv/built
	$(INSTALL) 'tensorlift[$*]'
	touch $@
