"""Policies after placement, with the real scheduler and workload controllers."""

import asyncio

import grpc
import pytest

from extender.moves.eviction_log import CONFIG_MAP
from extender.sandbox import objects
from extender.sandbox.objects import merged, offer, policy, target
from tests.support import tools
from tests.support.controllers import operated
from tests.support.kubectl import NAME, kubectl
from tests.support.waiting import eventually

ZONES = {"a": "one", "b": "one", "c": "two"}
SAME_ZONE = ("topology-distance", "node", "zone")
LATENCY = ("latency", "5", "10")


class Scene:
    """A namespace in which an offer pairs `api` with `db`."""

    def __init__(self, space, flags):
        self.space, self.api, self.flags = space, space.api, flags

    async def create(self, *raws):
        for raw in raws:
            await self.api.create(merged(raw, {"metadata": {"namespace": self.space.name}}))

    async def pair(self, rule, violation_policy="Evict", grace="0s"):
        terms = {"violationPolicy": violation_policy, "grace": grace, "period": "1s"}
        pairing = offer("o", ["p"], target(app="api"), target(app="db"))
        await self.create(policy("p", rule), merged(pairing, {"spec": terms}))

    async def set_offer(self, **spec):
        await self.api.patch("ConstraintPolicyOffer", "o", {"spec": spec}, self.space.name)

    async def move_db(self, node):
        """It is a bare pod, which nothing may evict."""
        if await self.pods("db"):
            await self.api.delete("Pod", "db", self.space.name)
        await self.create(objects.pod("db", labels={"app": "db"}, nodeName=node))

    async def deploy(self, app, replicas=1, kind="Deployment"):
        spec = objects.stateful_set(app, replicas)["spec"]
        if kind == "Deployment":
            spec = {key: spec[key] for key in ("replicas", "selector", "template")}
        await self.create(objects.new(kind, app, spec=spec))

        async def started():
            pods = await self.pods(app)
            return sum(pod["status"]["phase"] == "Running" for pod in pods) == replicas

        await eventually(started, f"{app} to run")

    async def pods(self, app):
        pods = await self.api.items("Pod", self.space.name)
        return [pod for pod in pods if pod["metadata"]["labels"]["app"] == app]

    async def nodes(self, app):
        """By UID."""
        return {p["metadata"]["uid"]: p["spec"].get("nodeName") for p in await self.pods(app)}

    async def conditions(self, app):
        found = (each for pod in await self.pods(app) for each in pod["status"]["conditions"])
        return [each for each in found if "/violation-" in each["type"]]

    async def events(self, reason):
        return [e for e in await self.api.items("Event", self.space.name) if e["reason"] == reason]

    async def execute(self, *flags):
        return (await self.space.ask("violations", "--execute", *self.flags, *flags)).json


def actions(answer):
    return [each["action"] for each in answer["actions"]]


def why_not(answer, app="api"):
    return next(each["whyNot"] for each in answer["pods"] if f"/{app}" in each["pod"])


@pytest.fixture
async def scenes(cluster, server):
    """Makes a scene. The extender and the command both know the stand-in provider and underlay."""
    await cluster.create_all(objects.zoned_node(*each) for each in ZONES.items())
    start, flags = cluster.start, [f"--provider=latency={server.address}"]
    cluster.start = lambda *more: start(*more, *flags, f"--underlay={server.address}")
    settings = cluster.plane.folder / "underlay.yaml"
    settings.write_text(f"underlay: {server.address}")
    async with operated(cluster) as site:

        async def make(*, underlay=False):
            return Scene(await site.namespace(), [*flags, *[f"--config={settings}"] * underlay])

        yield make
    namespace, name = CONFIG_MAP.split("/")
    kubectl(cluster.plane, "delete", "configmap", "-n", namespace, name, "--ignore-not-found")
    for space in site.spaces:
        await space.delete_all("ConstraintPolicy", "ConstraintPolicyOffer", "PodDisruptionBudget")


async def test_a_peer_s_move_is_noticed_and_cured_once_a_better_node_exists(cluster, scenes, run):
    scene = await scenes()
    await scene.pair(SAME_ZONE, grace="1h")
    await scene.move_db("a")
    await scene.deploy("api", 2)
    before = await scene.nodes("api")
    assert (await run("violations", "-n", scene.space.name)).returncode == 0

    await scene.move_db("c")
    await cluster.metric_reaches('extender_policy_violations{rule="topology-distance"}', 3)

    async def told():
        events = await scene.events("PolicyViolated")
        return len(events) == 3 and len(await scene.conditions("api")) == 2 and events

    assert any("with pod db on c" in each["message"] for each in await eventually(told))
    listed = await run("violations", "-A")
    assert (listed.returncode, "3 pods violate their rules" in listed.stdout) == (1, True)

    recorded = await scene.conditions("api")
    await cluster.restart_extender()
    await cluster.metric_reaches("extender_policy_violations", 3)
    assert "its grace ends in" in why_not(await scene.execute())
    assert await scene.conditions("api") == recorded

    await scene.set_offer(grace="1s")
    await cluster.api.patch("Node", "c", {"spec": {"unschedulable": True}})
    assert why_not(await scene.execute()) == "its replacement would have no better node"
    await cluster.api.patch("Node", "c", {"spec": {"unschedulable": False}})

    healthy = {"currentHealthy": 2, "desiredHealthy": 2, "expectedPods": 3, "disruptionsAllowed": 0}
    status = {"status": {"observedGeneration": 1, **healthy}}
    await scene.create(objects.budget("api", minAvailable=2) | status)
    assert "disruption budget" in why_not(await scene.execute())
    await scene.space.delete_all("PodDisruptionBudget")
    assert await scene.nodes("api") == before

    answer = await scene.execute("--max-evictions=1")
    assert (actions(answer), why_not(answer)) == (["evict"], "this run has reached --max-evictions")
    answer = await scene.execute()
    assert (actions(answer), answer["pods"]) == (["evict"], [])
    assert list((await scene.nodes("api")).values()) == ["c", "c"]
    assert actions(await scene.execute()) == []
    assert len(await scene.events("PolicyEviction")) == 2
    await cluster.metric_reaches("extender_policy_violations", 0)

    async def cleared():
        return not await scene.conditions("db")

    await eventually(cleared, "the peer's condition to be removed")


