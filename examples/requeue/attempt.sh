#!/bin/bash
# Starts one rank for torchrun, unless the last attempt has shown that a restart cannot help:
#
#   export UNHANG_REPORT=$PWD/failure.json && rm -f "$UNHANG_REPORT"
#   torchrun --max-restarts=3 --nproc-per-node=8 --no-python ./attempt.sh unhang run train.py
#
# torchrun restarts after any failure, so this makes the attempts that are left end at once.

if grep -qs '"restart": "will_not_help"' "$UNHANG_REPORT"; then
  echo "not starting again: see $UNHANG_REPORT" >&2
  exit 1
fi
exec "$@"
