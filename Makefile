PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

OLDEST_PYTHON ?= python3.12
NEWEST_PYTHON ?= python3.14
VERSIONS ?= .venv-versions

WHEELS ?= wheels
REPORT ?= gpu-report.md
REPORT_VENV ?= .venv-report
SITE := import site; print(*site.getsitepackages(), sep="\n")

.PHONY: demo test test-gpu test-compiled test-cluster test-versions gpu-wheels gpu-report bench lint install

demo: $(INSTALLED)
	$(BIN)/outrigger demo

# In the order of the paths. By their number of tests, the few long ones of tests/cli would be last.
test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

test-gpu: $(INSTALLED)
	$(BIN)/pytest -m gpu

test-compiled: $(INSTALLED)
	$(BIN)/pytest -m compiled

test-cluster: $(INSTALLED)
	$(BIN)/pytest -m cluster

test-versions:
	$(MAKE) test VENV=$(VERSIONS)/oldest PYTHON=$(OLDEST_PYTHON) PINS="'torch==2.11.*'"
	$(MAKE) test VENV=$(VERSIONS)/newest PYTHON=$(NEWEST_PYTHON) PINS="--upgrade torch torchvision"

# What an image with PyTorch tends to lack, for the Python of the machine with the GPU.
gpu-wheels:
	$(PYTHON) -m pip wheel --quiet --wheel-dir $(WHEELS) \
	    pydantic ruamel.yaml hjson braceexpand hatchling editables pytest hypothesis $(MORE)
	$(PYTHON) -m pip wheel --quiet --wheel-dir $(WHEELS) --no-deps \
	    'deepspeed==0.20.*' timm webdataset simplejpeg cykooz-resizer imagecodecs \
	    einops msgpack ninja py-cpuinfo

# It borrows all that PYTHON has, even from a virtual environment, and changes none of it.
# The libraries for sharding are large and not needed, hence --no-deps. The doctor names any other.
gpu-report:
	$(PYTHON) -m venv --without-pip $(REPORT_VENV)
	$(PYTHON) -c '$(SITE)' > "$$($(REPORT_VENV)/bin/python -c '$(SITE)' | head -1)/borrowed.pth"
	$(REPORT_VENV)/bin/python -m pip install --quiet --no-index --find-links $(WHEELS) \
	    pytest hypothesis $(WHEELS)/*.whl
	$(REPORT_VENV)/bin/python -m pip install --quiet --no-index --find-links $(WHEELS) \
	    --no-deps --editable .
	$(REPORT_VENV)/bin/python -m benchmarks.gpu_report $(REPORT)

# ARGS is a script of benchmarks/throughput with its flags, such as ARGS="loader --photos DIR".
bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.throughput.$(or $(ARGS),training)

# Beside the tests, mypy gets the time in which they wait.
lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	nice -n 19 $(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[dev]" $(PINS)
	touch $@
