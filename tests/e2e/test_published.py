"""A CSI driver that publishes its capacity. It is a stand-in, and its figure is 5 s late."""

import asyncio
from collections import Counter

import orjson
import pytest

from extender.sandbox import objects
from extender.sandbox.background import bytes_in
from extender.sandbox.csi import CsiDriver
from extender.sandbox.objects import GIB, SELECTED_NODE, merged
from extender.sandbox.outcomes import decided, outcomes, placed
from tests.support.crowds import claims
from tests.support.doctor import failures
from tests.support.waiting import eventually

CLAIM = "PersistentVolumeClaim"


@pytest.fixture
async def driver(cluster):
    async with CsiDriver(cluster.api).running() as driver:
        await driver.install("lvm", "xfs")
        yield driver


async def add_pools(driver, count, gib=100, **options):
    adding = (driver.add_pool([f"n{n}"], gib * GIB, **options) for n in range(count))
    return await asyncio.gather(*adding)


async def settled(cluster, names, count):
    """Each pod's node, once so many are bound and the others have a final reason."""
    await cluster.bound(count)

    async def final():
        # Once the figures have caught up, kube-scheduler refuses a pod before it asks us.
        found = await outcomes(cluster.api)
        refusals = (found[name].refusal for name in names if not found[name].node)
        done = all("node(s) refused" in each or "enough free storage" in each for each in refusals)
        return done and [each.node for name, each in found.items() if each.node and name in names]

    return await eventually(final, "the other pods to be refused")


@pytest.mark.parametrize("killed", [False, True], ids=["steady", "killed midway"])
async def test_60_claims_at_once_fill_ten_nodes_and_none_fails(cluster, driver, killed):
    await add_pools(driver, 10)
    await cluster.start(*["--capacity-lag=8s"] * killed)
    submitting = asyncio.create_task(cluster.submit(claims("c", 60, "30Gi", "lvm")))
    if killed:
        await cluster.bound(3)
        cluster.extender.kill()
        await cluster.extender.launch()
    nodes = await settled(cluster, await submitting, 30)
    assert (Counter(nodes), driver.failed) == ({f"n{n}": 3 for n in range(10)}, [])


async def test_after_a_restart_the_pools_still_fill_once_the_figures_can_be_believed(
    cluster, driver
):
    await add_pools(driver, 2)
    await cluster.start("--capacity-lag=15s")
    names = await cluster.submit(claims("early", 2, "30Gi", "lvm"))

    async def published():
        figures = await cluster.api.items("CSIStorageCapacity")
        return sum(bytes_in(each["capacity"]) for each in figures) == 140 * GIB

    await eventually(published)
    cluster.extender.kill()
    await cluster.extender.launch()
    names += await cluster.submit(claims("late", 8, "30Gi", "lvm"))
    assert (len(await settled(cluster, names, 6)), driver.failed) == (6, [])


async def test_a_pod_s_claims_are_summed_and_explain_shows_it(cluster, driver, run):
    await add_pools(driver, 1)
    await cluster.start()
    await cluster.api.create(*claims("c", 2, "60Gi", "lvm"), objects.pod("p", "c0", "c1"))
    assert "not enough free space" in (await decided(cluster.api, ["p"]))["p"].refusal
    assert not any(SELECTED_NODE in each for each in (await cluster.annotations()).values())
    assert "needs 120Gi, 100Gi free" in (await run("explain", "p")).stdout
    assert await cluster.metric("extender_refusals_total") > 0


async def test_nodes_and_classes_that_share_a_pool_fill_it_once(cluster, driver):
    await driver.add_pool(["a", "b", "c"], 100 * GIB, ["lvm", "xfs"])
    await cluster.start()
    names = await cluster.submit([*claims("l", 4, "30Gi", "lvm"), *claims("x", 4, "30Gi", "xfs")])
    assert (len(await settled(cluster, names, 3)), driver.failed) == (3, [])


async def test_a_deletion_wakes_a_pod_and_the_commands_see_the_pool(cluster, driver, run):
    await add_pools(driver, 1, classes=["lvm", "xfs"])
    await cluster.start()
    await cluster.submit(claims("old", 1, "30Gi", "lvm"))
    await placed(cluster.api, "old0")
    await cluster.api.create(*claims("c", 2, "40Gi", "lvm"), objects.pod("p", "c0", "c1"))
    await decided(cluster.api, ["p"])

    pools = orjson.loads((await run("capacity", "-o", "json")).stdout)["pools"]
    (pool,) = [each for each in pools if each["pool"] == "lvm+xfs"]
    # Once the figure has fallen, a command cannot tell whether that was for this volume.
    assert (pool["total"] // GIB, pool["free"] // GIB) in [(100, 70), (100, 40)]
    assert await failures(run) == []

    await cluster.api.delete("Pod", "old0")
    await cluster.api.delete(CLAIM, "old0")
    assert (await placed(cluster.api, "p"), driver.failed) == ("n0", [])


async def test_copies_go_beside_their_source_with_the_pod_s_other_claims(cluster, driver):
    api = cluster.api
    await driver.add_pool(["small"], 50 * GIB)
    await driver.add_pool(["large"], 900 * GIB)
    await cluster.start()
    await cluster.submit(
        claims("db", 1, "1Gi", "lvm"), nodeSelector={"kubernetes.io/hostname": "small"}
    )
    await placed(api, "db0")
    handle = f"id-{(await api.get(CLAIM, 'db0'))['spec']['volumeName']}"
    taken = {"spec": {"source": {"snapshotHandle": None, "volumeHandle": handle}}}
    await api.create(objects.snapshot("s", "db0"), merged(objects.snapshot_content("s", ""), taken))
    sources = {"clone": objects.clone_source("db0"), "restore": objects.snapshot_source("s")}
    for name, source in sources.items():
        await api.create(
            objects.claim(name, "1Gi", "lvm", dataSource=source),
            objects.claim(f"{name}-log", "1Gi", "lvm"),
            objects.pod(name, name, f"{name}-log"),
        )
    assert set((await cluster.bound(3)).values()) == {"small"}


async def test_nobody_is_evicted_from_a_node_whose_pool_is_too_small(cluster, driver):
    for name, gib in {"small": 100, "large": 200}.items():
        await driver.add_pool([name], gib * GIB)
        await cluster.api.create(objects.pod(f"on-{name}", cpu="64", nodeName=name))
    await cluster.api.create(objects.pod("extra", cpu="0", nodeName="large"))
    await cluster.start()
    pod = objects.pod("p", "c0", "c1", cpu="1", priorityClassName="urgent")
    await cluster.api.create(*claims("c", 2, "60Gi", "lvm"), pod)
    assert await placed(cluster.api, "p") == "large"
    assert "on-small" in await outcomes(cluster.api)
