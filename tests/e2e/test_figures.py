"""Figures that do not mean one node's free space, or that cannot be trusted yet."""

import pytest

from extender.sandbox import csi, objects
from extender.sandbox.objects import GIB
from extender.sandbox.outcomes import decided, outcomes, placed
from tests.support.crowds import claims
from tests.support.csi_backends import HOST, THIN, Backends
from tests.support.waiting import eventually

FIGURE, LONGHORN = "CSIStorageCapacity", "driver.longhorn.io"


@pytest.fixture
async def backends(cluster):
    async with Backends(cluster.api).running() as backends:
        yield backends


@pytest.mark.parametrize("alone", [True, False], ids=["kube-scheduler alone", "with us"])
async def test_volume_groups_thin_pools_and_large_maximums_run_every_pod(cluster, backends, alone):
    api, groups = cluster.api, {node: [100, 100] for node in ("g0", "g1", "g2")}
    await backends.add("groups", "local.csi.openebs.io", groups, vgpattern="^data")
    await backends.add("linstor", "linstor.csi.linbit.com", {"t": [THIN]}, storagePool="thin")
    await backends.add("array", "csi-powerstore.dellemc.com", {"m": [THIN]}, maximum="256Ti")
    for node in groups:
        await api.create(
            csi.lvm_node(node, {"data0": 100 * GIB, "data1": 100 * GIB}),
            *claims(f"{node}-", 2, "80Gi", "groups"),
            objects.pod(node, f"{node}-0", f"{node}-1", nodeSelector={HOST: node}),
        )
    await cluster.submit([*claims("t", 4, "40Gi", "linstor"), *claims("m", 1, "150Gi", "array")])
    if alone:
        cluster.plane.start_scheduler("", lambda config: config.pop("extenders"))
    else:
        await cluster.start("--capacity-lag=60s")  # The thin pool's trial lasts a tenth of it.
    assert (len(await cluster.bound(3 + 4 + 1)), backends.failed) == (8, [])
    if not alone:  # Each node's groups have 20Gi and 20Gi left, and still publish 100Gi.
        await cluster.submit(claims("late", 1, "30Gi", "groups"))
        assert "any one of the volume groups" in (await decided(api, ["late0"]))["late0"].refusal


async def test_the_first_burst_does_not_overfill_a_thick_pool_that_may_be_thin(cluster, backends):
    await backends.add("linstor", "linstor.csi.linbit.com", {"a": [100]})
    await cluster.start("--capacity-lag=1h")
    await cluster.submit(claims("c", 4, "40Gi", "linstor"))

    async def two_are_told(words):
        return sum(words in each.refusal for each in (await outcomes(cluster.api)).values()) == 2

    await eventually(lambda: two_are_told("whether it is thin"), "two pods to wait for a figure")
    await cluster.api.patch(FIGURE, "linstor-a", {"capacity": "20Gi"})
    await eventually(lambda: two_are_told("enough free"), "two pods to be refused")
    assert (len(await cluster.bound(2)), backends.failed) == (2, [])


async def test_a_zone_s_pool_fills_once_even_if_a_figure_is_made_anew(cluster, backends):
    api, pool = cluster.api, [100]
    zone, mode = {"topology.kubernetes.io/zone": "x"}, {"storageCapacityMode": "zone"}
    await backends.add("zonal", LONGHORN, dict.fromkeys("abcd", pool), labels=zone, **mode)
    await cluster.start("--capacity-lag=1h")

    async def only_one_runs(names):
        async def settled():
            found = await outcomes(api)
            told = (found[name].refusal for name in names)
            return sum("free space" in each or "may not show" in each for each in told) == 2

        await eventually(settled, "two pods to be turned away")
        (running,) = await cluster.bound(1)
        assert backends.failed == []
        return running

    names = await cluster.submit(claims("c", 3, "90Gi", "zonal"))
    first = await only_one_runs(names)

    volume = (await api.get("PersistentVolumeClaim", first))["spec"]["volumeName"]
    await api.delete("Pod")
    await api.delete("PersistentVolumeClaim")
    await api.delete("PersistentVolume", volume)
    await api.delete(FIGURE)
    await api.create(csi.figure("anew", "zonal", {HOST: "a"}, 10 * GIB))
    pool[0] = 100
    await api.patch(FIGURE, "anew", {"capacity": "100Gi"})
    # That figure may be from before the first volume, so only 10Gi is sure.
    await only_one_runs(await cluster.submit(claims("d", 3, "10Gi", "zonal")))


async def test_after_a_restart_nobody_is_evicted_and_a_fresh_figure_frees_the_room(
    cluster, backends, run
):
    api = cluster.api
    await backends.add("fast", "hostpath.csi.k8s.io", {"busy": [100], "next": [100]})
    await api.create(objects.pod("victim", cpu="64", nodeName="busy"))
    await cluster.start()
    await cluster.submit(claims("old", 1, "40Gi", "fast"))
    assert await placed(api, "old0") == "next"
    # As if the figure had been written just before the PersistentVolume: its time is no later.
    (volume,) = await api.items("PersistentVolume")
    await api.patch(FIGURE, "fast-next", {"capacity": "60Gi"})
    writes = (await api.get(FIGURE, "fast-next"))["metadata"]["managedFields"]
    writes = [each | {"time": volume["metadata"]["creationTimestamp"]} for each in writes]
    await api.patch(FIGURE, "fast-next", {"metadata": {"managedFields": writes}})
    await cluster.restart_extender()

    await cluster.submit(claims("urgent", 1, "50Gi", "fast"), cpu="1", priorityClassName="urgent")

    async def waits():
        return "may not show its latest" in (await outcomes(api))["urgent0"].refusal

    await eventually(waits, "the pod to wait for a figure")
    assert "may not show its latest" in " ".join((await run("explain", "urgent0")).stdout.split())

    sizes = iter(range(60 * GIB, 0, -1))

    async def runs_once_a_figure_is_fresh():
        await api.patch(FIGURE, "fast-next", {"capacity": str(next(sizes))})
        return (await outcomes(api))["urgent0"].node

    assert await eventually(runs_once_a_figure_is_fresh, "the pod to run", 30) == "next"
    assert "deletionTimestamp" not in (await api.get("Pod", "victim"))["metadata"]
