#!/bin/bash
# sbatch scripts/slurm.sh --config configs/celebahq.py [more options of run_train.py]
# One task for each GPU. A preempted job, or one near its time limit, saves and is queued again.
#SBATCH --job-name=fenerf
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

save_and_requeue() {
    scancel --signal=TERM "$SLURM_JOB_ID"  # reaches the tasks, and not this script
    wait "$training"
    scontrol requeue "$SLURM_JOB_ID"
    exit
}
trap save_and_requeue USR1
# On preemption Slurm signals the tasks and requeues by itself; the script has only to outlive them.
trap 'wait "$training"; exit' TERM

srun "${PYTHON:-.venv/bin/python}" run_train.py --distributed "$@" &
training=$!
wait "$training"
