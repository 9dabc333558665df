#!/usr/bin/env bash
# Builds for aarch64, and runs the core's tests and the C tests under qemu-user.
#
# qemu-user has no process_vm_readv, and its /proc describes the emulator, so no stack can be read
# there. The tests that read one are left out, crashes among them, and there are no sanitizers.
set -euo pipefail
cd "$(dirname "$0")/.."
target=aarch64-unknown-linux-gnu
scripts/setup.sh qemu-aarch64 aarch64-linux-gnu-g++
[[ -d $(rustc --print target-libdir --target $target) ]] || rustup target add $target

export CARGO_BUILD_TARGET=$target CARGO_TARGET_DIR=$PWD/build/aarch64
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER=qemu-aarch64
export QEMU_LD_PREFIX=/usr/aarch64-linux-gnu TEST_EMULATOR=qemu-aarch64
# Emulated debug builds take ten minutes over the simulations.
export CARGO_PROFILE_DEV_OPT_LEVEL=1 CARGO_PROFILE_DEV_DEBUG=false

cargo test --locked --no-fail-fast --lib --tests -- --skip inspect::
cargo build --locked
library=$CARGO_TARGET_DIR/$target/debug
ln -sf libunhang.so "$library/libunhang.so.0"
aarch64-linux-gnu-gcc -pthread -Iinclude -Itests/support tests/support/harness.c tests/c/cases/*.c \
  "$library/libunhang.so" -Wl,-rpath,"$library" -o "$library/c_tests"
tests=(
  tests/c/test_c_{cases,processes}.py
  tests/c/guard/test_{lifeline_setup,no_failure_is_lost,one_process,one_rank_fails,orphans}.py
  tests/c/guard/test_{preemption,signals_and_saves,silent_ranks,slow_but_healthy,stuck_saves}.py
)
# These read the emulator's own memory or handlers, or start a thread in a forked or exiting process.
unfit='sanitizers or strangers_change_nothing or short_section_after or inherited_handles or 1-100'
# Translating the code of a first step can outlast its stall timeout.
unfit+=' or one_busy_rank'
CC=aarch64-linux-gnu-gcc TEST_PROGRAMS=$library build/env/main/bin/python -m pytest --quiet \
  -p no:cacheprovider "${tests[@]}" -k "not ($unfit)"
