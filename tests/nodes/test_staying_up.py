"""Placement goes on, or soon resumes, when something breaks."""

import asyncio
import contextlib
import signal
import time
from pathlib import Path

import pytest

from tests.nodes.harness.commands import attempt
from tests.nodes.harness.control_plane import issue_certificate
from tests.nodes.harness.release import (
    NAMESPACE,
    PATIENCE,
    container_processes,
    is_ready,
    name_of,
    restarts,
    signal_container,
)
from tests.nodes.harness.workloads import Heartbeat
from tests.support.waiting import eventually

LONGEST_OUTAGE = 30
FAULTS = pytest.mark.parametrize(
    "fault", [signal.SIGSTOP, signal.SIGKILL], ids=["hangs", "crash-loops"]
)


@contextlib.asynccontextmanager
async def broken_extender(pod, number):
    """Sends the signal to the pod's extender now, and again whenever kubelet starts it."""

    async def keep_signalling():
        while True:
            await asyncio.sleep(0.2)
            signal_container(pod, "extender", number)

    assert signal_container(pod, "extender", number)
    signalling = asyncio.create_task(keep_signalling())
    try:
        yield
    finally:
        signalling.cancel()


async def test_a_deleted_leader_stops_within_its_grace_period_and_hands_over(release, heartbeat):
    leader, _ = await release.settled()
    await release.kubectl("delete", "pod", name_of(leader), "--grace-period=30", "--timeout=20s")
    await heartbeat.placing(timeout=LONGEST_OUTAGE)
    assert heartbeat.longest_wait() < LONGEST_OUTAGE


# Which scheduler takes a free Lease is a race, so one round would prove little.
@pytest.mark.parametrize("repeat", [1, 2, 3])
@FAULTS
async def test_the_standby_takes_over_when_the_leaders_extender(release, heartbeat, fault, repeat):
    leader, standby = await release.settled()
    async with broken_extender(leader, fault):
        try:
            await heartbeat.placing(timeout=LONGEST_OUTAGE)
            print(f"No pod waited longer than {heartbeat.longest_wait():.0f} s")
            assert await release.lease_holder() == name_of(standby)
        finally:
            await release.delete_pod(leader)  # A new pod has no restart back-off.


@FAULTS
async def test_a_restarted_scheduler_leaves_the_lease_free_while_its_extender(release, fault):
    """The standby is paused, so that it cannot hide the fault by winning the race."""
    leader, standby = await release.settled()

    async def scheduler_restarted():
        now = await release.pod(name_of(leader))
        return restarts(now)["kube-scheduler"] > restarts(leader)["kube-scheduler"]

    assert signal_container(standby, "kube-scheduler", signal.SIGSTOP)
    async with broken_extender(leader, fault):
        try:
            await eventually(scheduler_restarted, "kubelet to restart kube-scheduler")
            # A scheduler asks for the Lease as it starts, and then every 2 s or so.
            holders, deadline = set(), time.monotonic() + 6
            while time.monotonic() < deadline:
                holders.add(await release.lease_holder())
                await asyncio.sleep(0.2)
            assert holders == {""}
        finally:
            signal_container(standby, "kube-scheduler", signal.SIGCONT)
            await release.delete_pod(leader)


async def test_old_pods_serve_on_after_a_mistyped_upgrade(release, heartbeat):
    old = await release.settled()
    old_names = set(map(name_of, old))

    refused = await release.upgrade("--set=settings.hedroom=1Gi")
    assert refused.returncode != 0
    assert "hedroom" in refused.stderr
    # Meant as 5s. No schema can tell that it is above maxDelayOnFailure.
    accepted = await release.upgrade("--set=settings.minDelayOnFailure=5m")
    assert accepted.returncode == 0, accepted.stderr

    async def a_new_pod_has_crashed():
        for pod in await release.pods():
            if name_of(pod) not in old_names and restarts(pod).get("extender"):
                logs = await attempt("kubectl", "logs", "-n", NAMESPACE, name_of(pod), "extender")
                return "minDelayOnFailure" in logs.stdout
        return False

    await refresh_volumes(release)
    await eventually(a_new_pod_has_crashed, "a new pod to crash and name the setting", PATIENCE)
    await heartbeat.placing(timeout=LONGEST_OUTAGE)

    # One old pod restarts in place, and the old ReplicaSet has to replace the other.
    restarted, deleted = old
    for container in ("extender", "kube-scheduler"):
        assert signal_container(restarted, container)
    await release.delete_pod(deleted)

    async def both_are_back():
        revision = restarted["metadata"]["labels"]["pod-template-hash"]
        ready = {
            name_of(pod): pod
            for pod in await release.pods()
            if is_ready(pod) and pod["metadata"]["labels"]["pod-template-hash"] == revision
        }
        if len(ready) != 2 or name_of(restarted) not in ready:
            return False
        before, now = restarts(restarted), restarts(ready[name_of(restarted)])
        return all(now[container] > before[container] for container in before)

    await eventually(both_are_back, "two ready pods of the old revision", 120)
    await heartbeat.placing()


async def test_placement_resumes_after_the_tls_secret_gets_a_new_ca(release, api, tmp_path):
    await write_tls_secret(release, tmp_path / "old")
    upgrade = await release.upgrade("--set=tls.enabled=true,tls.secretName=own-tls")
    assert upgrade.returncode == 0, upgrade.stderr
    pods = await release.settled()

    # No pod is placed before the change: an open connection would outlive the old CA.
    new_ca = await write_tls_secret(release, tmp_path / "new")
    await refresh_volumes(release)
    await eventually(lambda: all(mounted_ca(pod) == new_ca for pod in pods), "the new CA", PATIENCE)

    async with Heartbeat(api).beating() as heartbeat:
        await heartbeat.placing(timeout=60)
        print(f"No pod waited longer than {heartbeat.longest_wait():.0f} s")

        # The other replica has recovered too, and not by being replaced.
        leader, standby = await release.settled()
        assert {name_of(leader), name_of(standby)} == set(map(name_of, pods))
        async with broken_extender(leader, signal.SIGKILL):
            await heartbeat.placing(timeout=LONGEST_OUTAGE)
            assert await release.lease_holder() == name_of(standby)


async def write_tls_secret(release, folder):
    """Gives the Secret a new CA and a certificate from it. Returns the CA's certificate."""
    folder.mkdir()
    await issue_certificate(folder / "ca", f"/CN={folder.name}")
    await issue_certificate(folder / "tls", "/CN=pod", ca=folder / "ca", addresses=["127.0.0.1"])
    files = [f"--from-file={folder / name}" for name in ("ca.crt", "tls.crt", "tls.key")]
    words = ["create", "secret", "generic", "own-tls", *files, "--dry-run=client", "--output=json"]
    await release.kubectl("apply", "--filename=-", stdin=await release.kubectl(*words))
    return (folder / "ca.crt").read_text()


def mounted_ca(pod):
    for process in container_processes(pod, "extender"):
        with contextlib.suppress(OSError):
            return Path(f"/proc/{process}/root/etc/tls/ca.crt").read_text()
    return None


async def refresh_volumes(release):
    """kubelet updates a changed pod's ConfigMaps and Secrets at once, instead of in a minute."""
    await release.kubectl("annotate", "pods", "--all", "--overwrite", f"refreshed={time.time()}")
