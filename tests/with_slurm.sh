#!/usr/bin/env bash
# Usage: with_slurm.sh COMMAND...
# Runs a command beside a real Slurm cluster of two nodes, n1 at 127.0.0.2 and n2 at 127.0.0.3.
# A third, n3, is only in the partition `wide`.
# All of it is in namespaces of its own, with no network but loopback, and ends with the command.
# Needs root, and Debian's slurmctld, slurmd, slurm-client, munge and iproute2.
set -euo pipefail
if [[ -z ${OFFBEAT_TEST_CLUSTER:-} ]]; then
    if ((EUID)) || ! hash slurmctld slurmd sbatch munged ip; then
        sed -n 's/^# Needs/This needs/p' "$0" >&2
        exit 1
    fi
    OFFBEAT_TEST_CLUSTER=1 exec unshare --net --uts --pid --fork --kill-child --mount-proc bash "$0" "$@"
fi
dir=$(mktemp -d)
trap 'rm -rf "$dir"' EXIT
trap 'exit 143' INT TERM
chmod 755 "$dir"

ip link set lo up
ip addr add 127.0.0.2/8 dev lo
ip addr add 127.0.0.3/8 dev lo
ip addr add 127.0.0.4/8 dev lo
hostname localhost
printf '127.0.0.1 localhost\n127.0.0.2 n1\n127.0.0.3 n2\n127.0.0.4 n3\n' >"$dir/hosts"
mount --bind "$dir/hosts" /etc/hosts

mkdir "$dir"/{state,n1,n2,n3}
(umask 377 && head -c 1024 /dev/urandom >"$dir/munge.key")
export SLURM_CONF=$dir/slurm.conf
cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
# A requeued job waits for its old credential to expire.
AuthInfo=socket=$dir/munge.sock,cred_expire=10
SchedulerParameters=sched_interval=1,bf_interval=2,batch_sched_delay=0
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/%n
SlurmctldPidFile=$dir/ctld.pid
SlurmdPidFile=$dir/%n.pid
SlurmctldLogFile=$dir/ctld.log
SlurmdLogFile=$dir/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
ReturnToService=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=n1 NodeHostname=n1 NodeAddr=127.0.0.2 Port=7001 CPUs=8 RealMemory=12000
NodeName=n2 NodeHostname=n2 NodeAddr=127.0.0.3 Port=7002 CPUs=8 RealMemory=12000
NodeName=n3 NodeHostname=n3 NodeAddr=127.0.0.4 Port=7003 CPUs=8 RealMemory=12000
PartitionName=wide Nodes=n1,n2,n3 MaxTime=INFINITE State=UP
PartitionName=all Nodes=n1,n2 Default=YES MaxTime=INFINITE State=UP
PartitionName=urgent Nodes=n1,n2 PriorityTier=2 MaxTime=INFINITE State=UP
CONF
munged --force --socket="$dir/munge.sock" --key-file="$dir/munge.key" --pid-file="$dir/munge.pid" \
    --log-file="$dir/munge.log" --seed-file="$dir/munge.seed"
slurmctld
slurmd -N n1
slurmd -N n2
slurmd -N n3
timeout 30 bash -c 'until [ "$(sinfo -h -p wide -t idle -o %D)" = 3 ]; do sleep 0.5; done' ||
    { tail "$dir"/*.log >&2; exit 1; }
"$@" &
wait $!
