"""local-path behind the real scheduler. The provisioner is a stand-in."""

from collections import Counter

import orjson
import pytest

from extender.sandbox import csi, objects
from extender.sandbox.objects import GIB
from extender.sandbox.outcomes import outcomes, placed
from tests.support.crowds import claims
from tests.support.doctor import failures
from tests.support.local_path import PROVISIONER, LocalPathProvisioner, sized_node
from tests.support.waiting import eventually


@pytest.fixture(autouse=True)
async def three_nodes_of_100gi(cluster):
    nodes = (sized_node(name, "local-path=100Gi") for name in "abc")
    await cluster.api.create(csi.csi_class("local-path", PROVISIONER), *nodes)
    async with LocalPathProvisioner(cluster.api).running():
        yield


async def test_18_claims_of_30gi_run_nine_pods_and_a_deletion_lets_one_more_run(
    cluster, run, tmp_path
):
    await cluster.start()
    await cluster.submit(claims("c", 18, "30Gi", "local-path"))

    async def settled():
        found = (await outcomes(cluster.api)).values()
        return all(each.node or "not enough free space" in each.refusal for each in found)

    await eventually(settled, "each pod to run or be refused")
    running = await cluster.bound(9)
    assert Counter(running.values()) == dict.fromkeys("abc", 3)
    pools = orjson.loads((await run("capacity", "-o", "json")).stdout)["pools"]
    assert [(each["used"], each["free"]) for each in pools] == [(90 * GIB, 10 * GIB)] * 3
    assert await failures(run) == []
    for gib, fits in ((10, True), (11, False)):
        items = [objects.claim("new", gib * GIB, "local-path"), objects.pod("new", "new")]
        file = tmp_path / "new.json"
        file.write_bytes(orjson.dumps({"apiVersion": "v1", "kind": "List", "items": items}))
        assert ((await run("fit", "-f", str(file))).returncode == 0) is fits

    await cluster.api.delete("Pod", min(running))
    await cluster.api.delete("PersistentVolumeClaim", min(running))
    assert Counter((await cluster.bound(9)).values()) == dict.fromkeys("abc", 3)


async def test_packing_fills_one_node_before_the_next(cluster):
    await cluster.start("--packing=true")
    nodes = []
    for claim in claims("c", 5, "30Gi", "local-path"):
        nodes.append(await placed(cluster.api, *await cluster.submit([claim])))
    assert nodes == [nodes[0]] * 3 + [nodes[3]] * 2
    assert nodes[0] != nodes[3]
