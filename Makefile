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

.PHONY: test lint format header demo demo-torch bench soak fuzz dist gpu interfaces clean
.PHONY: test-rust test-models test-main test-other-pythons wheel
.NOTPARALLEL:

test: lint test-rust test-models test-main test-other-pythons

demo:
	@scripts/setup.sh cmake mpi
	@$(PYTHON) scripts/demo.py "$$TEXT"

demo-torch: wheel
	scripts/environment.sh main
	$(MAIN)/python scripts/demo_torch.py

lint: build/tools/bin/cbindgen
	scripts/environment.sh main
	cargo fmt --check
	cargo fmt --check --manifest-path fuzz/Cargo.toml
	cargo clippy --locked --all-targets -- -D warnings
	$(MAIN)/ruff check
	$(MAIN)/ruff format --check
	$(MAIN)/mypy
	@$(MAIN)/clang-format --dry-run --Werror $(SOURCES)
	scripts/header.sh build/include
	@diff -ru include build/include || { echo "the header has drifted: run make header"; exit 1; }

format:
	scripts/environment.sh main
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
	$(PYTHON) tests/mutations/check.py

wheel:
	scripts/setup.sh cmake
	scripts/environment.sh wheel

test-main: wheel
	scripts/setup.sh pkg-config openmpi mpich go tbb moodycamel gloo
	-scripts/setup.sh iproute
	scripts/environment.sh main
	$(MAIN)/python $(PYTEST) --durations=10

test-other-pythons: wheel
	scripts/environment.sh oldest newest
	build/env/oldest/bin/python $(PYTEST) tests/python
	build/env/oldest/bin/python $(PYTEST) tests/torch -m every_torch
	build/env/newest/bin/python $(PYTEST) tests/python

bench: wheel
	scripts/setup.sh mpi tbb moodycamel
	scripts/environment.sh main
	$(MAIN)/python benches/run.py $(ONLY)

soak: wheel
	scripts/environment.sh main
	$(MAIN)/python tests/soak/soak.py --seed $(SEED)

fuzz:
	scripts/fuzz.sh $(FUZZ_SECONDS)

dist:
	scripts/setup.sh cmake pkg-config
	scripts/dist.sh

gpu:
	scripts/gpu.sh

interfaces: wheel
	scripts/environment.sh main
	$(MAIN)/python scripts/interfaces.py --record

clean:
	rm -rf build dist target fuzz/target
