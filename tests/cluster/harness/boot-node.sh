#!/usr/bin/env bash
# Usage: boot-node.sh NAME ADDRESS GATEWAY [CGROUP_V1_HIERARCHY...]
# Process 1 of a node. It starts in the node's directory and in namespaces of its own, so nothing
# that it mounts or sets is seen outside.
set -euo pipefail
[ $$ -eq 1 ] || { echo "boot-node.sh is for the harness to run" >&2 && exit 2; }
name=$1 address=$2 gateway=$3
shift 3

mount_cgroups() {
    mount -t sysfs sysfs /sys
    if [ $# -eq 0 ]; then
        mount -t cgroup2 cgroup2 /sys/fs/cgroup
        # A group can pass controllers down only once it holds no process.
        mkdir /sys/fs/cgroup/init
        echo 1 >/sys/fs/cgroup/init/cgroup.procs
        sed 's/[^ ]\+/+&/g' /sys/fs/cgroup/cgroup.controllers >/sys/fs/cgroup/cgroup.subtree_control
        return
    fi
    mount -t tmpfs tmpfs /sys/fs/cgroup
    for hierarchy in "$@"; do
        local target=/sys/fs/cgroup/${hierarchy#name=}
        mkdir "$target"
        mount -t cgroup -o "${hierarchy/#name=/none,name=}" cgroup "$target"
    done
}

# The kubelet writes these machine-wide settings unless it reads the value that it wants.
pretend() {
    local setting=/proc/sys/$1 copy=sysctl-${1##*/}
    if [ -e "$setting" ]; then
        echo "$2" >"$copy"
        mount --bind "$copy" "$setting"
    fi
}

# The cgroup namespace is made here, after the move, because the parent must stay out of the groups.
if [ -z "${NODE_IN_CGROUPS:-}" ]; then
    while read -r group; do echo $$ >"$group/cgroup.procs"; done <cgroups
    NODE_IN_CGROUPS=1 exec unshare --cgroup "$0" "$name" "$address" "$gateway" "$@"
fi

hostname "$name"
for directory in /run /var/lib /var/log; do
    mkdir -p ".$directory"
    mount --bind ".$directory" "$directory"
done
mount_cgroups "$@"
pretend kernel/keys/root_maxbytes 25000000
pretend kernel/keys/root_maxkeys 1000000
pretend kernel/panic 10
pretend kernel/panic_on_oops 1
pretend vm/overcommit_memory 1
pretend vm/panic_on_oom 0
mount --make-rshared /

until ip link set eth0 up 2>/dev/null; do sleep 0.1; done
ip link set lo up
ip address add "$address/24" dev eth0
ip route add default via "$gateway"
echo 1 >/proc/sys/net/ipv4/ip_forward

containerd --config containerd.toml &>containerd.log &
until [ -S /run/containerd/containerd.sock ]; do sleep 0.1; done
# containerd opens its socket before it can serve a kubelet, which exits if it comes too soon.
for _ in {1..10}; do
    kubelet --config kubelet.json --kubeconfig ../kubeconfig --node-ip "$address" || sleep 1
done &>kubelet.log &
kube-proxy --config kube-proxy.json &>kube-proxy.log &
wait -n
echo "a service of the node ended; see the logs in $PWD" >&2
