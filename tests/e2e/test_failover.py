"""Two scheduler-and-extender pairs, as the manifests run them, with a stand-in for the kubelet."""

import asyncio
import contextlib
import os
import signal
import subprocess

import aiohttp
import pytest

from extender.sandbox import crds, objects
from extender.sandbox.objects import GIB
from extender.sandbox.outcomes import decided, placed
from tests.support.cluster import borrowed
from tests.support.kubectl import NAME
from tests.support.marks import slow
from tests.support.relay import Relay
from tests.support.waiting import eventually

LEASE = f"/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/{NAME}"
# kube-scheduler takes its identity from the host name, so each needs a host name of its own.
OWN_HOST_NAME = [
    "unshare",
    "--user",
    "--map-root-user",
    "--uts",
    "sh",
    "-c",
    'hostname $0 && exec "$@"',
]
needs_host_names = pytest.mark.skipif(
    subprocess.run(
        ["sh", "-c", '"$@"', "sh", *OWN_HOST_NAME, "x", "true"], capture_output=True
    ).returncode
    != 0,
    reason="this machine does not allow user namespaces",
)


def quick_elections(config):
    timing = {"leaseDuration": "4s", "renewDeadline": "3s", "retryPeriod": "500ms"}
    config["leaderElection"].update(leaderElect=True, **timing)
    config["clientConnection"].update(qps=50, burst=5)  # So that the burst outlasts the failure.


class Pair:
    def __init__(self, plane, host):
        self.plane = plane
        self.host = host

    async def start(self):
        flags = [f"--lease=kube-system/{NAME}", f"--scheduler-host={self.host}"]
        self.extender = await self.plane.start_extender(*flags)
        self.scheduler = self.plane.start_scheduler(
            self.extender.url, quick_elections, [*OWN_HOST_NAME, self.host]
        )
        self.kubelet = asyncio.create_task(self._probe())
        return self

    async def _probe(self):
        """The scheduler's start-up and liveness probes. A dead extender stays dead."""
        while True:
            await asyncio.sleep(0.5)
            if not await self.extender.is_ready():
                self.scheduler.kill()
            elif self.scheduler.exit_status() is not None:
                self.scheduler.start()

    async def stop(self, number):
        self.kubelet.cancel()
        for process in (self.scheduler, self.extender):
            os.kill(process.pid, number)
        await eventually(
            lambda: None not in (self.scheduler.exit_status(), self.extender.exit_status())
        )

    async def leads(self):
        async with aiohttp.request("GET", f"{self.extender.probe_url}/metrics") as response:
            return "extender_leading 1.0" in await response.text()


@pytest.fixture
async def own_cluster(bare_plane):
    async with bare_plane.api() as api:
        await crds.install(api)
    async with borrowed(bare_plane) as cluster:
        cluster.api.patient = True
        yield cluster


@needs_host_names
@pytest.mark.parametrize(
    "failure", ["the leader", "the API server", *slow("its extender", "a rolling restart")]
)
async def test_a_burst_overfills_nothing_and_finishes_through_the_loss_of(own_cluster, failure):
    cluster, plane = own_cluster, own_cluster.plane
    await cluster.add_nodes(10, 100)
    pairs = [await Pair(plane, "one").start()]
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: [pair.kubelet.cancel() for pair in pairs])
        await eventually(pairs[0].leads)
        pairs.append(await Pair(plane, "two").start())
        leader, standby = pairs
        names = await cluster.submit([objects.claim(f"c{n}", "6Gi") for n in range(200)])
        pools = [node["HDD"] for node in cluster.storage.pools.values()]
        await eventually(lambda: sum(len(pool.volumes) for pool in pools) >= 20)
        assert not await standby.leads()
        assert sum(len(pool.volumes) for pool in pools) < 160, "the failure must come midway"

        if failure == "the leader":
            await leader.stop(signal.SIGKILL)
        elif failure == "its extender":
            leader.extender.kill()
        elif failure == "a rolling restart":
            for old, host in [(leader, "three"), (standby, "four")]:
                await old.stop(signal.SIGTERM)
                pairs.append(await Pair(plane, host).start())
        else:
            plane.api_server.kill()
            await plane.start_api_server()

        await cluster.bound(160, timeout=180)
        results = await decided(cluster.api, names, timeout=180)
        assert (sum(bool(each.node) for each in results.values()), cluster.storage.overfills) == (
            160,
            [],
        )
        if failure in ("the leader", "its extender"):
            assert await standby.leads()


async def test_a_standby_does_nothing_until_it_takes_over(cluster):
    api = cluster.api
    await cluster.add_nodes(1, 100)
    await cluster.storage.add_volume("data", GIB, ["n0"])
    await api.create(objects.claim("new", "1Gi"), objects.pod("running", "data", nodeName="n0"))
    lease = {"metadata": {"name": NAME}, "spec": {"holderIdentity": "ours-too_1"}}
    await api.call("POST", LEASE.rpartition("/")[0], lease)
    try:
        await cluster.start(
            f"--lease=kube-system/{NAME}",
            "--scheduler-host=ours",
            "--startup-quiet=1h",
            scheduler=False,
        )

        async def answer():
            return await cluster.post("filter", Pod=objects.pod("p", "new"), NodeNames=["n0"])

        async def annotations():
            return (await api.get("PersistentVolumeClaim", "data"))["metadata"]["annotations"]

        assert "on standby" in (await answer())["Error"]
        assert await annotations() == objects.BIND_COMPLETED
        await api.call("PATCH", LEASE, {"spec": {"holderIdentity": "ours_2"}})
        await cluster.metric_reaches("extender_leading", 1)
        assert "has just started" in (await answer())["FailedAndUnresolvableNodes"]["n0"]

        async def repaired():
            return await annotations() != objects.BIND_COMPLETED

        await eventually(repaired)
    finally:
        await api.call("DELETE", LEASE)


async def test_caches_that_are_cut_off_fail_closed_and_recover(cluster):
    plane = cluster.plane
    await cluster.add_nodes(2, 100)
    async with Relay(plane.port) as relay:
        relayed = plane.write_kubeconfig(plane.folder / "relayed", relay.port)
        await cluster.start(f"--kubeconfig={relayed}", "--max-cache-age=4s")
        relay.replies.clear()

        async def cut_off():
            return not await cluster.extender.is_ready()

        await eventually(cut_off)
        reply = await cluster.post("filter", Pod=objects.pod("p"), NodeNames=["n0"])
        assert "cut off" in reply["Error"]
        await cluster.storage.add_volume("data", GIB, ["n1"])
        await cluster.api.create(objects.pod("p", "data"))
        relay.replies.set()
        assert await placed(cluster.api, "p") == "n1"
