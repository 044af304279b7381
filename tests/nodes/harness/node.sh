#!/usr/bin/env bash
# node.sh FOLDER LOGS ADDRESS
# Runs under isolate.sh, as a node's init. FOLDER has the configuration that node.py wrote.
set -euo pipefail
[ $$ = 1 ] || { echo "$0: not in a PID namespace of its own" >&2; exit 2; }
folder=$1 logs=$2 address=$3

mount --bind "$logs" /var/log
mount --bind /dev/null /dev/kmsg

# kubelet insists on these machine-wide settings. It gets plain files that say what it wants.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$(mktemp -p /run)
    echo "${setting#*=}" >"$file"
    [ ! -e "/proc/sys/${setting%=*}" ] || mount --bind "$file" "/proc/sys/${setting%=*}"
done

# unshare made every mount private, so this shares them with this node's containers only.
mount --make-rshared /

containerd --config "$folder/containerd.toml" &>/var/log/containerd.log &
kubelet --config "$folder/kubelet.json" --kubeconfig "$folder/kubeconfig" --node-ip "$address" \
    &>/var/log/kubelet.log &
python -m tests.nodes.harness.csi_plugin &>/var/log/csi-plugin.log &
wait -n
echo "containerd, kubelet or the CSI plugin has ended: see $logs"
exit 1
