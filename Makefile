# Each target but the `gpu` ones sets up .venv and builds pylla in it first, if that is needed.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
RESULTS := bench/results/cpu.json
SAMPLERS := bench/test_samplers.py bench/test_network_samplers.py bench/test_variational.py

.PHONY: demo test lint api bench report gpu gpu-build gpu-test gpu-bench

demo: .venv/pylla
	$(BIN)/python -P -m pylla demo

# A process for each core. The tests of threading set their own counts.
test: .venv/pylla
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -n auto --maxprocesses 8

lint: .venv/pylla
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

api: .venv/pylla
	$(BIN)/python -P docs/generate_api.py

# DATA=FOLDER adds the benchmarks that need data sets.
bench: .venv/peer
	$(BIN)/python -P -m pylla bench run --results $(RESULTS) $(DATA:%=--data=%)
	$(BIN)/pytest bench $(SAMPLERS:%=--ignore=%) --results=$(RESULTS) $(DATA:%=--data=%)
	OMP_NUM_THREADS=1 taskset -c 0 $(BIN)/pytest $(SAMPLERS) \
	  --results=bench/results/samplers.json $(DATA:%=--data=%)
	$(MAKE) report

report: .venv/pylla
	$(BIN)/python -P -m pylla bench report README.md docs/*.md --plots docs/plots --results bench/results

# The `gpu` targets need no network: they use the packages that PYTHON has. In `gpu` the stages share
# one clock, so that it ends within 8 minutes. DEVICE=cpu SCALE=0.01 rehearses them.
DEVICE ?= cuda
SCALE ?= 16
TESTS ?= tests -k 'cuda or large_problems'
TEST_SECONDS ?= 240
CELLS := $(foreach workload,tabular mlp cnn resnet20,'methods/$(workload)-*')
BENCHMARKS ?= gpu ops/large $(CELLS) ops/small ops/untuned
BENCH_SECONDS ?= 330
PEER_SECONDS ?= 3
WARM_UP_PROCESSES ?= $(shell getconf _NPROCESSORS_ONLN)
WARM_UP_SECONDS ?= $(shell expr $(BENCH_SECONDS) / 4)
GPU_RESULTS ?= build/$(DEVICE).json
gpu-test gpu-bench: export PYTHONPATH := $(CURDIR)/build/site$(PYTHONPATH:%=:%)
gpu: SHELL := bash

gpu:
	rm -f $(GPU_RESULTS)
	$(MAKE) gpu-build || exit; \
	$(MAKE) -o gpu-build gpu-test TEST_SECONDS=$$((SECONDS < 130 ? 150 - SECONDS : 20)); tests=$$?; \
	$(MAKE) -o gpu-build gpu-bench BENCH_SECONDS=$$((460 - SECONDS)); bench=$$?; \
	exit $$((tests || bench))

gpu-build:
	rm -rf build/site
	timeout 360 $(PYTHON) -m pip install --quiet --no-index --no-build-isolation --no-deps \
	  --target build/site .

gpu-test: gpu-build
	OMP_NUM_THREADS=2 timeout -k 5 -s INT $(TEST_SECONDS) $(PYTHON) -P -m pytest -q -n logical \
	  --maxprocesses 16 --continue-on-collection-errors $(TESTS)

# The last benchmark starts 15 s before the timeout. After a timeout or a crash, `report` prints
# the saved entries.
gpu-bench: gpu-build
	timeout -k 5 $(BENCH_SECONDS) $(PYTHON) -P -m pylla bench run $(BENCHMARKS) \
	  --device $(DEVICE) --scale $(SCALE) --seconds 0.05 --peer-limit $(PEER_SECONDS) \
	  --warm-up-processes $(WARM_UP_PROCESSES) --warm-up-timeout $(WARM_UP_SECONDS) \
	  --timeout 75 --time-limit $$(($(BENCH_SECONDS) - 15)) --results $(GPU_RESULTS); status=$$?; \
	[ $$status -lt 124 ] || \
	  $(PYTHON) -P -m pylla bench report --results $(GPU_RESULTS) --tables kernels speed jobs; \
	exit $$status

.venv/pylla: pyproject.toml CMakeLists.txt tests/peer-requirements.txt $(shell find csrc -type f)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)' --editable '.[test,lint,bench]'
	$(BIN)/pip install --quiet --no-deps --requirement tests/peer-requirements.txt
	touch $@

.venv/peer: .venv/pylla
	$(BIN)/pip install --quiet '$(TORCH)' 'laplace-torch[asdl,backpack]==0.5.1'
	touch $@
