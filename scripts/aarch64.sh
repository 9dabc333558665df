#!/usr/bin/env bash
# Builds for aarch64, and runs the core's tests and the C tests under qemu-user.
#
# qemu-user has no process_vm_readv, and its /proc describes the emulator, so no stack can be read
# there. The tests that read one are left out, and there are no sanitizers.
set -euo pipefail
cd "$(dirname "$0")/.."
target=aarch64-unknown-linux-gnu
scripts/setup.sh qemu-aarch64 aarch64-linux-gnu-g++

if [[ ! -d $(rustc --print target-libdir --target $target) ]]; then
  toolchain=$PWD/build/tools/aarch64
  [[ -d $toolchain ]] ||
    micromamba create -q -y -p "$toolchain" --override-channels -c conda-forge rust rust-std-$target || {
    echo "aarch64.sh: run 'rustup target add $target', or put micromamba on PATH" >&2
    exit 1
  }
  PATH=$toolchain/bin:$PATH
  export CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER=cc
fi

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
CC=aarch64-linux-gnu-gcc TEST_PROGRAMS=$library build/env/main/bin/python -m pytest --quiet \
  -p no:cacheprovider tests/c/test_c_cases.py tests/c/test_c_processes.py tests/c/guard -k 'not sanitizers'
