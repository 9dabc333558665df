#!/usr/bin/env bash
# Runs every GPU and NCCL test, then the feed's benchmark, from a wheel that was built elsewhere:
#
#   scripts/gpu.sh [WHEEL]      (by default the newest one in dist/)
#
# It needs this checkout, a C++ compiler, and a Python ($PYTHON) with pytest and a CUDA build of
# PyTorch. It needs no Rust and no network, and installs nothing. Results go to $OUT (build/gpu).
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
wheel=${1:-$(ls -t "$root"/dist/unhang-*.whl 2>/dev/null | head -n 1 || true)}
if [[ ! -f $wheel ]]; then
  echo "gpu.sh: no wheel at '${wheel:-dist/}'; build one with scripts/dist.sh and bring it along" >&2
  exit 2
fi

unpacked=$(mktemp -d)
trap 'rm -rf "$unpacked"' EXIT
"$python" -m zipfile -e "$wheel" "$unpacked"
export PYTHONPATH=$unpacked${PYTHONPATH:+:$PYTHONPATH}

# Without this, a machine with no usable GPU would skip every test and seem to pass.
"$python" - <<'PYTHON'
import sys

import unhang.cuda

try:
    unhang.cuda.Feed(0, 1).cancel()
    import pytest, torch
except (unhang.Error, ImportError) as error:
    sys.exit(f"gpu.sh: {error}")
if not torch.cuda.is_available():
    sys.exit(f"gpu.sh: PyTorch {torch.__version__} cannot use this GPU; install a build for its driver")
PYTHON

mkdir -p "${OUT:=$root/build/gpu}"
out=$(cd "$OUT" && pwd)
cd "$root"
# Only these files are collected, as the others may import packages that this machine lacks.
mapfile -t files < <(grep -rl --include='test_*.py' 'mark\.gpu' tests)
status=0
"$python" -m pytest -m gpu "${files[@]}" 2>&1 | tee "$out/tests.txt" || status=$?
{ "$python" benches/cuda_feed.py | tee "$out/cuda_feed.jsonl"; } 2>&1 | tee "$out/cuda_feed.txt" || status=$?
exit "$status"
