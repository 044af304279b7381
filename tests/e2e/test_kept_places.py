"""A restarting database keeps its node, with the real scheduler and controller manager."""

import orjson
import pytest

from extender.sandbox import objects
from extender.sandbox.kubelets import Kubelets, is_ready
from extender.sandbox.objects import GIB
from extender.sandbox.outcomes import outcomes
from extender.sandbox.process import Process
from tests.support.gates import both_ways
from tests.support.waiting import eventually

WEB = ["web0", "web1", "web2", "web3"]


@pytest.fixture
async def controllers(cluster):
    program = cluster.plane.programs / "kube-controller-manager"
    flags = [f"--kubeconfig={cluster.plane.kubeconfig}", "--secure-port=0", "--leader-elect=false"]
    manager = Process(
        program.name, [program, *flags, "--controllers=statefulset"], cluster.plane.folder
    )
    cluster.plane.processes.append(manager)
    manager.start()
    async with Kubelets(cluster.api, start_delay=0).running():
        yield
    await cluster.api.delete("ControllerRevision")


async def members_run(api, count, revision):
    async def nodes():
        found = {
            pod["metadata"]["name"]: pod["spec"]["nodeName"]
            for pod in await api.items("Pod")
            if is_ready(pod) and pod["metadata"].get("annotations", {}).get("revision") == revision
        }
        return len(found) == count and found

    return await eventually(nodes, f"{count} members of revision {revision}")


def revision(name):
    return {"spec": {"template": {"metadata": {"annotations": {"revision": name}}}}}


async def web_nodes(api):
    return sorted(each.node for name, each in (await outcomes(api)).items() if name in WEB)


@both_ways
@pytest.mark.usefixtures("controllers")
async def test_every_member_gets_its_node_back_and_a_scale_down_frees_one(cluster):
    api, homes = cluster.api, {f"pg-{n}": f"n{n}" for n in range(3)}
    await cluster.add_nodes(3, 100, cpu="2")
    for member, node in homes.items():
        await cluster.storage.add_volume(f"data-{member}", GIB, [node])
    await cluster.start("--startup-quiet=0", "--keep-place-for=10m")
    database = objects.stateful_set("pg", 3, [objects.claim("data", GIB)], cpu="2")
    await api.create(objects.merged(database, revision("1")))
    assert await members_run(api, 3, "1") == homes
    await cluster.create_all(objects.pod(name, cpu="1") for name in WEB)
    await cluster.attempted(WEB)

    for name in "23":
        await api.patch("StatefulSet", "pg", revision(name))
        assert await members_run(api, 3, name) == homes
    assert await web_nodes(api) == [""] * 4

    await api.patch("StatefulSet", "pg", {"spec": {"replicas": 2}})
    await cluster.bound(4)

    async def two_run():
        return await web_nodes(api) == ["", "", "n2", "n2"]

    await eventually(two_run, "two web pods to get the room of pg-2")


async def test_what_frees_up_on_its_node_goes_to_a_waiting_pod(cluster, run):
    api = cluster.api
    await cluster.add_nodes(1, 100, cpu="2")
    await cluster.storage.add_volume("data", GIB, ["n0"])
    await cluster.create_all(objects.pod(name, cpu="1", nodeName="n0") for name in ("one", "two"))
    await cluster.start("--startup-quiet=0", "--keep-place-for=10m")
    await cluster.create_all(objects.pod(name, cpu="1") for name in WEB)
    await api.create(objects.pod("db", "data", cpu="2"))
    await cluster.attempted([*WEB, "db"])

    async def kept_out():
        found = await outcomes(api)
        return all("kept for a pod whose data is there" in found[name].refusal for name in WEB)

    await api.delete("Pod", "one")
    await eventually(kept_out, "the web pods to be told whose the room is")
    waiting = orjson.loads((await run("pending", "-o", "json")).stdout)["pods"]
    causes = {each["pod"].removeprefix("default/"): each["cause"] for each in waiting}
    assert causes == {"db": "cpu", **dict.fromkeys(WEB, "place")}
    await api.delete("Pod", "two")

    async def running():
        return (await outcomes(api))["db"].node

    assert await eventually(running, "db to be bound") == "n0"
    assert await web_nodes(api) == [""] * 4
