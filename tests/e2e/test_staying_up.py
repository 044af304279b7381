"""The chart's pod through failures and wrong upgrades. Each test plays the kubelet's part."""

import base64
import os
import signal
from pathlib import Path

import orjson
import pytest

from extender.sandbox import objects
from extender.sandbox.outcomes import placed
from tests.support.certificates import certificates
from tests.support.installed import DEPLOYMENT, NAMESPACE
from tests.support.kubectl import NAME
from tests.support.kubelet import RunningPod, container_status
from tests.support.tools import HELM_3, HELM_4
from tests.support.waiting import eventually

SCHEDULER = "kube-scheduler"
PASSES_HELM_BUT_CANNOT_START = "--set=settings.minDelayOnFailure=5m"


async def places(site, name):
    await site.api.create(objects.node(name), objects.pod(name))
    return await placed(site.api, name)


async def holder(site):
    return (await site.api.get("Lease", NAME, "kube-system"))["spec"].get("holderIdentity")


async def waits_at_the_pipe(process):
    def blocked():
        process.check()
        threads = Path(f"/proc/{process.pid}/task").glob("*/wchan")
        return any(each.read_text() in ("wait_for_partner", "fifo_open") for each in threads)

    await eventually(blocked, "kube-scheduler to wait for its configuration")


async def ends(process):
    await eventually(lambda: process.exit_status() is not None, f"{process.name} to end", 15)


async def restart_scheduler_when_its_probe_fails(pod):
    async def fails():
        return not await pod.passes(SCHEDULER, "livenessProbe")

    await eventually(fails, "kube-scheduler's liveness probe to fail")
    os.kill(pod.processes[SCHEDULER].pid, signal.SIGTERM)
    await ends(pod.processes[SCHEDULER])
    pod.restart(SCHEDULER)


async def test_a_scheduler_whose_extender_hangs_or_is_dead_cannot_take_the_lease(site):
    site.helm("install")
    pod = await site.start_pod()
    extender, scheduler = pod.processes["extender"], pod.processes[SCHEDULER]
    for failure in (signal.SIGSTOP, signal.SIGKILL):
        assert await pod.passes(SCHEDULER, "startupProbe"), "or its liveness probe is not run"
        os.kill(extender.pid, failure)
        await restart_scheduler_when_its_probe_fails(pod)
        await waits_at_the_pipe(scheduler)
        assert not await holder(site)
        assert not await pod.passes(SCHEDULER, "startupProbe"), "or it is killed as it waits"

        pod.restart("extender")
        assert await places(site, failure.name.lower())

    # A pod that is deleted meanwhile does not wait out its grace period.
    extender.kill()
    pod.restart(SCHEDULER)
    await waits_at_the_pipe(scheduler)
    pod.run_pre_stop_hook("extender")
    await ends(scheduler)


def write_secret(site, folder, ca=None):
    files = {"ca.crt": (ca or folder) / "ca.crt"}
    files |= {"tls.crt": folder / "server.crt", "tls.key": folder / "server.key"}
    data = {name: base64.b64encode(file.read_bytes()).decode() for name, file in files.items()}
    site.kubectl("patch", "secret", DEPLOYMENT, "-p", orjson.dumps({"data": data}).decode())


async def test_a_new_ca_restarts_the_scheduler_and_placement_resumes(site, tmp_path):
    site.helm("install", "--set=tls.enabled=true")
    pod = await site.start_pod()
    assert await places(site, "before")
    new, other = certificates(tmp_path / "new"), certificates(tmp_path / "other")

    write_secret(site, new)
    await pod.mount(pod.container("extender"))
    assert not await pod.passes("extender", "readinessProbe")
    await restart_scheduler_when_its_probe_fails(pod)
    assert await places(site, "after")
    assert await pod.passes(SCHEDULER, "livenessProbe")

    # No restart helps with a certificate from another CA, so the scheduler gives up the Lease.
    write_secret(site, new, ca=other)
    await pod.mount(pod.container("extender"))
    await restart_scheduler_when_its_probe_fails(pod)
    await waits_at_the_pipe(pod.processes[SCHEDULER])
    assert not await holder(site)
    write_secret(site, other)
    await pod.mount(pod.container("extender"))
    assert await places(site, "mended")


async def pods_but(site, *known):
    async def others():
        pods = await site.api.items("Pod", NAMESPACE)
        return [each for each in pods if each["metadata"]["name"] not in known]

    return await eventually(others, "another pod")


@pytest.mark.parametrize("package", [HELM_3, HELM_4])
async def test_a_wrong_upgrade_stalls_and_the_old_pods_can_still_be_made_anew(site, package):
    site.helm("install", "--set=tls.enabled=true,replicas=1", package=package)
    old = await site.start_pod()
    upgrade = ("upgrade", "--reuse-values")
    assert "headroom" in site.helm(
        *upgrade, "--set=settings.headroom=lots", package=package, fails=True
    )

    # This also takes the Secret and the quota, which the old pods need, out of the values.
    drop = "--set=tls.enabled=false,priorityClassName="
    site.helm(*upgrade, PASSES_HELM_BUT_CANNOT_START, drop, package=package)
    (declared,) = await pods_but(site, old.name)
    new = await RunningPod(site.plane, site.api, declared).launch()
    await ends(new.processes["extender"])
    await waits_at_the_pipe(new.processes[SCHEDULER])
    ended = {"exitCode": 1, "message": new.processes["extender"].log.read_text()}
    crashed = container_status("extender", lastState={"terminated": ended})
    await new.report(containerStatuses=[crashed])
    cannot_start, stalled = (await site.doctor())["installation"]
    assert "cannot start: minDelayOnFailure must not exceed" in cannot_start["message"]
    assert "has stalled" in stalled["message"]
    assert "status 1: extender: minDelayOnFailure" in stalled["message"]

    os.kill(old.processes[SCHEDULER].pid, signal.SIGTERM)
    await ends(old.processes[SCHEDULER])
    old.stop()
    site.kubectl("delete", "pod", old.name)
    (declared,) = await pods_but(site, old.name, new.name)
    await RunningPod(site.plane, site.api, declared).start()
    assert await places(site, "served")

    # Once no pod uses them, they go.
    site.kubectl("delete", "replicaset", declared["metadata"]["ownerReferences"][0]["name"])
    site.helm(*upgrade, package=package)
    assert site.get("secret,quota", "-l", f"app.kubernetes.io/name={NAME}")["items"] == []


async def test_a_config_map_of_the_release_stays_while_old_pods_mount_it(site):
    """As those of chart 0.1.0 do."""
    site.helm("install")
    owned = {"meta.helm.sh/release-name": "placement", "meta.helm.sh/release-namespace": NAMESPACE}
    site.kubectl("create", "configmap", DEPLOYMENT, "--from-literal=settings.yaml=wakeRate: 7")
    site.kubectl("annotate", "configmap", DEPLOYMENT, *map("=".join, owned.items()))
    site.kubectl("label", "configmap", DEPLOYMENT, "app.kubernetes.io/managed-by=Helm")
    assert "wakeRate: 7" not in site.helm("upgrade", "--dry-run=server")

    volumes = [{"name": "old", "configMap": {"name": DEPLOYMENT}}]
    patch = orjson.dumps({"spec": {"template": {"spec": {"volumes": volumes}}}}).decode()
    site.kubectl("patch", "deployment", DEPLOYMENT, "-p", patch)
    await eventually(lambda: '"old"' in site.kubectl("get", "pods", "-o", "json"))
    assert "wakeRate: 7" in site.helm("upgrade", "--dry-run=server")
