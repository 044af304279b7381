"""What the model, explain, fit and drain say, against what the real kube-scheduler then does."""

import os
from random import Random

import orjson
import pytest
from aiohttp import web

from extender.kube.fields import Fields
from extender.pods.cluster.pod import read_pod
from extender.sandbox import objects
from extender.sandbox.migrations import Migrator, migration
from extender.sandbox.objects import merged
from extender.sandbox.outcomes import outcome_of, outcomes
from tests.support import random_clusters as draw
from tests.support import random_releases as releases
from tests.support.controllers import operated
from tests.support.kubectl import kubectl
from tests.support.marks import slow
from tests.support.model import feasible_nodes, work_in
from tests.support.waiting import eventually
from tests.support.world import World

CLUSTERS = [0, *slow(*range(1, int(os.environ.get("AGREEMENT_CLUSTERS", 3))))]
# kube-scheduler says these while its caches catch up, and we while we park a pod.
PASSING_WORDS = ("not found", " yet", "no nodes available", "unbound immediate")


class Referee:
    """A second extender. It notes the nodes that it is offered, and can break ties."""

    def __init__(self):
        self.offered, self.favourites = {}, {}

    async def start(self, aiohttp_server):
        app = web.Application()
        app.add_routes([web.post("/refuse", self._refuse), web.post("/favour", self._favour)])
        url = str((await aiohttp_server(app)).make_url(""))
        return {"urlPrefix": url, "nodeCacheCapable": True}

    async def _refuse(self, request):
        call = await request.json()
        self.offered[call["Pod"]["metadata"]["name"]] = set(call["NodeNames"])
        return web.json_response({"NodeNames": []})

    async def _favour(self, request):
        favourite = self.favourites.get((await request.json())["Pod"]["metadata"]["name"])
        return web.json_response([{"Host": favourite, "Score": 10}] * bool(favourite))


async def said(run, *arguments, about=()):
    stdin = "".join(orjson.dumps(each).decode() for each in about)
    result = await run(*arguments, "-o", "json", stdin=stdin)
    assert not result.stderr.startswith(("extender:", "Traceback")), result.stderr
    return {
        each["pod"].removeprefix("default/"): each for each in orjson.loads(result.stdout)["pods"]
    }


async def tried(cluster, pod, *claims):
    """Where the scheduler binds it. A pod that is refused is taken away again."""
    api, name = cluster.api, pod["metadata"]["name"]
    await api.create(*claims, pod)

    async def final():
        outcome = outcome_of(await api.get("Pod", name))
        refused = outcome.refusal and not any(words in outcome.refusal for words in PASSING_WORDS)
        return outcome if outcome.node or refused else None

    outcome = await eventually(final, f"a decision on {name}")
    if not outcome.node:
        await api.delete("Pod", name)
        for claim in claims:
            await api.delete("PersistentVolumeClaim", claim["metadata"]["name"])
    return outcome


@pytest.mark.parametrize("number", CLUSTERS)
async def test_explain_passes_exactly_the_nodes_that_kube_scheduler_s_filters_do(
    cluster, run, aiohttp_server, number
):
    random, referee = Random(number), Referee()
    nodes = await draw.populate(random, cluster, 7)
    zoned = {"key": draw.ZONE, "operator": "In", "values": ["x"]}
    affinity = {"required": {"nodeSelectorTerms": [{"matchExpressions": [zoned]}]}}
    volume = objects.persistent_volume("zoned", 1, "", "elsewhere.example")
    await cluster.api.create(
        merged(volume, {"spec": {"nodeAffinity": affinity}}),
        objects.bound_claim("zoned", 1, "zoned", ""),
    )
    traits = draw.OF_THE_NODE + draw.OF_THE_NEIGHBOURS * 2
    pods = [draw.pod(random, f"p{at}", *random.sample(traits, at % 4)) for at in range(200)]
    pods[::10] = [draw.mounting(each, "zoned") for each in pods[::10]]
    # With no replicas, each is judged alone. Nor does the referee let any be bound.
    explained = await said(run, "explain", "-f-", about=[draw.stateful_set(p, 0) for p in pods])
    await cluster.create_all(pods)
    refusing = {**await referee.start(aiohttp_server), "filterVerb": "refuse"}
    cluster.plane.start_scheduler("", lambda config: config.update(extenders=[refusing]))

    async def all_tried():
        return all(each.node or each.refusal for each in (await outcomes(cluster.api)).values())

    await eventually(all_tried)
    disagreements, rules = [], set()
    for pod in pods:
        name = pod["metadata"]["name"]
        answer, real = explained[f"{name}-0"], referee.offered.get(name, set())
        rules |= {verdict["rule"] for verdict in answer["verdicts"]}
        ours = {n["name"] for each in answer["verdicts"] if each["passes"] for n in each["nodes"]}
        if (ours, answer["canRun"]) != (real, bool(real)):
            disagreements.append(f"{name}: we pass {ours} of {nodes}, and it {real}: {pod}")
    assert not disagreements, "\n".join(disagreements)
    assert {"", "node-affinity", "pod-affinity", "spread", "cpu"} <= rules


