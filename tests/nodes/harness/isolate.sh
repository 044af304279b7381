#!/usr/bin/env bash
# isolate.sh NAME COMMAND...
# Runs the command as the first process of what looks like another machine: it has its own
# processes, mounts, host name, cgroups, /run and /var/lib. The caller chooses its network namespace.
set -euo pipefail
name=$1

if [ -z "${OWN_CGROUPS:-}" ]; then
    # Enter a child of our present cgroup in each hierarchy, so that any limit on us still applies.
    while IFS=: read -r _ controllers path; do
        [ -n "$controllers" ] || continue # The cgroup v2 hierarchy.
        parent=/sys/fs/cgroup/${controllers#name=}$path
        mkdir "$parent/$name"
        if [ "$controllers" = cpuset ]; then
            cat "$parent/cpuset.cpus" >"$parent/$name/cpuset.cpus"
            cat "$parent/cpuset.mems" >"$parent/$name/cpuset.mems"
        fi
        echo $$ >"$parent/$name/cgroup.procs"
        export OWN_CGROUPS="${OWN_CGROUPS:-} $parent/$name"
    done <<<"$(cat /proc/self/cgroup)"
    exec unshare --mount --pid --uts --ipc --cgroup --fork --kill-child --mount-proc "$0" "$@"
fi

[ $$ = 1 ] || { echo "$0: not in a PID namespace of its own" >&2; exit 2; }
hostname "$name"
for folder in /run /var/lib /var/cache; do
    mount --no-mtab -t tmpfs -o mode=755 "$name$folder" $folder
done

# A /sys that is read-only, and shows only our own cgroups.
mkdir /run/cgroup
mount -t tmpfs cgroups /run/cgroup
for cgroup in $OWN_CGROUPS; do
    hierarchy=$(cut -d/ -f5 <<<"$cgroup")
    mount --mkdir --bind "$cgroup" "/run/cgroup/$hierarchy"
done
umount --lazy /sys
mount -t sysfs -o ro sysfs /sys
mount --move /run/cgroup /sys/fs/cgroup

# kubelet and runc must not change the machine's kernel settings. /proc/sys/net is the namespace's.
mount --bind /proc/sys /proc/sys
mount --bind /proc/sys/net /proc/sys/net
mount -o remount,bind,rw /proc/sys/net
mount -o remount,bind,ro /proc/sys

unset OWN_CGROUPS
exec "${@:2}"
