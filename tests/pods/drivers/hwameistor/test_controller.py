"""Replica candidates as the storage controller counts them, and the annotations that it reads."""

import orjson
import pytest

from extender.pods.drivers.hwameistor.claim_annotations import AFFINITY, CHOSEN, SKIP, TOLERATIONS
from extender.sandbox import objects
from extender.sandbox.candidates import acceptable_nodes
from extender.sandbox.objects import merged
from tests.support.wishes import HOSTNAME, REQUIRED, TAINT
from tests.support.world import NODES

TOLERANT = [{**TAINT, "operator": "Equal"}]


@pytest.fixture
def world(world):
    world.nodes(20, ["a", "b"])
    world.add(objects.node("a", labels={"zone": "x", "rank": "5", "tier": "db"}))
    world.add(objects.node("b", labels={"zone": "y", "rank": "5"}))
    world.claim("pair", 1, "mirrored")
    return world


async def written(world):
    return {
        name: {key: orjson.loads(text) for key, text in changes.items()}
        for name, changes in (await world.written()).items()
    }


def terms(*lists, kind="matchExpressions"):
    keys = ("key", "operator", "values")
    listed = [{kind: [dict(zip(keys, each, strict=False))]} for each in lists]
    return {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": listed}}}}


def beside(kind, app):
    term = {"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": "region"}
    return {"affinity": {kind: {REQUIRED: [term]}}}


def tolerating(**changes):
    return {"tolerations": [merged(TOLERANT[0], changes)]}


CASES = {
    "no wishes": ({}, None, True),
    "an untolerated taint": ({}, TAINT, False),
    "a taint that only discourages": ({}, {**TAINT, "effect": "PreferNoSchedule"}, True),
    "Equal": (tolerating(), TAINT, True),
    "Equal to another value": (tolerating(value="web"), TAINT, False),
    "Exists": (tolerating(operator="Exists", value=None), TAINT, True),
    "fault: no operator": (tolerating(operator=None), TAINT, False),
    "fault: no effect": (tolerating(effect=None), TAINT, False),
    "fault: no key": (tolerating(key=None, value=None, operator="Exists"), TAINT, False),
    "In": (terms(("zone", "In", ["x", "y"])), None, True),
    "In, for one node": (terms(("zone", "In", ["x"])), None, False),
    "NotIn": (terms(("zone", "NotIn", ["z"])), None, True),
    "Exists and DoesNotExist": (terms(("zone", "Exists"), ("gpu", "DoesNotExist")), None, True),
    "fault: terms are ANDed": (terms(("zone", "In", ["x", "y"]), ("tier", "Exists")), None, False),
    "fault: NotIn on an absent label": (terms(("tier", "NotIn", ["web"])), None, False),
    "fault: Gt": (terms(("rank", "Gt", ["1"])), None, False),
    "fault: matchFields": (
        terms(("metadata.name", "NotIn", ["z"]), kind="matchFields"),
        None,
        False,
    ),
    "fault: nodeSelector is ignored": ({"nodeSelector": {"zone": "x"}}, None, True),
    "pod affinity met on both": (beside("podAffinity", "everywhere"), None, True),
    "fault: pod affinity ignores topologyKey": (beside("podAffinity", "on-a"), None, False),
    "anti-affinity met on both": (beside("podAntiAffinity", "nowhere"), None, True),
    "fault: anti-affinity crosses namespaces": (beside("podAntiAffinity", "foreign"), None, False),
}


CURED_BY_OUR_CHOICE = [
    "fault: terms are ANDed",
    "fault: NotIn on an absent label",
    "fault: Gt",
    "fault: matchFields",
]


@pytest.mark.parametrize("confined", [False, True])
@pytest.mark.parametrize("name", CASES)
async def test_a_peer_counts_if_the_controller_would_take_it(world, name, confined):
    spec, taint, accepted = CASES[name]
    passes = accepted or (confined and name in CURED_BY_OUR_CHOICE)
    if not confined:
        world.patch("Node", "a", metadata={"labels": {HOSTNAME: None}})
    world.patch("Node", "b", spec={"taints": [taint] if taint else []})
    world.patch("Node", "a", spec={})
    for other, app, node in [
        ("p1", "everywhere", "a"),
        ("p2", "everywhere", "b"),
        ("p3", "on-a", "a"),
    ]:
        world.pod(other, labels={"app": app}, nodeName=node)
    foreign = objects.pod("p4", labels={"app": "foreign"}, nodeName="b")
    world.add(merged(foreign, {"metadata": {"namespace": "other"}}))
    pod = world.pod("p", "pair", **spec)
    await world.pipeline.filter(pod, ["a"])
    await world.written()
    result = await world.pipeline.filter(pod, ["a"])
    assert bool(result.passed) is passes
    assert (CHOSEN in world.annotations("pair")) is (passes and confined)

    class Api:
        async def items(self, kind):
            return [raw for raw in world.client.objects.values() if raw["kind"] == kind]

    given = {AFFINITY: spec.get("affinity", {}), TOLERATIONS: spec.get("tolerations", [])}
    claim = {
        "metadata": {"annotations": {key: orjson.dumps(value) for key, value in given.items()}}
    }
    assert (await acceptable_nodes(Api(), claim) == {"a", "b"}) is accepted, "the stand-in agrees"

    if not passes:
        assert f"annotate the claim {SKIP}=true" in result.refused["a"]
        world.annotate("pair", {SKIP: "true"})
        assert await world.woken() == ["p"]


def test_it_binds_the_selected_node_too_and_every_claim_but_only_replicated_ones(world):
    world.node("c")
    world.add(objects.node("c"))
    world.patch("Node", "a", spec={"taints": [TAINT]})
    world.claim("single", 1)
    world.claim("skipping", 1, "mirrored")
    world.annotate("skipping", {SKIP: "true"})
    assert world.passing("single", "skipping") == NODES
    assert world.passing("single", "skipping", "pair") == ["b", "c"]


def test_a_lack_of_room_is_not_blamed_on_the_controller(world):
    world.node("b", 0)
    world.patch("Node", "b", spec={"taints": [TAINT]})
    assert "too few Ready nodes have room" in world.reason("pair", nodes=["a"])


@pytest.mark.parametrize("obstacle", ["taint", "pod"])
async def test_the_end_of_an_obstacle_wakes_the_pod(world, obstacle):
    world.patch("Node", "b", spec={"taints": [TAINT] if obstacle == "taint" else []})
    world.pod("other", labels={"app": obstacle}, nodeName="b")
    await world.pipeline.filter(world.pod("p", "pair", **beside("podAntiAffinity", "pod")), ["a"])
    world.advance(600)
    assert await world.woken() == []
    world.patch("Node", "b", spec={"taints": []})
    world.delete("Pod", "other")
    assert await world.woken() == ["p"]


def test_a_malformed_annotation_that_the_pod_does_not_replace_is_named(world):
    world.annotate("pair", {AFFINITY: "{zone"})
    assert "annotation is malformed" in world.reason("pair")


async def test_a_claim_that_cannot_be_confined_gets_the_pod_s_own_affinity(world):
    """A new group follows the pod's first claim, and this one has a single replica."""
    world.bound("static", ["a"])
    wishes = {**tolerating(), **terms(("zone", "Exists"))}
    pod = world.pod("p", "static", "pair", **wishes)
    for _ in range(3):
        assert "writing the pod's affinity" in (await world.pipeline.filter(pod, ["a"])).parked
    assert not world.context.ledger.tentative
    expected = {AFFINITY: wishes["affinity"], TOLERATIONS: TOLERANT}
    assert (await written(world), len(world.client.patched)) == ({"pair": expected}, 1)
    assert await world.woken() == ["p"]
    assert (await world.pipeline.filter(pod, ["a"])).passed == ["a"]

    world.patch("Pod", "p", spec={"nodeName": "a"})
    assert await written(world) == {"static": expected}


async def test_nothing_is_written_for_the_same_json_an_opt_out_or_another_driver(world):
    world.bound("same", ["a"])
    spaced = orjson.dumps(TOLERANT, option=orjson.OPT_INDENT_2).decode()
    world.annotate("same", {TOLERATIONS: spaced})
    world.annotate("pair", {SKIP: "true"})
    world.add(objects.storage_class("nfs", "nfs.csi.k8s.io"))
    world.claim("foreign", 1, "nfs")
    world.claim("raw", 1, "raw")
    pod = world.pod("p", "same", "pair", "foreign", **tolerating())
    assert (await world.pipeline.filter(pod, ["a"])).passed == ["a"]
    world.pod("p", "same", "pair", "foreign", "raw", nodeName="a", **tolerating())
    assert await written(world) == {}


async def test_start_up_repairs_only_what_is_missing(world):
    for claim in ("bare", "different", "unused"):
        world.bound(claim, ["a"])
    world.pod("p", "bare", "different", nodeName="a", **tolerating())
    world.annotate("different", {TOLERATIONS: '[{"key": "other"}]'})
    world.restart()
    assert await written(world) == {"bare": {TOLERATIONS: TOLERANT}}
