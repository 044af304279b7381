"""`make test-nodes`: runs these tests in namespaces and cgroups of their own.

pytest is the first process of its PID namespace. However it ends, the kernel then ends every
kubelet and container, and drops every mount and network device. Only the empty cgroups remain,
and this program removes them.
"""

import fcntl
import os
import shutil
import signal
import subprocess
import sys
import sysconfig

from tests.nodes.harness import downloads, machine
from tests.nodes.harness.layout import HARNESS, INSIDE, LOGS, ROOT, STATE, TOOLS, WORK

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def main(pytest_arguments):
    if lacks := machine.unmet_needs():
        sys.exit(f"make test-nodes cannot run here: it needs {'; and '.join(lacks)}.")
    STATE.mkdir(parents=True, exist_ok=True)
    with (WORK / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            sys.exit("make test-nodes is already running in this checkout.")
        programs = downloads.fetch_all()
        shutil.rmtree(LOGS, ignore_errors=True)
        LOGS.mkdir()
        machine.remove_cgroups()  # Those of a run that was killed outright.
        try:
            status = run_isolated(programs, pytest_arguments)
        finally:
            machine.remove_cgroups()
    if status:
        print(f"The logs of the control plane, the nodes and the pods are in {LOGS}")
    return status


def run_isolated(programs, pytest_arguments):
    path = [sysconfig.get_path("scripts"), *programs, "/usr/sbin", "/usr/bin"]
    # Nothing is inherited, so that no kubeconfig, proxy or make flag of the user's applies.
    environment = {
        INSIDE: "1",
        "PATH": os.pathsep.join(map(str, path)),
        "HOME": STATE,
        "TMPDIR": STATE,
        "KUBECONFIG": STATE / "admin.kubeconfig",
        "LANG": "C.UTF-8",
    }
    die_with_us = ["setpriv", "--pdeathsig=KILL"]
    isolate = [*die_with_us, "unshare", "--net", HARNESS / "isolate.sh", machine.CGROUP]
    pytest = [sys.executable, "-m", "pytest", "-o", "testpaths=tests/nodes", *pytest_arguments]
    with subprocess.Popen(
        [*isolate, HARNESS / "cluster.sh", TOOLS, STATE, *pytest],
        cwd=ROOT,
        env=environment,
    ) as child:
        try:
            return child.wait()
        finally:
            child.kill()


def exit_once(number, _frame):
    """make passes Ctrl-C on, and a second signal would cut the clean-up short."""
    for each in STOP_SIGNALS:
        signal.signal(each, signal.SIG_IGN)
    sys.exit(128 + number)


if __name__ == "__main__":
    for number in STOP_SIGNALS:
        signal.signal(number, exit_once)
    sys.exit(main(sys.argv[1:]))
