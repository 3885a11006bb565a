#!/usr/bin/env bash
# DPO on several nodes: sbatch examples/slurm.sbatch run.yaml
# Its `output_dir` must be on a disk that all nodes share.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --time=04:00:00
#SBATCH --requeue
# SIGTERM five minutes before the limit, to finish the step and save.
#SBATCH --signal=TERM@300
set -euo pipefail

HEAD=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export HEAD
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=280 # else the launcher kills its processes 30 seconds after the signal

# The quotes leave SLURM_NODEID to each node.
srun bash -c 'exec accelerate launch --config_file examples/accelerate_configs/deepspeed_zero3.yaml \
    --num_machines "$SLURM_NNODES" --num_processes "$((SLURM_NNODES * SLURM_GPUS_ON_NODE))" \
    --machine_rank "$SLURM_NODEID" --main_process_ip "$HEAD" --main_process_port 29500 \
    examples/scripts/dpo.py --config "$1" --resume_from_checkpoint auto' launch "$1"