@pytest.mark.parametrize("number", CLUSTERS)
async def test_kube_scheduler_picks_a_node_with_the_model_s_highest_score(cluster, number):
    random, api, world = Random(number), cluster.api, World()
    await draw.populate(random, cluster, 9)
    # Its pods are spread by default, unless they have constraints of their own.
    members = draw.stateful_set(draw.pod(random, "members", app="member"), 0)
    await api.create(merged(members, {"spec": {"selector": {"matchLabels": {"app": "member"}}}}))
    uid = (await api.get("StatefulSet", "members"))["metadata"]["uid"]
    owner = {"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "members", "uid": uid}
    cluster.plane.start_scheduler("", lambda config: config.update(extenders=[]))
    for kind in ("Node", "Pod"):
        for each in await api.items(kind):
            world.add({"kind": kind, **each})
    traits = [*draw.PREFERENCES, draw.tolerating, draw.selecting, draw.following]
    disagreements, real_choices, index = [], 0, world.context.index
    for at in range(60):
        app = random.choice(["member", None])
        pod = draw.pod(random, f"p{at}", *random.sample(traits, at % 4), app=app)
        requests = {"cpu": random.choice(["50m", "300m"]), "memory": random.choice(["64Mi", "1Gi"])}
        # Before 1.33 it scores a pod that has no requests for balance too, and the model does not.
        asks = at % 5 or cluster.plane.version < (1, 33)
        pod["spec"]["containers"][0]["resources"] = {"requests": requests} if asks else {}
        pod["metadata"]["ownerReferences"] = [{**owner, "controller": True}] * bool(app)
        record = read_pod(Fields(pod))
        if not (nodes := feasible_nodes(world, record)):
            continue
        points = world.context.model.scores(record, index.only(nodes), work_in(world))
        scores = {name: int(points[index.find(name)]) for name in nodes}
        chosen = (await tried(cluster, pod)).node
        if scores.get(chosen) != max(scores.values()):
            disagreements.append(f"it chose {chosen!r}, and we scored {scores}: {pod}")
        real_choices += len(set(scores.values())) > 1
        world.add(merged(pod, {"spec": {"nodeName": chosen}}))
    assert not disagreements, "\n".join(disagreements)
    assert real_choices >= 30


@pytest.mark.parametrize("number", CLUSTERS)
async def test_releases_do_what_fit_says_and_pending_knows_why(cluster, number):
    random, disagreements, verdicts, causes = Random(number), [], set(), set()

    async def applied(space, release, version):
        """The pods that run, and whether that is all of them."""
        answer = await space.fit(*release)
        pods = answer.json["pods"]
        sure = sum(bool(each["node"]) and not each["atRisk"] for each in pods)
        running = await space.apply(*release, version=version, expected=sure)
        verdicts.add(answer.status)
        problems = [f"{each}: {answer.text}" for each in releases.against_fit(pods, running)]
        problems += await releases.against_pending(space, causes)
        disagreements.extend(f"{each} of {release}" for each in problems)
        return running, answer.status != 1 and len(running) == len(pods)

    async with operated(cluster) as site, releases.FolderProvisioner(cluster.api).running():
        await releases.furnish(random, site)
        for at in range(3):
            space = await site.namespace()
            await cluster.api.create(*releases.policies(random, space.name))
            await space.quotas_counted()
            release = [releases.workload(random, f"w{n}") for n in range(random.randint(1, 2))]
            running, complete = await applied(space, release, "1")
            if at and running:
                await releases.mishap(random, space, running)
                problems = await releases.against_pending(space, causes)
                disagreements += [f"after a mishap, {each} of {release}" for each in problems]
            if complete:
                await applied(space, [releases.upgraded(random, each) for each in release], "2")
            await space.freeze()
    print("fit's statuses:", verdicts, "pending's causes:", causes)
    assert not disagreements, "\n".join(disagreements)
    assert 1 in verdicts or causes, "every pod ran, so no refusal was compared"
    assert cluster.storage.overfills == []


@pytest.mark.parametrize("number", CLUSTERS)
async def test_a_real_drain_does_what_drain_says(cluster, run, aiohttp_server, number):
    random, referee, pods = Random(number), Referee(), {}
    drained, *others = await draw.populate(random, cluster, 5)
    await cluster.api.patch("Node", drained, {"spec": {"unschedulable": False}})
    for at in range(8):
        traits = random.sample([*draw.OF_THE_NODE[1:], draw.avoiding], random.randint(0, 1))
        name = f"on-{at}"
        pod = draw.pod(random, name, *traits)
        if at % 2:
            homes = [drained, *random.sample(others, at // 2 % 2)]
            await cluster.storage.add_volume(name, 2**30, homes)
            pod = draw.mounting(pod, name)
        await cluster.api.create(merged(pod, {"spec": {"nodeName": drained}}))
    for pod in await cluster.api.items("Pod"):
        metadata = {key: pod["metadata"][key] for key in ("name", "labels")}
        spec = merged(pod["spec"], {"nodeName": None})
        pods[metadata["name"]] = objects.new("Pod", "", metadata=metadata, spec=spec)
    plan = orjson.loads((await run("drain", drained, "-o", "json")).stdout)
    results = {each["pod"].removeprefix("default/"): each for each in plan["pods"]}

    # Which of several nodes a pod gets is chance, and decides what is left for the next.
    referee.favourites = {name: result["node"] for name, result in results.items()}
    favouring = {**await referee.start(aiohttp_server), "prioritizeVerb": "favour", "weight": 100}
    kubectl(cluster.plane, "cordon", drained, strict=False)
    await cluster.start("--startup-quiet=0", adjust=lambda c: c["extenders"].append(favouring))
    disagreements = []

    async def replace(name):
        """As its controller would make it again."""
        await cluster.api.delete("Pod", name)
        outcome = await tried(cluster, pods[name])
        if outcome.node != (results[name]["node"] or ""):
            disagreements.append(f"{name}: {outcome}; we said {results[name]}")

    async def no_migration():
        return not await cluster.api.items("LocalVolumeMigrate")

    async with Migrator(cluster.api, cluster.storage).running():
        for step in (each for each in plan["steps"] if each["pods"]):
            for claim in step["claims"] if step["action"] == "migrate" else ():
                volume = claim.replace("default/", "volume-")
                forbid = {"annotations": {"hwameistor.io/replica-affinity": "forbid"}}
                move = migration(volume, volume, drained, step["to"])
                await cluster.api.create(merged(move, {"metadata": forbid}))
                await eventually(no_migration)
            await replace(step["pods"][0].removeprefix("default/"))
    for name in (name for name, result in results.items() if result["outcome"] == "nowhere"):
        await replace(name)
        if not disagreements:  # In the plan it stays, and can be in another's way.
            await cluster.api.create(merged(pods[name], {"spec": {"nodeName": drained}}))
    assert not disagreements, "\n".join(disagreements)
    assert len({result["outcome"] for result in results.values()}) > 1
