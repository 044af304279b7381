import asyncio

import grpc
import pytest

from extender.kube.resources import CONFIG_MAPS
from extender.pods.policies.underlay.pending_releases import CONFIG_MAP
from extender.sandbox import objects
from extender.sandbox.objects import merged, offer, policy, target
from extender.sandbox.outcomes import outcome_of, placed
from tests.support.waiting import eventually

FINALIZER = "constraint.ciena.com/remove-underlay_"
TRUSTING = "--trust-underlay-finalizers=true"
LONG_ID = "urn:path/" + "x" * 300
WEB = objects.pod("web", labels={"app": "web"}, schedulerName="constraint-policy-scheduler")


@pytest.fixture
async def start(cluster, server):
    """No node meets the offer, so a pod needs a path."""
    await cluster.add_nodes(3, 1)
    await cluster.api.create(
        policy("fast", ("latency", "1", "2")), offer("o", ["fast"], target(app="web"))
    )

    async def start(*flags, **options):
        await cluster.start(
            f"--provider=latency={server.address}",
            f"--underlay={server.address}",
            *flags,
            **options,
        )

    yield start
    for pod in await cluster.api.items("Pod"):
        await cluster.api.patch("Pod", pod["metadata"]["name"], {"metadata": {"finalizers": None}})


async def finalizers(api, name="web"):
    return (await api.get("Pod", name))["metadata"].get("finalizers", [])


async def no_pods_left(api):
    async def none():
        return not await api.items("Pod")

    await eventually(none, "the pods to go")


def ids(server, method):
    return [request.id for request in server.requests(method)]


@pytest.mark.parametrize("path", ["p" * 47, LONG_ID], ids=["short id", "long id"])
@pytest.mark.parametrize("restart", [False, True], ids=["running", "down at deletion"])
async def test_a_path_is_allocated_at_bind_and_released_at_deletion(
    cluster, server, start, path, restart
):
    server.offer_path(path, "n1", cost=1)
    server.offer_path("dearer", "n2", cost=5)
    await start()
    await cluster.api.create(WEB)
    assert await placed(cluster.api, "web") == "n1"
    assert ids(server, "Allocate") == [path]
    (finalizer,) = await finalizers(cluster.api)
    assert finalizer == FINALIZER + path or path == LONG_ID

    if restart:
        cluster.extender.kill()
    await cluster.api.delete("Pod", "web")
    if restart:
        assert server.allocated == {path}
        await cluster.extender.launch()
    await no_pods_left(cluster.api)
    assert (ids(server, "Release"), server.allocated) == ([path], set())


async def test_the_finalizer_stays_until_the_release_succeeds(cluster, server, start):
    """With the descheduler's prefix too, and leaving other finalizers alone."""
    recorded = [f"{FINALIZER}one", "constraint.ciena.io/remove-underlay_two_2", "example.com/keep"]
    await cluster.api.create(
        merged(objects.pod("web", nodeName="n0"), {"metadata": {"finalizers": recorded}})
    )
    server.allocated = {"one", "two_2"}
    server.failing["Release"] = grpc.StatusCode.UNAVAILABLE
    await start(TRUSTING, scheduler=False)
    await cluster.api.delete("Pod", "web")
    await cluster.event("UnderlayReleaseFailed")
    assert await finalizers(cluster.api) == recorded
    server.failing.clear()

    async def only_theirs():
        return await finalizers(cluster.api) == ["example.com/keep"]

    await eventually(only_theirs)
    assert server.allocated == set()


async def test_a_path_that_another_pod_has_too_is_released_with_the_last(cluster, server, start):
    for name in ("one", "two"):
        recorded = {"metadata": {"finalizers": [f"{FINALIZER}shared"]}}
        await cluster.api.create(merged(objects.pod(name, nodeName="n0"), recorded))
    await start(TRUSTING, scheduler=False)
    await cluster.api.delete("Pod", "one")

    async def one_left():
        return len(await cluster.api.items("Pod")) == 1

    await eventually(one_left)
    assert ids(server, "Release") == []
    await cluster.api.delete("Pod", "two")
    await no_pods_left(cluster.api)
    assert ids(server, "Release") == ["shared"]


async def test_a_failed_allocation_fails_the_bind_and_releases_nothing(cluster, server, start):
    server.offer_path("taken", "n1")
    server.failing["Allocate"] = grpc.StatusCode.ALREADY_EXISTS
    await start()
    await cluster.api.create(WEB)

    async def error():
        return outcome_of(await cluster.api.get("Pod", "web")).error

    assert "cannot allocate underlay path taken: ALREADY_EXISTS" in await eventually(error)
    server.failing.clear()
    assert await placed(cluster.api, "web") == "n1"
    assert (server.allocated, ids(server, "Release")) == ({"taken"}, [])


