# Each target sets up what it needs in .venv, at the versions in requirements.lock.
PYTHON ?= python3
BIN := .venv/bin
TORCH := torch==2.13.0
NEW_ENOUGH := 'import sys; sys.version_info >= (3, 10) or sys.exit("lazyres needs Python 3.10 or later, \
but %s is %s. Name another, as in: make demo PYTHON=python3.12" % (sys.executable, sys.version.split()[0]))'
BACKENDS := s3,s3fs,http,hdf5,gs,az,hf
INSTALL := $(BIN)/python -m pip install --quiet --constraint requirements.lock
PYTEST := -m pytest -n 2 --dist worksteal

.PHONY: demo quick test test-programs test-integrations test-versions test-windows lint bench soak lock minio ffmpeg

demo: .venv/.examples
	$(BIN)/python examples/s3_pix2pix/train.py

# pyproject.toml describes the markers.
quick: .venv/.group-test
	$(BIN)/python $(PYTEST) -m quick

test: .venv/.group-test minio
	$(BIN)/python $(PYTEST) -m "not programs"

test-programs: .venv/.group-test
	$(BIN)/python $(PYTEST) -m programs

test-integrations: .venv/.group-test .venv/.group-integrations .tools/vision/.ready ffmpeg
	$(BIN)/pytest tests/integrations --ignore=tests/integrations/vision
	.tools/vision/bin/pytest tests/integrations/vision

# Other tests than the marked ones: make test-versions ONLY=tests/adopt
test-versions: .tools/oldest/.ready .tools/newest/.ready
	.tools/oldest/bin/python $(PYTEST) $(or $(ONLY),-m versions)
	.tools/newest/bin/python $(PYTEST) $(or $(ONLY),-m versions)

# It needs Wine, as in `apt install wine wine64`, and over an hour on two cores.
# Some of the tests: make test-windows ONLY=tests/remote
test-windows: .tools/windows/.ready
	.ci/wine $(PYTEST) --timeout 600 $(ONLY)

lint: .venv/.group-test .venv/.group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	for platform in linux darwin win32; do \
	  $(BIN)/mypy --platform $$platform --cache-dir .mypy_cache/$$platform || exit; done
	$(BIN)/lint-imports

# One or more of them: make bench ONLY="s3 hdf5"
bench: .venv/.group-bench .venv/.litdata .tools/vision/.ready
	$(BIN)/python -m benchmarks $(ONLY)

soak: .venv/.group-bench
	$(BIN)/python -m benchmarks soak

# torch's CUDA packages are left out: torch pins them itself, and its CPU build needs none.
# So is torchvision, which only litdata asks for.
lock: .venv/.examples
	{ echo '# Constraints for every `make` target. `make lock` rewrites this file.'; \
	  printf '$(TORCH)\npip\nuv\n' | $(BIN)/uv --quiet pip compile pyproject.toml - --all-extras \
	    --group test --group lint --group bench --group litdata --group integrations \
	    --universal --python-version 3.10 --no-header --no-annotate \
	  | grep -vE '^(nvidia-|cuda-|triton|torchvision)'; } > requirements.lock.new
	mv requirements.lock.new requirements.lock

minio ffmpeg:
	@.ci/environment $@

.tools/%/.ready: .venv/.examples .ci/environment
	PYTHON=$(PYTHON) .ci/environment $*
	touch $@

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
