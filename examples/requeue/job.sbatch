#!/bin/bash
# Runs a trainer under Slurm, and puts the job back into the queue unless a restart cannot help:
#
#   sbatch --nodes=2 job.sbatch unhang run train.py
#
#SBATCH --requeue
#SBATCH --open-mode=append

attempt=${SLURM_RESTART_COUNT:-0}
export UNHANG_REPORT=$PWD/failure-$SLURM_JOB_ID-$attempt.json
srun "$@" && exit
status=$?

restart=$(python3 -c 'import json, sys; print(json.load(sys.stdin)["restart"])' <"$UNHANG_REPORT")
case $restart in
  will_not_help) limit=0 ;;
  may_help) limit=20 ;;
  *) limit=2 ;; # It is unknown, or no rank lived to write a report.
esac
if ((attempt < limit)); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
