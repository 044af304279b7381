"""What a pod was given stays its own while its volumes are slow to come, or fail once."""

import asyncio
from collections import Counter

import pytest

from extender.sandbox import objects
from extender.sandbox.csi import CsiDriver
from extender.sandbox.objects import GIB, SELECTED_NODE
from extender.sandbox.outcomes import outcomes, placed
from extender.sandbox.process import POLL_INTERVAL
from tests.support.crowds import URGENT, claims
from tests.support.gates import both_ways, with_newer_gates
from tests.support.waiting import eventually

CLAIM = "PersistentVolumeClaim"


class HwameiStor:
    storage_class = "hdd"

    def __init__(self, cluster):
        self.add_nodes = cluster.add_nodes
        self.ignored = cluster.storage.ignored
        self.failed = cluster.storage.overfills


class SlowCsiDriver(CsiDriver):
    storage_class = "lvm"

    def __init__(self, api):
        super().__init__(api, lateness=0.3)
        self.ignored = set()
        """The claims that it does not get round to, for as long as they are in here."""
        self._latest = {}

    async def add_nodes(self, count, gib):
        await asyncio.gather(*(self.add_pool([f"n{n}"], gib * GIB) for n in range(count)))

    async def _create(self, claim, pool):
        name = claim["metadata"]["name"]
        self._latest[name] = claim
        while name in self.ignored:
            await asyncio.sleep(POLL_INTERVAL)
        # Otherwise the claim lost its node meanwhile.
        if self._latest[name] is claim and claim["metadata"]["uid"] in self._busy:
            await super()._create(claim, pool)


@pytest.fixture(params=["HwameiStor", "CSI"])
async def driver(request, cluster):
    """Either stand-in, behind one interface."""
    if request.param == "HwameiStor":
        yield HwameiStor(cluster)
    else:
        async with SlowCsiDriver(cluster.api).running() as driver:
            await driver.install()
            yield driver


async def until_stalled(cluster, count):
    async def enough():
        return await cluster.metric("extender_stalled_claims") >= count

    await eventually(enough, f"{count} claims to be reported as stalled")


async def warnings_on_claims(cluster):
    events = await cluster.api.items("Event")
    return [e for e in events if (e["involvedObject"]["kind"], e["type"]) == (CLAIM, "Warning")]


async def assert_plain_pods_leave_it_free(cluster, node):
    """The cluster has three nodes of one CPU."""
    plain = [f"plain{number}" for number in range(3)]
    await cluster.create_all(objects.pod(name, cpu="1") for name in plain)
    await cluster.attempted(plain)
    assert node not in (await cluster.bound(2)).values(), "a plain pod took the CPU"


async def test_claims_keep_their_room_however_long_the_provisioner_is_down(cluster, driver):
    await driver.add_nodes(3, 100)
    driver.ignored.update(["late0", *(f"c{n}" for n in range(18))])
    await cluster.start("--hold-timeout=3s")
    await cluster.submit(claims("c", 18, "30Gi", driver.storage_class))
    first = await cluster.selected(9)
    await until_stalled(cluster, 9)

    # This pod is judged after the time limit for certain, whether or not the others are woken.
    await cluster.submit(claims("late", 1, "30Gi", driver.storage_class))

    async def judged():
        refusal = (await outcomes(cluster.api))["late0"].refusal
        return "node(s) refused" in refusal or "late0" in await cluster.selected_nodes()

    await eventually(judged, "a decision on the late pod")
    assert Counter((await cluster.selected_nodes()).values()) == {"n0": 3, "n1": 3, "n2": 3}
    assert (await cluster.event("ProvisioningStalled"))["involvedObject"]["name"] in first

    driver.ignored.clear()
    assert await cluster.bound(9) == first
    await cluster.metric_reaches("extender_stalled_claims", 0)
    assert (await cluster.selected_nodes(), driver.failed) == (first, [])


@with_newer_gates
async def test_a_binding_s_nomination_is_not_reported_as_a_preemption(cluster):
    await cluster.add_nodes(2, 100)
    cluster.storage.working.clear()
    await cluster.start("--hold-timeout=2s")
    await cluster.submit(claims("c", 1, "30Gi"))
    node = (await cluster.selected(1))["c0"]
    assert (await cluster.api.get("Pod", "c0"))["status"]["nominatedNodeName"] == node
    await until_stalled(cluster, 1)
    await eventually(lambda: warnings_on_claims(cluster), "an Event on the claim")
    stalled = await cluster.metric("extender_stalled_claims")

    cluster.storage.working.set()
    assert await placed(cluster.api, "c0") == node
    events = await warnings_on_claims(cluster)
    assert [each["message"] for each in events if "evict" in each["message"]] == []
    assert (stalled, {each["reason"] for each in events}) == (1, {"ProvisioningStalled"})


@both_ways
async def test_a_pod_keeps_the_room_for_a_second_volume_that_fails_once(cluster, driver):
    api = cluster.api
    await driver.add_nodes(1, 100)
    driver.ignored.add("second")
    await cluster.start()
    await api.create(
        objects.claim("first", "30Gi", driver.storage_class),
        objects.claim("second", "60Gi", driver.storage_class),
        objects.pod("db", "first", "second", **URGENT),
    )
    await cluster.selected(2)

    async def first_is_made():
        return (await api.get(CLAIM, "first"))["status"]["phase"] == "Bound"

    await eventually(first_is_made, "the first volume")
    await cluster.submit(claims("rival", 3, "60Gi", driver.storage_class))
    await cluster.metric_reaches("extender_waiting_pods", 3)  # Refused, or parked by a late figure.

    # What external-provisioner does when a create fails for good.
    await api.patch(CLAIM, "second", {"metadata": {"annotations": {SELECTED_NODE: None}}})
    assert (await cluster.selected(2)).keys() == {"first", "second"}
    driver.ignored.clear()
    assert (await cluster.bound(1), driver.failed) == ({"db": "n0"}, [])


@both_ways
async def test_a_pod_keeps_its_cpu_while_the_claim_that_goes_first_is_made(cluster):
    await cluster.add_nodes(3, 100, cpu="1")
    cluster.storage.working.clear()
    await cluster.start()
    await cluster.api.create(
        objects.claim("single", "10Gi"),
        objects.claim("pair", "10Gi", "mirrored"),
        objects.pod("db", "single", "pair", cpu="1"),
    )
    node = (await cluster.selected(1))["single"]
    await assert_plain_pods_leave_it_free(cluster, node)

    cluster.storage.working.set()
    assert (await cluster.bound(3)).get("db") == node
    assert cluster.storage.overfills + cluster.storage.pinned == []


@both_ways
async def test_a_pod_keeps_its_cpu_when_the_write_to_its_second_claim_fails(cluster, frozen_claims):
    await cluster.add_nodes(3, 100, cpu="1")
    await cluster.start()
    await cluster.api.create(
        objects.claim("first", "10Gi"),
        objects.claim("frozen", "20Gi"),
        objects.pod("db", "first", "frozen", cpu="1"),
    )
    node = (await cluster.selected(1))["first"]
    await assert_plain_pods_leave_it_free(cluster, node)

    await frozen_claims()
    assert (await cluster.bound(3)).get("db") == node
