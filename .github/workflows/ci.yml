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
        python: ["3.10", "3.11", "3.13"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: mamba-org/setup-micromamba@v2 # `make test` installs MinIO with it
      # Type stubs differ between the locked NumPy versions, so one Python checks the types.
      - if: matrix.python == '3.11'
        run: bash .ci/run
      - if: matrix.python != '3.11'
        run: make test
