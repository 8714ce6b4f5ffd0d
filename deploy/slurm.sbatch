#!/bin/bash
#SBATCH --job-name=train
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#
# Runs a command on each node, beside foreread. The command finds the dataset at $DATA.
# usage: sbatch [--nodes N] deploy/slurm.sbatch SOURCE COMMAND...
#
# There is one task on each node, unless you give --ntasks-per-node. A node's tasks share one mount.
set -euo pipefail
source=${1:?name the dataset on the NAS, then the command}
shift

# The path depends only on the user and the source, so that jobs on one node share the mount too.
DATA=/tmp/foreread-$UID-$(realpath -- "$source" | cksum | cut -d ' ' -f 1)
export DATA

# The default cache is on a disk in the node, and a later job there finds it warm. To choose the disk or
# the size, export XDG_CACHE_HOME or FOREREAD_CACHE_SIZE before sbatch.
exec srun --cpus-per-task="$SLURM_CPUS_PER_TASK" foreread run "$source" "$DATA" -- "$@"
