#!/bin/bash
#SBATCH --job-name=train
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#
# Runs a command on each node, beside a foreread of its own. The command finds the dataset at $DATA.
# usage: sbatch [--nodes N] deploy/slurm.sbatch SOURCE COMMAND...
#
# There is one task on each node, since a mount has one owner. Let torchrun or accelerate start the ranks.
set -euo pipefail
source=${1:?name the dataset on the NAS, then the command}
shift

export DATA=/tmp/foreread-$SLURM_JOB_ID

# The default cache is on a disk in the node, and a later job there finds it warm. To choose the disk or
# the size, export XDG_CACHE_HOME or FOREREAD_CACHE_SIZE before sbatch.
exec srun --cpus-per-task="$SLURM_CPUS_PER_TASK" foreread run "$source" "$DATA" -- "$@"
