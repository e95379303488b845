# Runs every check, as `.ci/run` does on a developer's machine. Runners have no GPU, so the tests
# use the fake driver.
name: CI

on:
  push:
    branches: ["**"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    name: Checks
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Make room for the frameworks
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Install Wine
        run: |
          sudo apt-get update
          sudo apt-get install --yes --no-install-recommends wine wine64
      # ThreadSanitizer refuses an address space that is as random as the runner's.
      - run: sudo sysctl vm.mmap_rnd_bits=28
      - run: .ci/run
        env:
          PIP_NO_CACHE_DIR: "1"
