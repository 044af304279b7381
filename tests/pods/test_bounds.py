"""The work of a call does not grow with what tenants create. Work is counted in Python calls."""

import gc
import sys

import orjson
import pytest

from extender.engine.plugins import LONGEST_REASON
from extender.pods.cluster import matches
from extender.pods.drivers.hwameistor.claim_annotations import AFFINITY
from extender.pods.framework.plugin import BindError
from extender.sandbox import objects
from extender.sandbox.objects import SELECTED_NODE, merged, offer, policy, target
from tests.support.world import NODES, World

NEAR = "[{name: topology-distance, limit: node}]"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def make_world():
    """Its budget for waiting is spent, as it is behind a crowd."""
    world = World(provider_budget="250ms")
    world.nodes(1000)
    world.add(*map(objects.node, NODES), policy("near", ("topology-distance", "node", "any")))
    world.claim("data", 1)
    world.claim("pair", 1, "mirrored")
    world.context.wait_budget.spend(1)
    return world


async def calls_in(work):
    count = 0

    def profile(_frame, event, _argument):
        nonlocal count
        count += event == "call"

    sys.setprofile(profile)
    try:
        await work
    finally:
        sys.setprofile(None)
    return count


def elsewhere(raw, number):
    return merged(raw, {"metadata": {"namespace": f"tenant{number}"}})


def labelled(kind, name, **labels):
    return objects.new(kind, name, metadata={"labels": labels})


def pinned(name, size, node, storage_class="hdd"):
    annotations = {"annotations": {SELECTED_NODE: node}}
    return merged(objects.claim(name, size, storage_class), {"metadata": annotations})


PROVIDES = {"constraint.ciena.com/provider-x": "enabled"}
AVOIDS = {"podAntiAffinity": {REQUIRED: [{"labelSelector": {"matchLabels": {"app": "db"}}}]}}
CROWDS = {
    "offers for other pods": (lambda n: offer(f"o{n}", ["near"], target(app=f"a{n}")), {}),
    "offers for every pod": (lambda n: offer(f"o{n}", ["near"], target()), {}),
    "policies, and a misspelt one": (
        lambda n: policy(f"near{n}"),
        {"annotations": {"policies": "naer"}},
    ),
    "other tenants' providers": (
        lambda n: elsewhere(labelled("Service", "s", **PROVIDES), n),
        {"annotations": {"rules": "[{name: x}]"}},
    ),
    "providers, and a misspelt one": (
        lambda n: labelled(
            "Service", f"s{n}", **{f"constraint.ciena.com/provider-x{n}": "enabled"}
        ),
        {"annotations": {"rules": "[{name: x}]"}},
    ),
    "pods, and a new selector": (
        lambda n: objects.pod(f"p{n}", nodeName="a"),
        {"annotations": {"rules": NEAR, "peers": "app=db"}},
    ),
    "other tenants' pods, and anti-affinity": (
        lambda n: elsewhere(objects.pod("p", nodeName="a"), n),
        {"claim": "pair", "affinity": AVOIDS},
    ),
    "claims that name a node": (lambda n: pinned(f"c{n}", "4Mi", "a"), {"claim": "data"}),
    "claims that name no real node": (lambda n: pinned(f"c{n}", "1Gi", f"x{n}"), {"claim": "data"}),
}


@pytest.mark.parametrize(("make", "spec"), CROWDS.values(), ids=CROWDS)
async def test_a_call_does_no_more_for_twice_as_many(make, spec):
    world, counts = make_world(), []
    for size in (1200, 2400):
        world.add(*map(make, range(size - 1200, size)))
        world.restart()
        world.context.wait_budget.spend(1)
        shape = dict(spec)
        pod = world.pod(f"pod{size}", *filter(None, [shape.pop("claim", None)]), **shape)
        counts.append(await calls_in(world.pipeline.filter(pod, NODES)))
        if runner := world.context.deferred.runner:
            await runner
    assert counts[1] <= counts[0] * 1.1
    assert len(world.context.index) == len(NODES) + 1


@pytest.mark.parametrize("claims", [(), ("data",), ("pair",), ("unseen",)])
def test_a_decision_leaves_nothing_for_the_collector(claims):
    """It runs rarely, and each decision has arrays as long as the cluster."""
    world = make_world()
    garbage = []
    for _ in ("parses the annotations", "does not"):
        world.judge(*claims, hold=True, annotations={"rules": NEAR, "peers": "app=db"})
        garbage.append(gc.collect())
    assert garbage[1] == 0


