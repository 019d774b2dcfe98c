#!/usr/bin/env bash
# Usage: one_host_slurm.sh FOLDER SRUN_ARGUMENT...
# Runs srun on a Slurm cluster of this host alone, which keeps its files in FOLDER. The cluster has
# no authentication, so it lives in namespaces of its own, and ends with them.
set -euo pipefail

if [[ -z ${IN_SLURM_NAMESPACE:-} ]]; then
  ((EUID == 0)) || as_root=--map-root-user
  IN_SLURM_NAMESPACE=1 exec unshare --net --pid --kill-child --mount-proc ${as_root:-} \
    timeout 280 "$0" "$@"
fi
ip link set lo up
ip address add 127.0.0.2/8 dev lo # glibc resolves no IPv4 name on a host with only 127.0.0.1.

folder=$1
host=$(hostname -s)
export SLURM_CONF=$folder/slurm.conf
cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=$host(127.0.0.1)
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/pgid
MailProg=/bin/true
SlurmdParameters=config_overrides
StateSaveLocation=$folder
SlurmdSpoolDir=$folder
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/slurmd.pid
NodeName=$host NodeAddr=127.0.0.1 CPUs=4
PartitionName=all Nodes=$host Default=YES State=UP
CONF

slurmctld -D -i &
until scontrol ping >/dev/null; do sleep 0.1; done
slurmd -D &
until [[ $(sinfo --noheader --format=%t) == idle ]]; do sleep 0.1; done
srun "${@:2}"
