#!/usr/bin/env bash
# cluster.sh TOOLS STATE COMMAND...
# Runs under isolate.sh. Makes Debian's unpacked packages look installed, and runs the command.
set -euo pipefail
[ $$ = 1 ] || { echo "$0: not in a PID namespace of its own" >&2; exit 2; }
tools=$1 state=$2

# On a busy machine our cgroup, with its dozens of programs, would otherwise count as one.
echo 4096 >/sys/fs/cgroup/cpu/cpu.shares

mount -t tmpfs state "$state"
# With no upper layer, both become read-only.
mount -t overlay -o "lowerdir=$tools/usr:/usr" tools /usr
mount -t overlay -o "lowerdir=$tools/etc:/etc" tools /etc
exec "${@:3}"