async def finish_deferred(world):
    await world.context.deferred.runner
    return await world.woken()


async def test_a_long_scan_parks_the_pod_and_sees_what_changes_meanwhile():
    world = make_world()
    world.add(*(objects.pod(f"p{n}", labels={"app": "db"}, nodeName="a") for n in range(3000)))
    pod = world.pod("web", annotations={"rules": NEAR, "peers": "app=db"})
    assert "still looking for" in (await world.pipeline.filter(pod, NODES)).parked
    for number in range(3000):
        world.delete("Pod", f"p{number}")
    world.pod("moved", labels={"app": "db"}, nodeName="c")
    assert await finish_deferred(world) == ["web"]
    assert (await world.pipeline.filter(pod, NODES)).passed == ["c"]


async def test_long_rules_are_parsed_between_the_verbs():
    world = make_world()
    pod = world.pod("p", annotations={"rules": "- name: topology-distance\n" * 200})
    assert "still reading its annotations" in (await world.pipeline.filter(pod, NODES)).parked
    assert await finish_deferred(world) == ["p"]
    assert (await world.pipeline.filter(pod, NODES)).passed == NODES


async def test_a_large_affinity_is_matched_to_the_nodes_between_the_verbs():
    world = make_world()
    terms = [{"key": f"k{number}", "operator": "DoesNotExist"} for number in range(900)]
    affinity = {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [{"matchExpressions": terms}]}}}
    written = {"annotations": {AFFINITY: orjson.dumps(affinity).decode()}}
    world.patch("PersistentVolumeClaim", "pair", metadata=written)
    pod = world.pod("p", "pair")
    assert "still matching its affinity" in (await world.pipeline.filter(pod, NODES)).parked
    world.add(objects.node("b", labels={"k7": "set"}))
    assert await finish_deferred(world) == ["p"]
    assert world.passing(pod=pod) == ["a", "c"]


def test_a_namespace_s_selectors_are_limited_and_make_way_when_idle(world, monkeypatch):
    monkeypatch.setattr(matches, "MOST_TERMS", 4)

    def annotations(app):
        return {"rules": NEAR, "peers": f"app={app}"}

    assert [world.passing(annotations=annotations(app)) for app in "xyx"] == [NODES] * 3
    assert "selectors of over 4 terms in use" in world.reason(annotations=annotations("z"))
    assert world.passing(pod=world.pod_in("other", annotations=annotations("z"))) == NODES
    world.advance(matches.IN_USE + 1)
    assert world.passing(annotations=annotations("z")) == NODES


@pytest.mark.parametrize(
    ("claims", "labels", "words"),
    [(257, 0, "it has over 256 claims"), (0, 1001, "it has over 1,000 labels")],
)
async def test_a_pod_over_a_limit_is_refused_and_never_bound(world, claims, labels, words):
    names = [f"c{number}" for number in range(max(claims, labels))]
    pod = world.pod("p", *names[:claims], labels=dict.fromkeys(names[:labels], ""))
    assert (await world.pipeline.filter(pod, NODES)).refused["a"] == f"node(s) refused: {words}"
    assert [each.message.endswith(words) for each in world.notices] == [True]
    with pytest.raises(BindError, match=words):
        await world.service.binder.bind(pod.key, pod.uid, "a")


@pytest.mark.parametrize(
    ("raw", "words"),
    [
        (policy("p", *[("a", "", "")] * 1001), "spec.rules has over 1,000 entries"),
        (policy("p", ("a", "", "x" * 8193)), "is over 8,192 characters"),
        (offer("o", [], *[target(a="b", c="d")] * 501), "spec.targets has over 1,000 terms"),
        (labelled("Service", "s", **{f"k{n}": "" for n in range(1001)}), "over 1,000 entries"),
    ],
)
def test_any_other_object_over_a_limit_is_set_aside_and_reported(world, raw, words):
    world.add(raw)
    assert [(each.reason, words in each.message) for each in world.notices] == [
        ("Unreadable", True)
    ]
    assert world.passing() == NODES


def test_a_reason_stays_short_and_keeps_its_cause(world):
    world.nodes()
    names = [f"{number}{'x' * 250}" for number in range(256)]
    for name in names:
        world.claim(name, 1)
    reason = world.reason(*names)
    assert len(reason) <= LONGEST_REASON
    assert reason.endswith("and 250 more: not enough free space in the HDD pool for 256Gi")
