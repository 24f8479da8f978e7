#!/usr/bin/env bash
# A Ray cluster on the nodes of one Slurm job, for one study. With detsweep's environment active:
#   sbatch --nodes=4 infra/slurm.sbatch STUDY --store /shared/store [more options of `run`]
# A job that is preempted and requeued, or submitted again, resumes from the store.
#SBATCH --job-name=detsweep
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --mem=128G
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --no-kill
set -euo pipefail

# Generated for this job, and passed in the environment, where other users cannot read it.
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
# Without this file, a Ray head queries cloud metadata addresses.
[[ -e ~/ray_bootstrap_config.yaml ]] || echo '{}' >~/ray_bootstrap_config.yaml

address_of() { getent ahostsv4 "$1" | awk '$1 !~ /^127\./ && !found++ { print $1 }'; }

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
head=$(address_of "${nodes[0]}"):$((20000 + SLURM_JOB_ID % 10000))
steps=()
trap 'kill "${steps[@]}" 2>/dev/null || true; wait' EXIT

start_ray_on() {
  # --no-kill, here and above: the study survives a node failure.
  srun --nodes=1 --ntasks=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" --nodelist="$1" --no-kill \
    ray start --block --node-ip-address="$(address_of "$1")" \
    --num-cpus="$SLURM_CPUS_PER_TASK" --num-gpus="${SLURM_GPUS_ON_NODE:-0}" "${@:2}" &
  steps+=($!)
}

start_ray_on "${nodes[0]}" --head --port="${head##*:}" --include-dashboard=false \
  --temp-dir="/tmp/ray-$SLURM_JOB_ID"
for node in "${nodes[@]:1}"; do
  start_ray_on "$node" --address="$head"
done

# `run` validates the resource request against the current nodes, so wait for all to join.
timeout 900 python - "$head" "${#nodes[@]}" <<'END'
import sys, time, ray

while not ray.is_initialized():
    try:
        ray.init(sys.argv[1])
    except (OSError, RuntimeError):
        time.sleep(2)
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[2]):
    time.sleep(1)
END

# Slurm runs this script on the first node, which is the head.
detsweep run "$@" --address "$head"
