# Builds what a release consists of, and keeps it as the run's artifacts. It publishes nothing.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    name: Wheels on ${{ matrix.runner }}
    runs-on: ${{ matrix.runner }}
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      # pyproject.toml says which wheels to build, and how to test each.
      - uses: pypa/cibuildwheel@v4.4.0
        env:
          CIBW_ENVIRONMENT: TENSORLIFT_REQUIRE_NATIVE=1
      - uses: actions/upload-artifact@v7
        with:
          name: wheels-${{ matrix.runner }}
          path: wheelhouse/*.whl
          if-no-files-found: error

  sdist:
    name: Source distribution
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: pipx run build --sdist
      - name: Install it, and use it outside the checkout
        working-directory: ${{ runner.temp }}
        env:
          TENSORLIFT_REQUIRE_NATIVE: "1"
        run: |
          python3 -m venv env
          env/bin/pip install "$GITHUB_WORKSPACE"/dist/*.tar.gz
          env/bin/python "$GITHUB_WORKSPACE/.ci/use-package.py"
      - uses: actions/upload-artifact@v7
        with:
          name: sdist
          path: dist/*.tar.gz
          if-no-files-found: error

  # pip takes this one wherever no other wheel fits, as on Windows and macOS.
  pure:
    name: Pure-Python wheel
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: pipx run build --wheel --config-setting wheel.cmake=false
      - name: Install it, and use it outside the checkout
        working-directory: ${{ runner.temp }}
        run: |
          python3 -m venv env
          env/bin/pip install "$GITHUB_WORKSPACE"/dist/*-py3-none-any.whl
          env/bin/python "$GITHUB_WORKSPACE/.ci/use-package.py"
      - uses: actions/upload-artifact@v7
        with:
          name: wheel-pure
          path: dist/*-py3-none-any.whl
          if-no-files-found: error

  pure-elsewhere:
    name: Pure-Python wheel on ${{ matrix.runner }}
    needs: pure
    runs-on: ${{ matrix.runner }}
    strategy:
      fail-fast: false
      matrix:
        runner: [windows-2025, macos-15]
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@v7
        with:
          name: wheel-pure
          path: dist
      - name: Install it, and use it
        run: |
          python -m pip install dist/*.whl
          python .ci/use-package.py
      - name: Test the system's own calls
        run: |
          python -m pip install 'tensorlift[quick,remote]'
          python -m pytest tests/os/test_{every_system,windows,macos}.py
