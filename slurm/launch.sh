#!/usr/bin/env bash
# Usage: sbatch --nodes 4 --gpus-per-node 8 --exclusive --mem 0 --time 4:00:00 slurm/launch.sh OVERRIDES...
# Submit it from a folder that all nodes share. docs/clusters.md has the details.
#   OFFBEAT_VENV    the environment; by default the active one, or else ./.venv-gpu or ./.venv
#   OFFBEAT_IMAGE   a container: FILE.sif for Apptainer, anything else for Pyxis
#   OFFBEAT_MOUNTS  further folders for the container, as /data:/data,/models:/models
#SBATCH --job-name=offbeat
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
set -u
: "${SLURM_JOB_ID:?Submit this script with sbatch.}"

# The server prints the key that it makes, so only you may read the job's output.
[[ ${1:-} == serve && ! ${TINKER_API_KEY:-} && -f /dev/stdout ]] && chmod go= /dev/stdout

unset SLURM_NTASKS SLURM_NPROCS  # or each part of a heterogeneous job gets the first one's count
step=(srun --ntasks-per-node=1 --cpu-bind=none --kill-on-bad-exit=0 --wait=0 --export=ALL)
[[ ${SLURM_HET_SIZE:-} ]] && step+=("--het-group=0-$((SLURM_HET_SIZE - 1))")
venv=${OFFBEAT_VENV:-}
mounts=$PWD:$PWD${OFFBEAT_MOUNTS:+,$OFFBEAT_MOUNTS}
case ${OFFBEAT_IMAGE:-} in
    '') found=$(PATH=$PATH:$PWD/.venv-gpu/bin:$PWD/.venv/bin command -v offbeat)
        [[ ! $venv && -x ${found%/*}/python3 ]] && venv=${found%/bin/*} ;;
    *.sif) step+=(apptainer exec --nv --bind "$mounts" --pwd "$PWD" "$OFFBEAT_IMAGE") ;;
    *) step+=("--container-image=$OFFBEAT_IMAGE" "--container-mounts=$mounts" "--container-workdir=$PWD") ;;
esac

meeting=$(mktemp "$PWD/.offbeat-$SLURM_JOB_ID.XXXXXX") || exit  # how the nodes find each other
# Through srun, the signal would reach every process, and so end a container's own helpers.
trap 'touch "$meeting.stop"' USR1 TERM
"${step[@]}" "${venv:+$venv/bin/}python3" -P -m offbeat.slurm "$meeting" "$@" &
task=$!
while wait $task; code=$?; kill -0 $task 2>/dev/null; do :; done  # a signal interrupts the wait
[[ -s $meeting.code ]] && code=$(<"$meeting.code")  # srun gives the highest of all nodes
trap '' USR1 TERM  # or the signal that a requeue sends would leave a new file
rm -f "$meeting" "$meeting".*  # now, since a requeue kills this script

# 75 means that it saved and has steps left. A job that was cancelled is no longer running.
job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
if ((code == 75)) && [[ $(squeue --noheader --job "$job" --format %T) == RUNNING* ]]; then
    scontrol requeue "$job"
fi
exit "$code"
