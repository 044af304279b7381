"""An object that becomes unreadable, or goes over a limit, lifts no constraint."""

import pytest

from extender.sandbox import objects
from extender.sandbox.objects import merged, offer, policy, target

WEB = {"app": "web"}
NODES = ["a", "b", "c", "d"]
MANY_LABELS = {f"label-{number}": "" for number in range(1001)}
MANY_VALUES = {"key": "k", "operator": "NotIn", "values": list(map(str, range(10_001)))}
PEERS = target(app="db")


@pytest.fixture
def world(world):
    world.add(
        policy("near", ("topology-distance", "node", "zone")),
        offer("o", ["near"], target(**WEB), PEERS),
        objects.pod("db", labels={"app": "db"}, nodeName="a"),
    )
    assert world.passing(labels=WEB, nodes=NODES) == ["a", "b"]
    return world


def selecting(**selector):
    return {"targets": [{"kind": "Pod", "labelSelector": selector}, PEERS]}


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(
    ("spec", "covers_all"),
    [
        ({"policies": ["near"] * 1001}, False),
        ({"policies": "near"}, False),
        ({"targets": [target(**WEB, tier="front")] * 501}, False),
        (selecting(matchLabels=WEB, matchExpressions=[MANY_VALUES]), False),
        (selecting(matchExpressions=[MANY_VALUES]), True),
        (selecting(matchLabels=MANY_LABELS), True),
        (selecting(matchLabels={"app": 1}), True),
        ({"targets": [target(**WEB)] * 1001}, True),
        ({"targets": "web"}, True),
    ],
)
def test_the_pods_that_an_unreadable_offer_may_cover_wait(world, spec, covers_all, restart):
    world.patch("ConstraintPolicyOffer", "o", spec=spec)
    if restart:
        world.restart()
    assert "ConstraintPolicyOffer default/o cannot be read: spec." in world.reason(labels=WEB)
    assert world.passing(nodes=NODES) == ([] if covers_all else NODES)
    assert world.passing(pod=world.pod_in("other", labels=WEB), nodes=NODES) == NODES


@pytest.mark.parametrize("mend", ["edit", "delete"])
async def test_mending_the_offer_wakes_them(world, mend):
    world.patch("ConstraintPolicyOffer", "o", spec={"policies": ["near"] * 1001})
    pod = world.pod("web", labels=WEB)
    assert not (await world.pipeline.filter(pod, NODES)).passed
    assert not await world.pipeline.preempt(pod, NODES)
    if mend == "edit":
        world.patch("ConstraintPolicyOffer", "o", spec={"policies": []})
    else:
        world.delete("ConstraintPolicyOffer", "o")
    assert await world.woken() == ["web"]


def test_an_unreadable_policy_holds_its_pods(world):
    world.patch("ConstraintPolicy", "near", spec={"rules": [{"name": "x"}] * 1001})
    assert "ConstraintPolicy default/near cannot be read" in world.reason(labels=WEB)


@pytest.mark.parametrize("labels", [MANY_LABELS, {"app": 1}], ids=["over the limit", "malformed"])
@pytest.mark.parametrize("kind", ["Pod", "Endpoints"])
async def test_a_peer_whose_labels_cannot_be_read_is_not_overlooked(world, kind, labels):
    peer = world.get("Pod", "db")
    if kind == "Endpoints":
        peer = objects.new("Endpoints", "a", metadata={"labels": {"app": "db"}})
        world.add(offer("o", ["near"], target(**WEB), target("Endpoint", app="db")))
    world.add(merged(peer, {"metadata": {"labels": labels}}))
    refused = (await world.pipeline.filter(world.pod("web", labels=WEB), NODES)).refused
    assert all("may be a peer, and cannot be read" in refused[node] for node in NODES)
    assert world.passing(nodes=NODES) == NODES
    world.add(peer)
    assert await world.woken() == ["web"]
    assert world.passing(labels=WEB, nodes=NODES) == ["a", "b"]


def test_a_waiting_pod_over_a_limit_is_nobody_s_peer(world):
    world.add(objects.pod("big", labels=MANY_LABELS))
    assert world.passing(labels=WEB, nodes=NODES) == ["a", "b"]


def test_a_provider_whose_service_has_too_many_labels_is_still_asked(world):
    labels = {**MANY_LABELS, "constraint.ciena.com/provider-latency": "enabled"}
    world.add(objects.new("Service", "provider", metadata={"labels": labels}))
    assert world.cost_sources.directory.provider("latency", "default").startswith(
        "provider.default."
    )
