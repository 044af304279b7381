"""kube-scheduler's own retry takes five minutes, so a pod placed within a test was woken."""

from yarl import URL

from extender.sandbox import objects
from extender.sandbox.objects import GIB
from extender.sandbox.outcomes import decided, outcome_of, outcomes, placed
from tests.support.relay import Relay
from tests.support.waiting import eventually

CLAIM = "PersistentVolumeClaim"


async def wait_for_room(cluster, **start):
    """n0 is the only node, and the claim `old` keeps the pod `new` off it."""
    await cluster.add_nodes(1, 100)
    await cluster.storage.add_volume("old", 60 * GIB, ["n0"])
    await cluster.start(**start)
    await cluster.submit([objects.claim("new", "60Gi")])


async def test_a_pod_refused_many_times_is_placed_when_room_appears(cluster):
    await wait_for_room(cluster, scheduler=False)
    cluster.extender.kill()
    await cluster.start("--log-level=debug")
    await decided(cluster.api, ["new"])

    def refusals():
        return cluster.extender.log.read_text().count('"filtered"')

    for _ in range(5):
        before = refusals()
        await cluster.api.patch("Pod", "new", {"metadata": {"annotations": {"poke": str(before)}}})
        await eventually(lambda before=before: refusals() > before)
    await cluster.api.delete(CLAIM, "old")
    assert await placed(cluster.api, "new") == "n0"
    assert await cluster.metric("extender_wakeups_total") == 1
    await cluster.metric_reaches("extender_waiting_pods", 0)


async def test_room_that_appears_while_the_refusal_is_on_its_way_is_not_missed(cluster):
    await cluster.add_nodes(1, 100)
    await cluster.storage.add_volume("data", GIB, ["n0"], migrating=True)
    await cluster.start(scheduler=False)
    async with Relay(URL(cluster.extender.url).port) as relay:
        relay.replies.clear()
        cluster.plane.start_scheduler(f"http://127.0.0.1:{relay.port}")
        await cluster.api.create(objects.pod("data", "data"))
        await relay.kept_back.wait()
        await cluster.api.patch("LocalVolume", "volume-data", {"metadata": {"annotations": None}})
        await cluster.metric_reaches("extender_wakeups_total", 1)
        relay.replies.set()
        assert await placed(cluster.api, "data") == "n0"


async def test_room_that_appears_while_the_extender_is_down_is_not_missed(cluster):
    await wait_for_room(cluster)
    await decided(cluster.api, ["new"])
    cluster.extender.kill()
    await cluster.api.delete(CLAIM, "old")
    await eventually(lambda: not cluster.storage.pools["n0"]["HDD"].volumes)
    await cluster.extender.launch()
    assert await placed(cluster.api, "new") == "n0"


async def test_a_node_whose_storage_is_known_before_it_joins_is_used(cluster):
    await wait_for_room(cluster)
    await decided(cluster.api, ["new"])
    await cluster.storage.add_storage_node("late", HDD=100 * GIB)
    await cluster.metric_reaches("extender_wakeups_total", 1)
    await cluster.metric_reaches("extender_waiting_pods", 1)
    await cluster.api.create(objects.node("late"))
    assert await placed(cluster.api, "new") == "late"


async def test_heartbeats_wake_none_of_1000_waiting_pods(cluster):
    nodes = await cluster.add_nodes(3, 10)
    await cluster.storage.add_volume("moving", GIB, ["n0"], migrating=True)
    await cluster.api.create(objects.claim("large", "50Gi"), objects.pod("marker", "moving"))
    await cluster.create_all(objects.pod(f"p{number}", "large") for number in range(1000))
    await cluster.start()
    await cluster.metric_reaches("extender_waiting_pods", 1001)
    for beat in range(20):
        condition = {"type": "Available", "status": "True", "message": str(beat)}
        patch = {"status": {"conditions": [condition]}}
        await cluster.api.patch("LocalStorageNode", f"{nodes[beat % 3]}/status", patch)
    await cluster.api.patch("LocalVolume", "volume-moving", {"metadata": {"annotations": None}})
    await placed(cluster.api, "marker")
    assert await cluster.metric("extender_wakeups_total") == 1


async def fill(cluster, nodes, **spec):
    await cluster.create_all(objects.pod(f"on-{n}", cpu="1", nodeName=n, **spec) for n in nodes)


async def test_on_400_nodes_an_urgent_pod_evicts_only_where_its_data_is(cluster):
    nodes = await cluster.add_nodes(400, 10, cpu="1")
    await fill(cluster, nodes)
    homes = {"first": "n17", "second": "n222", "third": "n399"}
    for name, node in homes.items():
        await cluster.storage.add_volume(name, GIB, [node])
    await cluster.start()
    for name, node in homes.items():
        await cluster.api.create(objects.pod(name, name, cpu="1", priorityClassName="urgent"))
        assert await placed(cluster.api, name) == node
    survivors = (await outcomes(cluster.api)).keys() - homes.keys()
    assert survivors == {f"on-{node}" for node in nodes if node not in homes.values()}


async def test_nobody_is_evicted_for_a_claim_larger_than_every_pool(cluster):
    await fill(cluster, await cluster.add_nodes(3, 10, cpu="1"))
    await cluster.start()
    await cluster.submit([objects.claim("urgent", "50Gi")], cpu="1", priorityClassName="urgent")

    async def refusal():
        return outcome_of(await cluster.api.get("Pod", "urgent")).refusal

    await cluster.metric_reaches("extender_waiting_pods", 1)
    assert "Insufficient cpu" in await eventually(refusal)
    assert len(await outcomes(cluster.api)) == 4


async def test_room_on_a_busy_node_wakes_a_pod_that_can_preempt_there(cluster):
    await fill(cluster, (await cluster.add_nodes(4, 10, cpu="1"))[:3])
    await cluster.start()
    await cluster.submit([objects.claim("urgent", "50Gi")], cpu="1", priorityClassName="urgent")
    await decided(cluster.api, ["urgent"])
    cluster.storage.pools["n1"]["HDD"].total = 100 * GIB
    await cluster.storage.report("n1")
    assert await placed(cluster.api, "urgent") == "n1"
    assert (await outcomes(cluster.api)).keys() == {"on-n0", "on-n2", "urgent"}


async def test_a_preemptor_s_room_is_kept_while_its_victim_leaves(cluster):
    await cluster.storage.add_node("n0", objects.node("n0", cpu="1100m"), HDD=100 * GIB)
    await fill(cluster, ["n0"], terminationGracePeriodSeconds=3600)
    await cluster.start()
    await cluster.submit([objects.claim("urgent", "60Gi")], cpu="1", priorityClassName="urgent")

    async def evicting():
        return (await cluster.api.get("Pod", "on-n0"))["metadata"].get("deletionTimestamp")

    await eventually(evicting)
    await cluster.submit([objects.claim("rival", "60Gi")], cpu="0")
    assert "not enough free space" in (await decided(cluster.api, ["rival"]))["rival"].refusal
    await cluster.api.delete("Pod", "on-n0")
    assert await placed(cluster.api, "urgent") == "n0"
