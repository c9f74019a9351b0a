#!/bin/bash
# One search on eight GPUs of two nodes, a process for each. See docs/hosts.md.
#   sbatch experiments/slurm.sbatch jaxfit fit map.mrc 8 model.pdb --angle 3 -d out
#   sbatch experiments/slurm.sbatch python -m jaxfit.run experiment=recA_sweep size=paper
# Submit from an environment that has jaxfit, and add your site's --partition and --account.
#SBATCH --job-name=jaxfit
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --time=00:30:00
# On SIGTERM a search saves its state; the same command then goes on from there.
#SBATCH --signal=TERM@60

set -euo pipefail

# srun tells each process its place. Without it, the command would run once, on the first node.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" "${@:?give the command to run}"