async def test_peers_neither_swap_places_nor_are_evicted_in_vain_twice(scenes, server):
    scene = await scenes()
    for app, node in (("api", "a"), ("db", "c")):
        server.costs["latency"] = {node: 1}
        if app == "api":
            await scene.pair(LATENCY)
        await scene.deploy(app, kind="StatefulSet")
    db = await scene.nodes("db")

    # The provider promises a better node each time, and is never satisfied.
    server.compliance, server.costs["latency"] = lambda _: "Violation", {"b": 1}
    assert actions(await scene.execute()) == ["evict"]
    api = await scene.nodes("api")
    assert list(api.values()) == ["b"]
    server.costs["latency"] = {"a": 1}
    for _ in range(2):
        answer = await scene.execute()
        assert all("did not help" in why_not(answer, app) for app in ("api", "db"))
    assert (await scene.nodes("api"), await scene.nodes("db")) == (api, db)

    # A new rule is a new situation. One move cures both, even with two runs at once.
    rules = policy("p", SAME_ZONE)["spec"]
    await scene.api.patch("ConstraintPolicy", "p", {"spec": rules}, scene.space.name)
    for outcome in await asyncio.gather(scene.execute(), scene.execute(), return_exceptions=True):
        assert isinstance(outcome, dict) or "is moving pods or volumes" in str(outcome)
    assert ((await scene.execute())["pods"], len(await scene.events("PolicyEviction"))) == ([], 2)
    assert (list((await scene.nodes("api")).values()), await scene.nodes("db")) == (["c"], db)


async def test_the_underlay_is_asked_first_and_its_path_goes_with_the_pod(cluster, scenes, server):
    scene = await scenes(underlay=True)
    server.costs["latency"] = {"a": 1}
    await scene.pair(LATENCY, "Mediate")
    await scene.move_db("c")
    await scene.deploy("api")
    before = await scene.nodes("api")
    server.costs["latency"] = {"b": 1}

    server.failing["Evaluate"] = grpc.StatusCode.UNAVAILABLE
    answer = await scene.execute()
    assert (answer["pods"], len(answer["unknown"])) == ([], 2)
    server.failing, server.compliance = {"Mitigate": grpc.StatusCode.ABORTED}, lambda _: "Violation"
    await cluster.metric_reaches('extender_policy_violations{rule="latency"}', 2)
    assert "could not mitigate (ABORTED" in why_not(await scene.execute())

    server.failing.clear()
    server.calls.clear()
    assert actions(await scene.execute()) == ["mitigate"]

    async def waited_out():
        return "did not help, and Mediate never evicts" in why_not(await scene.execute())

    await eventually(waited_out, "the mitigation's time to pass")
    (request,) = server.requests("Mitigate")
    assert (request.src.name, request.peer.name, len(request.rules)) == ("a", "c", 1)
    assert (await scene.nodes("api"), server.allocated) == (before, {"repair1"})

    await scene.set_offer(violationPolicy="Evict")
    server.compliance = lambda request: "Compliant" if server.requests("Release") else "Violation"
    assert actions(await scene.execute())[0] == "evict"
    await eventually(lambda: not server.allocated, "the path to be released")
    assert list((await scene.nodes("api")).values()) == ["b"]


async def test_the_cron_job_cures_with_its_own_account(cluster, scenes, run):
    plane, flags = cluster.plane, ["-n", NAME, "--set=violations.enabled=true"]
    only = "--show-only=templates/violations.yaml"
    rendered = await asyncio.to_thread(tools.helm, "template", "x", tools.CHART, only, *flags)
    (job,) = (each for each in tools.documents(rendered) if each["kind"] == "CronJob")
    template = job["spec"]["jobTemplate"]["spec"]["template"]
    settings = plane.folder / "cron-job.yaml"
    settings.write_text(*template["metadata"]["annotations"].values())
    args = template["spec"]["containers"][0]["args"]
    args = [each.replace("/etc/extender/settings.yaml", str(settings)) for each in args]
    account = template["spec"]["serviceAccountName"]

    def may(who, *words):
        user = f"--as=system:serviceaccount:{NAME}:{who}"
        return run("auth", "can-i", user, *words, command=["kubectl"])

    scene = await scenes()
    await scene.pair(SAME_ZONE)
    await scene.move_db("a")
    await scene.deploy("api")
    await scene.move_db("c")
    kubectl(plane, "apply", "-f", "-", stdin=rendered)
    try:
        token = kubectl(plane, "create", "token", account, "-n", NAME).strip()
        kubeconfig = plane.write_kubeconfig(plane.folder / "cron-job", token=token)
        done = await run(*args, f"--kubeconfig={kubeconfig}")
        assert (done.returncode, done.stderr) == (0, "")
        assert list((await scene.nodes("api")).values()) == ["c"]
        assert await scene.events("PolicyEviction")
        assert (await may(account, "delete", "pods")).stdout == "no\n"
        assert (await may(NAME, "create", "pods", "--subresource=eviction")).stdout == "no\n"
    finally:
        kubectl(plane, "delete", "-f", "-", stdin=rendered)
