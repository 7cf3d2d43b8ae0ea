# Each target works in its own virtual environment, .venv, which it makes when first needed.
PYTHON ?= python3
TORCH ?= torch==2.13.0

export PATH := $(CURDIR)/.venv/bin:$(PATH)
CPP := $(wildcard csrc/*.cpp csrc/*.h csrc/cpu/* csrc/gpu/*)
LIBRARY := fused_ops/_C.abi3.so
INSTALLED := .venv/installed
PYTEST := OMP_NUM_THREADS=2 OMP_WAIT_POLICY=passive \
  python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-slow test-newest bench lint sanitize sanitize-gpu check-dist check-platforms

# GRAPH, DATASET and GRAPHS reach the shell as variables, so that any file name is safe.
demo: export GRAPH_FILE = $(value GRAPH)
demo: export DATASET_FILE = $(value DATASET)
demo: $(LIBRARY)
	python bench/demo.py $${GRAPH_FILE:+"$$GRAPH_FILE"} $${DATASET_FILE:+--dataset "$$DATASET_FILE"}

test: $(LIBRARY)
	$(PYTEST) -m 'not slow'

test-slow: $(LIBRARY)
	$(PYTEST) -m slow

test-newest: $(LIBRARY)
	test/scripts/newest.sh

bench: export GRAPH_FOLDER = $(value GRAPHS)
bench: $(LIBRARY)
	python bench/run_all.py $${GRAPH_FOLDER:+--graphs "$$GRAPH_FOLDER"} $(OPTIONS)
	python bench/report.py

lint: $(INSTALLED)
	ruff check .
	ruff format --check .
	mypy
	clang-format --dry-run --Werror $(CPP)
	test/scripts/warnings.sh $(CXX)

sanitize: $(INSTALLED)
	test/scripts/sanitize.sh

sanitize-gpu: $(LIBRARY)
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 FUSED_OPS_TEST_EXAMPLES=$${EXAMPLES:-3} \
	  compute-sanitizer --error-exitcode 1 python -m pytest -q -m 'cuda and kernel and not big'

check-dist: $(INSTALLED)
	test/scripts/install.sh dist

check-platforms: $(INSTALLED)
	test/scripts/install.sh ends
	test/scripts/warnings.sh clang++
	test/scripts/aarch64.sh

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install '$(TORCH)' 'setuptools>=77' ninja
	.venv/bin/pip install --no-build-isolation -e '.[test,lint]'
	touch $@ && touch $(LIBRARY)

$(LIBRARY): $(INSTALLED) $(CPP) setup.py
	python setup.py build_ext --inplace
	touch $@
