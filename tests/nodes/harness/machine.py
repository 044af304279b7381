"""What the tests need of the machine, and the cgroups that they make on it."""

import contextlib
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import time
from pathlib import Path

from tests.nodes.harness.layout import WORK

CGROUP = f"test-nodes-{hashlib.sha256(bytes(WORK)).hexdigest()[:8]}"
"""Our cgroup's name in every hierarchy. Each checkout has its own."""

PROGRAMS = ("apt-get", "dpkg-deb", "ip", "make", "nsenter", "openssl", "setpriv", "unshare")
MASKED_FOLDERS = ("/run", "/var/lib", "/var/cache", "/var/log")


def unmet_needs():
    """Each completes the sentence "It needs …"."""
    if os.geteuid() != 0:
        return ["root, to run containerd and kubelets"]
    needs = []
    if platform.machine() != "x86_64":
        needs.append("an x86-64 processor")
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        needs.append(f"Debian 12 with {', '.join(missing)}")
    elif refusal := _refusal_of_namespaces():
        needs.append(f"the right to make namespaces ({refusal})")
    if not os.access("/sys/fs/cgroup/memory/cgroup.procs", os.W_OK):
        needs.append("writable cgroup v1 hierarchies in /sys/fs/cgroup")
    if any(WORK.is_relative_to(folder) for folder in MASKED_FOLDERS):
        needs.append(f"a checkout outside {', '.join(MASKED_FOLDERS)}, which the nodes replace")
    return needs


def _refusal_of_namespaces():
    command = ["unshare", "--mount", "--net", "--pid", "--cgroup", "--fork", "--mount-proc", "true"]
    return subprocess.run(command, capture_output=True, text=True).stderr.strip()


def remove_cgroups(timeout=60):
    """A cgroup cannot be removed until the kernel has finished ending its processes."""
    deadline = time.monotonic() + timeout
    while left := _our_cgroups():
        if time.monotonic() > deadline:
            sys.exit(f"cannot remove the cgroup {left[0]}")
        for folder in left:
            with contextlib.suppress(OSError):
                folder.rmdir()
        time.sleep(0.1)


def _our_cgroups():
    """Children come before their parents."""
    folders = (Path(folder) for folder, _, _ in os.walk("/sys/fs/cgroup", topdown=False))
    return [folder for folder in folders if CGROUP in folder.parts]
