# Each target installs what it needs, under build/ where it can. It starts from a Rust toolchain, a
# C++ compiler and Python 3.10 or later.

PYTHON ?= python3
SEED ?= 1
FUZZ_SECONDS ?= 180

export PATH := $(CURDIR)/build/tools/bin:$(PATH):/usr/sbin
export CARGO_TARGET_DIR ?= $(CURDIR)/target
export PYTHON TEXT
# Without it, every import of torch in a test may compile it again.
unexport PYTHONDONTWRITEBYTECODE

MAIN := build/env/main/bin
PYTEST := -m pytest --quiet -p no:cacheprovider
SOURCES = $(shell git ls-files --cached --others --exclude-standard '*.c' '*.h' '*.cpp' '*.hpp' ':!include')

SIDE_BY_SIDE := --no-print-directory --jobs=3 --output-sync=target

# These tests start PyTorch or the stand-in CUDA driver, and never cargo.
FEED_AND_SAMPLES := tests/python/cuda tests/cpp/test_cuda_feed.py tests/project/test_samples.py
WITH_TORCH := tests/torch $(FEED_AND_SAMPLES)
WITHOUT_TORCH := -m 'not tooling' $(addprefix --ignore=,$(WITH_TORCH))

.PHONY: test check lint lint-sources format header demo demo-hang demo-torch bench soak fuzz dist gpu interfaces clean
.PHONY: test-quick test-native test-guard test-torch test-samples test-python test-rust test-models
.PHONY: wheel packages environment tools
.PHONY: test-other-pythons test-frameworks test-slurm test-aarch64 test-tooling

# More parts at a time than two cores can run, the longest first, as many tests wait.
test:
	@echo "Each part prints when it ends. The whole takes about a quarter of an hour on two cores."
	@$(MAKE) $(SIDE_BY_SIDE) wheel packages test-rust build/tools/bin/cbindgen environment tools
	@$(MAKE) $(SIDE_BY_SIDE) $(addprefix --assume-old=,wheel packages environment tools) \
	  test-torch test-native test-guard test-models test-python test-samples lint

# The quick tests of each layer, with no torch, no MPI and no wheel.
QUICK := tests/c/guard/test_one_rank_fails.py tests/c/guard/test_one_process.py \
  $(addprefix tests/python/test_,guard_one_process.py queue.py pool.py layering.py) \
  tests/project/test_rust_imports.py

check: packages
	@$(MAKE) $(SIDE_BY_SIDE) --assume-old=packages lint-sources test-quick

test-quick:
	timeout 300 cargo test --locked --quiet --test rust
	scripts/develop.sh >/dev/null
	PYTHONPATH=$(CURDIR)/build/python $(MAIN)/python $(PYTEST) $(QUICK)

demo:
	@scripts/setup.sh cmake mpi
	@$(PYTHON) scripts/demo.py "$$TEXT"

demo-hang: environment
	$(MAIN)/python scripts/demo_hang.py

demo-torch: environment
	$(MAIN)/python scripts/demo_torch.py

lint: lint-sources build/tools/bin/cbindgen
	scripts/header.sh build/include
	@diff -ru include build/include || { echo "the header has drifted: run make header"; exit 1; }

lint-sources: packages
	cargo fmt --check
	cargo fmt --check --manifest-path fuzz/Cargo.toml
	cargo clippy --locked --all-targets -- -D warnings
	$(MAIN)/ruff check
	$(MAIN)/ruff format --check
	$(MAIN)/mypy
	@$(MAIN)/clang-format --dry-run --Werror $(SOURCES)

format: packages
	cargo fmt
	cargo fmt --manifest-path fuzz/Cargo.toml
	$(MAIN)/ruff check --fix-only --quiet
	$(MAIN)/ruff format
	@$(MAIN)/clang-format -i $(SOURCES)

header: build/tools/bin/cbindgen
	scripts/header.sh

build/tools/bin/cbindgen:
	cargo install --quiet --locked --debug --root build/tools --target-dir build/cbindgen cbindgen@0.29.4

test-rust:
	cargo test --locked --no-run
	timeout 300 cargo test --locked --quiet

test-models:
	$(PYTHON) tests/rust/mutations/check.py --intact

# The installs from source, the interposer under sanitizers, tiny benchmarks, and that each loom model can fail.
test-tooling: environment tools
	$(MAIN)/python $(PYTEST) tests/project/packaging tests/mpi -m tooling
	scripts/environment.sh bench free-threaded
	build/env/bench/bin/python $(PYTEST) tests/project/test_benchmarks_run.py
	$(PYTHON) tests/rust/mutations/check.py

wheel:
	scripts/setup.sh cmake
	scripts/environment.sh wheel

packages:
	WHEELS=none scripts/environment.sh pythons main

environment: wheel packages
	scripts/environment.sh main

tools: wheel
	scripts/setup.sh pkg-config openmpi mpich go tbb moodycamel gloo
	-scripts/setup.sh iproute gfortran

test-torch: environment tools
	$(MAIN)/python $(PYTEST) tests/torch

test-samples: environment tools
	$(MAIN)/python $(PYTEST) $(FEED_AND_SAMPLES)

# These share what they build under build/native, so they cannot run side by side.
test-native: environment tools
	$(MAIN)/python $(PYTEST) $(WITHOUT_TORCH) --ignore=tests/c/guard tests/c tests/cpp tests/mpi tests/project

test-guard: environment tools
	$(MAIN)/python $(PYTEST) tests/c/guard

test-python: environment tools
	$(MAIN)/python $(PYTEST) $(WITHOUT_TORCH) tests/python

# The oldest Python and torch, the newest Python, and one with no GIL. `make test` has no time for them.
test-other-pythons: wheel
	scripts/environment.sh oldest newest free-threaded
	build/env/oldest/bin/python $(PYTEST) tests/python --ignore=tests/python/cuda
	build/env/oldest/bin/python $(PYTEST) tests/torch -m every_torch
	build/env/newest/bin/python $(PYTEST) tests/python --ignore=tests/python/cuda
	build/env/free-threaded/bin/python $(PYTEST) tests/python tests/torch

# Lightning, Transformers, JAX and the other launchers and libraries that people train with.
test-frameworks: tools
	scripts/environment.sh frameworks
	build/env/frameworks/bin/python $(PYTEST) tests/frameworks
	build/env/frameworks/bin/python $(PYTEST) tests/torch -m every_torch

test-slurm: environment
	scripts/setup.sh iproute slurmctld
	$(MAIN)/python $(PYTEST) tests/slurm

test-aarch64: packages
	scripts/aarch64.sh

bench: wheel
	scripts/setup.sh mpi openmpi mpich tbb moodycamel
	scripts/environment.sh bench free-threaded
	build/env/bench/bin/python benches/run.py $(ONLY)

soak: environment tools
	$(MAIN)/python tests/project/soak/soak.py --seed $(SEED)
	$(MAIN)/python tests/project/soak/soak_engines.py --seed $(SEED)
	TEST_SEEDS=8400 cargo test --locked --release --lib lifeline::simulator -- --include-ignored

fuzz:
	scripts/fuzz.sh $(FUZZ_SECONDS)

dist:
	scripts/setup.sh cmake pkg-config
	scripts/dist.sh

gpu:
	scripts/gpu.sh

interfaces: wheel
	scripts/environment.sh frameworks
	build/env/frameworks/bin/python scripts/interfaces.py --record

clean:
	rm -rf build dist target fuzz/target
