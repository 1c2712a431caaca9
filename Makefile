# Each target sets up what it needs in .venv, at the versions in requirements.lock.
PYTHON ?= python3
BIN := .venv/bin
VISION := .tools/vision
WINDOWS := .tools/windows
TORCH := torch==2.13.0
NEW_ENOUGH := 'import sys; sys.version_info >= (3, 10) or sys.exit("lazyres needs Python 3.10 or later, \
but %s is %s. Name another, as in: make demo PYTHON=python3.12" % (sys.executable, sys.version.split()[0]))'
BACKENDS := s3,s3fs,http,hdf5,gs,az,hf
INSTALL := $(BIN)/python -m pip install --quiet --constraint requirements.lock
UV := $(BIN)/uv --quiet pip
CONDA := micromamba create --quiet --yes -c conda-forge --prefix $(CURDIR)/

.PHONY: demo test test-tools test-integrations test-versions test-windows lint bench soak lock minio

demo: .venv/.examples
	$(BIN)/python examples/s3_pix2pix/train.py

# These start many interpreters, and take as long as half of the rest.
TOOLS := tests/check tests/adopt tests/examples tests/test_docs.py tests/test_five_failures.py \
	tests/test_cli_check.py tests/test_cli_serve.py tests/loader/test_gunicorn.py

test: .venv/.group-test minio
	$(BIN)/pytest -n 2 --dist worksteal $(addprefix --ignore=,$(TOOLS))

test-tools: .venv/.group-test
	$(BIN)/pytest -n 2 --dist worksteal $(TOOLS)

test-integrations: .venv/.group-test .venv/.group-integrations $(VISION)/.ready
	$(BIN)/pytest tests/integrations --ignore=tests/integrations/vision
	$(VISION)/bin/pytest tests/integrations/vision

# The core, the loaders and each backend. Other tests: make test-versions VERSIONED=tests/adopt
VERSIONED ?= tests/fields tests/system tests/runtime tests/released \
	tests/loader --ignore=tests/loader/test_gunicorn.py \
	tests/storage/test_contract.py tests/storage/test_clouds.py tests/storage/s3/test_faults.py \
	tests/storage/cache/test_epochs.py tests/formats/hdf5/test_remote.py tests/formats/dicts/test_formats.py \
	tests/remote/test_calls.py tests/mount/test_folder.py

test-versions: .tools/oldest/.ready .tools/newest/.ready
	.tools/oldest/bin/python -m pytest -n 2 --dist worksteal $(VERSIONED)
	.tools/newest/bin/python -m pytest -n 2 --dist worksteal $(VERSIONED)

# It needs Wine, as in `apt install wine wine64`, and over an hour on two cores.
# Some of the tests: make test-windows ONLY=tests/remote
test-windows: $(WINDOWS)/.ready
	.ci/wine -m pytest -n 2 --dist worksteal --timeout 600 $(ONLY)

lint: .venv/.group-test .venv/.group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	for platform in linux darwin win32; do \
	  $(BIN)/mypy --platform $$platform --cache-dir .mypy_cache/$$platform || exit; done
	$(BIN)/lint-imports

# One or more of them: make bench ONLY="s3 hdf5"
bench: .venv/.group-bench .venv/.litdata $(VISION)/.ready
	$(BIN)/python -m benchmarks $(ONLY)

soak: .venv/.group-bench
	$(BIN)/python -m benchmarks soak

# torch's CUDA packages are left out: torch pins them itself, and its CPU build needs none.
# So is torchvision, which only litdata asks for.
lock: .venv/.examples
	{ echo '# Constraints for every `make` target. `make lock` rewrites this file.'; \
	  printf '$(TORCH)\npip\nuv\n' | $(UV) compile pyproject.toml - --all-extras \
	    --group test --group lint --group bench --group litdata --group integrations \
	    --universal --python-version 3.10 --no-header --no-annotate \
	  | grep -vE '^(nvidia-|cuda-|triton|torchvision)'; } > requirements.lock.new
	mv requirements.lock.new requirements.lock

