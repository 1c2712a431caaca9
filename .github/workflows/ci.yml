name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.11", "3.13", "3.14"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: mamba-org/setup-micromamba@v2 # for MinIO, and the Pythons of `make test-versions`
      # Type stubs differ between the locked NumPy versions, so one Python checks the types.
      - if: matrix.python == '3.11'
        run: bash .ci/run
      - if: matrix.python != '3.11'
        run: make test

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
