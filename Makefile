PYTHON ?= python3
VENV ?= .venv
COLAB_PYTHON ?= python3.13
BIN := $(VENV)/bin
JAXS_LIBTPU := import importlib.metadata as m; print(next(r for r in m.requires("jax") if "libtpu" in r).split(";")[0])

# With huge pages, glibc's heap takes far fewer page faults, which are slow in a virtual machine.
PYTEST := GLIBC_TUNABLES=glibc.malloc.hugetlb=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-fast test-every-python test-presets test-tutorial test-colab lint tools

demo: $(VENV)/.installed
	$(BIN)/mlm-tpu train demo

test: $(VENV)/.installed-dev $(VENV)/transformers4 $(VENV)/tpu
	$(PYTEST) -m "not full_size"

test-fast: $(VENV)/.installed-dev
	$(PYTEST) -m "not slow"

test-every-python: $(VENV)/.installed-dev
	$(PYTEST) -m "not slow or every_python"

# Takes a minute or more for each program of each preset, so CI leaves it out.
test-presets: $(VENV)/.installed-dev $(VENV)/tpu
	$(BIN)/pytest -m full_size tests/tpu/test_compiler.py

# The tutorial as written, in a fresh environment. It takes minutes, so CI follows it with a tiny model.
test-tutorial: $(VENV)/.installed-dev
	$(BIN)/pytest -m full_size tests/test_tutorial.py

# Takes minutes and needs the package index, so CI leaves it out.
test-colab: $(VENV)/.installed-dev .venv-colab/.installed
	$(BIN)/pytest tests/notebooks/test_colab_pins.py

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/hadolint docker/Dockerfile
	if [ -x $(VENV)/tools/bin/shellcheck ]; then $(VENV)/tools/bin/shellcheck .ci/run scripts/*.sh mlm_tpu/tpu/launching/job.sh; fi

# Optional, and needs micromamba: shellcheck for `lint`, and the real gcloud for one test.
tools: $(VENV)/tools
$(VENV)/tools: | $(BIN)/pip
	micromamba create --yes --quiet --no-pyc --prefix $(abspath $@) --channel conda-forge google-cloud-sdk shellcheck

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@ $(VENV)/.installed

# What a notebook finds in Colab before its first cell.
.venv-colab/.installed: tests/notebooks/colab-pins.txt
	$(COLAB_PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --no-compile --requirement $<
	touch $@

# Exports are tested in the previous major version too.
$(VENV)/transformers4: | $(BIN)/pip
	$(BIN)/pip install --quiet --no-deps --target $@ "transformers==4.57.*" "huggingface-hub<1" "tokenizers==0.22.*" requests urllib3 idna certifi charset-normalizer

# The TPU compiler, kept off the import path: only tests in a network namespace of their own load it.
# Not every platform and package index has it. Where one does, a failed install is an error.
$(VENV)/tpu: $(VENV)/.installed-dev
	@if $(BIN)/pip index versions libtpu >/dev/null 2>&1; then \
		$(BIN)/pip install --quiet --no-deps --upgrade --target $@ "$$($(BIN)/python -c '$(JAXS_LIBTPU)')"; \
	else \
		echo "WARNING: pip offers no libtpu here, so the tests that need the TPU compiler will be skipped." >&2; \
	fi

# The last Transformers with Flax models, as a peer for benchmarks/. Its T5 needs an older jax.
$(VENV)/flax:
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet "transformers==4.57.*" jax==0.6.2 flax==0.10.7