# The signature tests need MinIO. Without it they are skipped, except in CI.
minio:
	@if [ ! -x .tools/minio/bin/minio ] && ! command -v minio >/dev/null && command -v micromamba >/dev/null; \
	then $(CONDA).tools/minio minio-server; fi

# A .venv that is broken or too old is made anew. For torch, a wheel that pip has at hand comes
# first, and then the build for this machine's GPU, or for none.
.venv/.examples: pyproject.toml requirements.lock
	@$(BIN)/python -c $(NEW_ENOUGH) 2>/dev/null || \
	  { $(PYTHON) -c $(NEW_ENOUGH) && $(PYTHON) -m venv --clear .venv; }
	@test -x $(BIN)/pip || $(BIN)/python -m ensurepip --default-pip >/dev/null
	@echo "Installing into .venv. The first time, this downloads about 350 MB, or 3 GB on Linux with a GPU."
	$(INSTALL) --upgrade pip uv
	$(INSTALL) --no-index --no-deps $(TORCH) 2>/dev/null || \
	  $(BIN)/uv pip install --python $(BIN)/python --torch-backend auto $(TORCH)
	$(INSTALL) --editable ".[examples]"
	touch $@

.venv/.group-%: .venv/.examples
	$(INSTALL) --editable ".[$(BACKENDS)]" --group $*
	touch $@

.venv/.litdata: .venv/.examples
	$(INSTALL) --no-deps --group litdata
	touch $@

# torchvision, with its own torch: about 5.5 GB.
$(VISION)/.ready: pyproject.toml requirements.lock
	test -x $(VISION)/bin/python || $(PYTHON) -m venv $(VISION)
	grep -v '^torch==' requirements.lock > $(VISION)/constraints.txt
	$(VISION)/bin/python -m pip install --quiet --constraint $(VISION)/constraints.txt --upgrade pip
	$(VISION)/bin/python -m pip install --quiet --constraint $(VISION)/constraints.txt \
	  --editable ".[s3,hdf5]" --group vision
	touch $@

# Python 3.10, with each requirement at the lower bound that pyproject.toml states.
.tools/oldest/.ready: .venv/.examples
	$(CONDA)$(@D) python=3.10 'pytorch=2.4.*=cpu_generic*' numpy=1.24
	$(UV) compile pyproject.toml --extra $(BACKENDS) --python $(@D)/bin/python --no-deps \
	  --resolution lowest-direct --no-emit-package torch --no-emit-package numpy > $(@D)/bounds.txt
	$(UV) install --python $(@D)/bin/python --editable ".[$(BACKENDS),examples]" --group test \
	  --constraints $(@D)/bounds.txt 'numpy==1.24.*'
	touch $@

.tools/newest/.ready: .venv/.examples
	$(CONDA)$(@D) python=3.14 python-gil 'pytorch=2.10.*=cpu_generic*'
	grep -vE '^(torch|numpy|setuptools)==' requirements.lock > $(@D)/constraints.txt
	$(UV) install --python $(@D)/bin/python --editable ".[$(BACKENDS),examples]" --group test \
	  --constraints $(@D)/constraints.txt
	touch $@

# conda-forge puts pip in "lib", which to Wine is a second "Lib". A later cryptography, which moto
# needs, does not load under Wine 8.
$(WINDOWS)/.ready: .venv/.examples
	$(CONDA)$(@D)/python --platform win-64 python=3.11
	rm -rf $(@D)/python/lib
	sed 's/^cryptography==[^ ]*/cryptography==42.0.5/' requirements.lock > $(@D)/pins.txt
	$(UV) install --target $(@D)/python/Lib/site-packages --python-platform windows \
	  --python-version 3.11 --requirements pyproject.toml --extra $(BACKENDS),examples --group test \
	  --constraints $(@D)/pins.txt --overrides $(@D)/pins.txt
	touch $@
