#!/usr/bin/env bash
# Runs each fuzz target for some seconds: scripts/fuzz.sh SECONDS
# The parsers are safe Rust, so no sanitizer is needed, and the stable toolchain will do.
set -euo pipefail
cd "$(dirname "$0")/.."
PATH=$PWD/build/tools/bin:$PATH
command -v cargo-fuzz >/dev/null || cargo install --quiet --locked --debug --root build/tools cargo-fuzz
for target in $(cargo fuzz list); do
  cargo fuzz run --sanitizer none --debug-assertions "$target" -- \
    -max_total_time="${1:?give the seconds for each target}" -max_len=2048 -print_final_stats=1
done
