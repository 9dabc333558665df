#!/usr/bin/env bash
# Runs each fuzz target for some seconds: scripts/fuzz.sh SECONDS
# The parsers are safe Rust, so no sanitizer is needed, and the stable toolchain will do.
set -euo pipefail
cd "$(dirname "$0")/.."
PATH=$PWD/build/tools/bin:$PATH
command -v cargo-fuzz >/dev/null || cargo install --quiet --locked --debug --root build/tools cargo-fuzz
seconds=${1:?give the seconds for each target}
fuzz() {
  local corpus=fuzz/corpus/$1${FUZZ_NATIVE:+-native}
  mkdir -p "$corpus"
  cargo fuzz run --sanitizer none --debug-assertions "$1" "$corpus" -- \
    -max_total_time="$2" -max_len=2048 -len_control=0 -timeout=20 -print_final_stats=1
}
for target in $(cargo fuzz list | grep -vx interpreter); do fuzz "$target" "$seconds"; done

scripts/environment.sh pythons
for python in build/env/pythons/*; do
  library=$("$python" -c 'import sysconfig; print("{LIBDIR}/libpython{LDVERSION}.so.1.0".format(**sysconfig.get_config_vars()))')
  if [[ -f $library ]]; then
    export FUZZ_LIBPYTHON=$library home=${library%/lib/*}
    PYTHONHOME=$home fuzz interpreter $((seconds / 3 + 1))
  else
    echo "fuzz: $python has no shared library, and is left out" >&2
  fi
done
# With a corpus of its own, as replaying the other at this pace would take far longer than that.
FUZZ_NATIVE=1 PYTHONHOME=$home fuzz interpreter "$seconds"
