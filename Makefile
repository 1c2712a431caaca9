# Each target sets up what it needs in .venv, at the versions in requirements.lock.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint requirements.lock

.PHONY: demo test test-integrations lint bench soak lock minio

demo: .venv/.examples
	$(BIN)/python examples/s3_pix2pix/train.py

test: .venv/.group-test minio
	$(BIN)/pytest -n 2 --dist worksteal

test-integrations: .venv/.group-test .venv/.group-integrations
	$(BIN)/pytest tests/integrations

lint: .venv/.group-test .venv/.group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# One or more of them: make bench ONLY="s3 hdf5"
bench: .venv/.group-bench
	$(BIN)/python -m benchmarks $(ONLY)

soak: .venv/.group-bench
	$(BIN)/python -m benchmarks soak

# torch's CUDA packages are left out: torch pins them itself, and its CPU build needs none.
lock: .venv/.examples
	$(BIN)/python -m pip install --quiet uv
	{ echo '# Constraints for every `make` target. `make lock` rewrites this file.'; \
	  printf 'torch==2.13.0\npip\n' | $(BIN)/uv pip compile --quiet pyproject.toml - --all-extras \
	    --group test --group lint --group bench --group integrations \
	    --universal --python-version 3.10 --no-header --no-annotate \
	  | grep -vE '^(nvidia-|cuda-|triton)'; } > requirements.lock.new
	mv requirements.lock.new requirements.lock

# The signature tests need MinIO. Without it they are skipped, except in CI.
minio:
	@if [ ! -x .tools/minio/bin/minio ] && ! command -v minio >/dev/null && command -v micromamba >/dev/null; \
	then micromamba create --quiet --yes --prefix "$(CURDIR)/.tools/minio" -c conda-forge minio-server; fi

.venv/.examples: pyproject.toml requirements.lock
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) --upgrade pip
	$(INSTALL) torch==2.13.0
	$(INSTALL) --editable ".[examples]"
	touch $@

.venv/.group-%: .venv/.examples
	$(INSTALL) --editable ".[s3fs]" --group $*
	touch $@