async def filtered(cluster, pod):
    """Passes the pod through filter by hand, and returns a function that binds it."""
    created = await cluster.api.create(pod)

    async def passes():
        return (await cluster.post("filter", Pod=created, NodeNames=["n1"]))["NodeNames"]

    async def bind():
        uid = created["metadata"]["uid"]
        call = {"PodName": "web", "PodNamespace": "default", "PodUID": uid, "Node": "n1"}
        return (await cluster.post("bind", **call))["Error"]

    await eventually(passes)
    return bind


async def test_a_failed_binding_undoes_the_allocation(cluster, server, start):
    server.offer_path("path", "n1")
    await start(scheduler=False)
    bind = await filtered(cluster, merged(WEB, {"spec": {"schedulingGates": [{"name": "closed"}]}}))
    assert "schedulingGates" in await bind()
    assert (ids(server, "Allocate"), server.allocated) == (["path"], set())
    assert await finalizers(cluster.api) == []


async def test_each_offer_gets_its_path_once_however_often_bind_is_sent(cluster, server, start):
    await cluster.api.create(offer("second", ["fast"], target(app="web")))
    server.on_discover = lambda: server.offer_path(
        f"path{len(server.paths)}", "n1", 9 - len(server.paths)
    )
    await start(scheduler=False)
    bind = await filtered(cluster, WEB)
    assert await asyncio.gather(bind(), bind(), bind()) == [""] * 3
    assert sorted(ids(server, "Allocate")) == ["path0", "path1"]
    assert (len(await finalizers(cluster.api)), ids(server, "Release")) == (2, [])


async def test_a_crash_in_the_middle_of_a_bind_leaks_nothing(cluster, server, start):
    server.offer_path("path", "n1")
    await start(scheduler=False)
    bind = await filtered(cluster, WEB)
    server.answering.clear()
    binding = asyncio.create_task(bind())
    await eventually(lambda: ids(server, "Allocate"))
    cluster.extender.kill()
    await asyncio.gather(binding, return_exceptions=True)
    server.allocated.add("path")
    server.answering.set()
    await cluster.extender.launch()
    await eventually(lambda: ids(server, "Release") and not server.allocated)


def thief(name, path, **spec):
    recorded = {"metadata": {"finalizers": [f"{FINALIZER}{path}"]}}
    return merged(objects.pod(name, **{"schedulerName": "nobody", **spec}), recorded)


async def gone(api, name):
    async def unlisted():
        return name not in {pod["metadata"]["name"] for pod in await api.items("Pod")}

    await eventually(unlisted, f"pod {name} to go")


async def test_a_finalizer_written_during_a_restart_releases_and_keeps_nothing(
    cluster, server, start
):
    api = cluster.api
    server.offer_path("path", "n1")
    server.allocated.add("unrecorded")
    await start()
    await api.create(WEB)
    await placed(api, "web")
    cluster.extender.kill()
    await api.create(
        thief("unbound", "unrecorded", schedulerName="hwameistor-scheduler"),
        thief("releases", "unrecorded", nodeName="n0"),
        thief("keeps", "path", nodeName="n0"),
    )
    await cluster.extender.launch()
    for name in ("unbound", "releases", "web"):
        await api.delete("Pod", name)
        await gone(api, name)
    await cluster.event("UnderlayPathNotOwned")
    assert (ids(server, "Release"), server.allocated) == (["path"], {"unrecorded"})


async def test_a_release_outlasts_its_pod_and_a_restart(cluster, server, start):
    """The finalizer is removed by hand, so the pod goes without the 30 s that it would be kept."""
    api, saved = cluster.api, CONFIG_MAPS.path(CONFIG_MAP)
    server.offer_path(LONG_ID, "n1")
    await start()
    await api.create(WEB)
    await placed(api, "web")
    server.failing["Release"] = grpc.StatusCode.UNAVAILABLE
    await api.patch("Pod", "web", {"metadata": {"finalizers": None, "annotations": None}})
    await api.delete("Pod", "web")
    assert "restarts first" not in (await cluster.event("UnderlayReleasePostponed"))["message"]
    cluster.extender.kill()
    assert len((await api.call("GET", saved))["data"]) == 1
    server.failing.clear()
    await cluster.extender.launch()

    async def nothing_saved():
        return not (await api.call("GET", saved)).get("data")

    await eventually(nothing_saved)
    assert server.allocated == set()
