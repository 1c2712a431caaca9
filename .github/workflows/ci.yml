name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  # These jobs together run what `.ci/run` does.
  linux:
    name: make ${{ matrix.target }}, Python ${{ matrix.python }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        target: [test]
        python: ["3.10", "3.11", "3.13", "3.14"]
        include:
          # Type stubs differ between the locked NumPy versions, so one Python checks the types.
          - { target: lint, python: "3.11" }
          - { target: test-programs, python: "3.11" }
          - { target: test-integrations, python: "3.11" }
          - { target: test-versions, python: "3.11" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: mamba-org/setup-micromamba@v2 # for MinIO, and the Pythons of `make test-versions`
      - run: make ${{ matrix.target }}

  other-systems:
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        os: [windows-latest, macos-latest]
        python: ["3.11", "3.14"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install --upgrade pip
      - run: >-
          python -m pip install --constraint requirements.lock
          --editable ".[s3,s3fs,http,hdf5,gs,az,hf,examples]" --group test
      - run: python -m pytest -n 2 --dist worksteal --timeout 600
        env:
          CI: "" # or the signature tests would fail for want of MinIO, and not be skipped
