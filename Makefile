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
WITH_TORCH := tests/torch tests/python/cuda tests/cpp/test_cuda_feed.py tests/project/test_samples.py

.PHONY: test lint format header demo demo-torch bench soak fuzz dist gpu interfaces clean
.PHONY: test-torch test-rest test-rust test-models test-other-pythons test-frameworks test-tooling wheel environment tools

# More parts at a time than two cores can run, the longest first, as many tests wait.
test:
	@echo "Each part prints when it ends. The whole takes about twenty minutes on two cores."
	@$(MAKE) $(SIDE_BY_SIDE) environment tools test-rust build/tools/bin/cbindgen
	@$(MAKE) $(SIDE_BY_SIDE) $(addprefix --assume-old=,wheel environment tools) \
	  test-rest test-torch lint test-models

demo:
	@scripts/setup.sh cmake mpi
	@$(PYTHON) scripts/demo.py "$$TEXT"

demo-torch: environment
	$(MAIN)/python scripts/demo_torch.py

lint: build/tools/bin/cbindgen environment
	cargo fmt --check
	cargo fmt --check --manifest-path fuzz/Cargo.toml
	cargo clippy --locked --all-targets -- -D warnings
	$(MAIN)/ruff check
	$(MAIN)/ruff format --check
	$(MAIN)/mypy
	@$(MAIN)/clang-format --dry-run --Werror $(SOURCES)
	scripts/header.sh build/include
	@diff -ru include build/include || { echo "the header has drifted: run make header"; exit 1; }

format: environment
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

# The benchmarks at a tiny size, the installs from source, and that each loom model can fail.
test-tooling: environment tools
	$(MAIN)/python $(PYTEST) tests/project -m tooling
	$(PYTHON) tests/rust/mutations/check.py

wheel:
	scripts/setup.sh cmake
	scripts/environment.sh wheel

environment: wheel
	scripts/environment.sh main

tools: wheel
	scripts/setup.sh pkg-config openmpi mpich go tbb moodycamel gloo
	-scripts/setup.sh iproute

test-torch: environment tools
	$(MAIN)/python $(PYTEST) $(WITH_TORCH)

test-rest: environment tools
	scripts/environment.sh pythons
	$(MAIN)/python $(PYTEST) tests -m 'not tooling' $(addprefix --ignore=,$(WITH_TORCH) tests/frameworks)

# The oldest Python and torch, and the newest Python. With these, `make test` would pass twenty minutes.
test-other-pythons: wheel
	scripts/environment.sh oldest newest
	build/env/oldest/bin/python $(PYTEST) tests/python --ignore=tests/python/cuda
	build/env/oldest/bin/python $(PYTEST) tests/torch -m every_torch
	build/env/newest/bin/python $(PYTEST) tests/python --ignore=tests/python/cuda

# Lightning, Transformers, JAX and the other launchers and libraries that people train with.
test-frameworks: tools
	scripts/environment.sh frameworks
	build/env/frameworks/bin/python $(PYTEST) tests/frameworks

bench: environment
	scripts/setup.sh mpi tbb moodycamel
	$(MAIN)/python benches/run.py $(ONLY)

soak: environment
	$(MAIN)/python tests/project/soak/soak.py --seed $(SEED)
	TEST_SEEDS=150 cargo test --locked --lib lifeline::simulator -- --include-ignored

fuzz:
	scripts/fuzz.sh $(FUZZ_SECONDS)

dist:
	scripts/setup.sh cmake pkg-config
	scripts/dist.sh

gpu:
	scripts/gpu.sh

interfaces: environment
	$(MAIN)/python scripts/interfaces.py --record

clean:
	rm -rf build dist target fuzz/target
