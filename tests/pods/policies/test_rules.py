"""Where a pod's rules and peers come from, shown with the built-in rule."""

import asyncio

import pytest

from extender.pods.cluster.assumed import WINNER_LIMIT
from extender.sandbox import objects
from extender.sandbox.objects import merged, offer, policy, target

ALL = list("abcde")
SAME_ZONE = "[{name: topology-distance, request: node, limit: zone}]"
NEAR_DB = {"rules": SAME_ZONE, "peers": "app=db"}
ELSEWHERE = {"metadata": {"namespace": "other"}}


def db(world, node, name="db", **changes):
    world.add(merged(objects.pod(name, labels={"app": "db"}, nodeName=node), changes))


def passing(world, **spec):
    return "".join(world.passing(nodes=ALL, **spec))


def distance(request, limit):
    return {
        "rules": f"[{{name: topology-distance, request: {request}, limit: {limit}}}]",
        "peers": "app=db",
    }


@pytest.mark.parametrize(
    ("peers", "limit", "expected"),
    [
        ("a", "node", "a"),
        ("a", "zone", "ab"),
        ("a", "region", "abc"),
        ("a", "any", "abcde"),
        ("ab", "node", ""),
        ("ac", "zone", ""),
        ("ac", "region", "abc"),
        ("e", "region", "e"),
        ("x", "region", ""),
        ("", "node", "abcde"),
    ],
)
def test_a_node_must_be_within_the_limit_of_every_peer(world, peers, limit, expected):
    for node in peers:
        db(world, node, f"db-{node}")
    assert passing(world, annotations=distance("node", limit)) == expected


@pytest.mark.parametrize(
    ("peers", "request_", "expected"),
    [
        ("a", "node", [10, 6, 3, 0, 0]),
        ("a", "zone", [10, 10, 5, 0, 0]),
        ("a", "any", [0, 0, 0, 0, 0]),
        ("abc", "zone", [10, 10, 8, 0, 0]),
    ],
)
def test_within_the_request_is_free_and_beyond_it_nearer_is_cheaper(
    world, peers, request_, expected
):
    for node in peers:
        db(world, node, f"db-{node}")
    assert world.scores(nodes=ALL, annotations=distance(request_, "any")) == expected


@pytest.mark.parametrize(
    "changes",
    [
        {"status": {"phase": "Succeeded"}},
        {"status": {"phase": "Failed"}},
        {"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}},
        {"metadata": {"labels": {"app": "other"}}},
        {"spec": {"nodeName": None}},
    ],
    ids=["succeeded", "failed", "terminating", "relabelled", "unplaced"],
)
def test_only_live_placed_pods_are_peers(world, changes):
    db(world, "a")
    assert passing(world, annotations=NEAR_DB) == "ab"
    db(world, "a", **changes)
    assert passing(world, annotations=NEAR_DB) == "abcde"


def test_peers_are_in_the_pod_s_namespace(world):
    db(world, "a", **ELSEWHERE)
    assert passing(world, annotations=NEAR_DB) == "abcde"


@pytest.mark.parametrize(
    "annotations",
    [
        {"policies": "near", "peers": "app=db"},
        {"policies": " near , loose, ", "peers": " app in (db, cache,) ,"},
        {"policies": "", "rules": SAME_ZONE + ",", "peers": "app = db"},
        {"rules": "- name: topology-distance\r\n  limit: ' Zone '\r\n", "peers": "app=db"},
        {"rules": '[\n\t{"name": "topology-distance", "limit": "zone",},\n]', "peers": "app=db"},
        {**NEAR_DB, "woken-at": "now", "underlay-0123": "path"},
        {"policies": "loose", **NEAR_DB},
    ],
)
def test_annotations_as_people_type_them(world, annotations):
    world.add(policy("near", ("topology-distance", "node", "zone")))
    world.add(policy("loose", ("topology-distance", "node", "any")))
    db(world, "a")
    assert passing(world, annotations=annotations) == "ab"


@pytest.mark.parametrize(
    ("annotations", "words"),
    [
        ({"polices": "x"}, "polices is unknown; did you mean scheduling.extender/policies?"),
        (
            {"policies": "naer"},
            "ConstraintPolicy naer does not exist in default; did you mean near?",
        ),
        ({"peers": "app: db"}, "scheduling.extender/peers is malformed: 'app: db' is not like"),
        ({"rules": "[{name: x"}, "scheduling.extender/rules is malformed: not YAML or JSON"),
        ({"rules": "\x00"}, "not YAML or JSON"),
        ({"rules": "name: x"}, "it must be a list"),
        ({"rules": "[x]"}, "rule 1 must be a mapping"),
        ({"rules": "[{name: x}, {limit: 1}]"}, "rule 2 has no name"),
        ({"rules": "[{name: x, limt: 1}]"}, "has no field 'limt'; did you mean limit?"),
        ({"rules": "[{name: x, limit: [1]}]"}, "limit of rule 1 must be a single value"),
        ({"rules": "[{name: x, name: y}]"}, "duplicate key"),
        ({"rules": '[{name: "\\ud800"}]'}, "is malformed"),
        ({"rules": "[" * 2000}, "more than 100 lists and mappings"),
        ({"rules": "- " * 2000}, "is malformed"),
        ({"rules": " " * 9000}, "longer than 8192"),
        ({"rules": "".join(f"- name: r{n}\n" for n in range(65))}, "over 64 rules"),
        (distance("node", "zome"), "limit 'zome' of topology-distance is not node, zone, region"),
        ({"rules": "[{name: topolgy-distance}]"}, "did you mean topology-distance?"),
        ({"rules": '[{"name": "\\ud83d\\ude80"}]'}, "rule \N{ROCKET} has no provider"),
        ({"rules": "[{name: latency}]"}, "constraint.ciena.com/provider-latency=enabled"),
    ],
)
def test_a_mistake_makes_the_pod_wait_and_names_the_cause(world, annotations, words):
    world.add(policy("near", ("topology-distance", "node", "zone")))
    assert words in world.reason(annotations=annotations)


def selecting(*expression):
    keys = ("key", "operator", "values")
    return {
        "kind": "Pod",
        "labelSelector": {"matchExpressions": [dict(zip(keys, expression, strict=False))]},
    }


@pytest.mark.parametrize(
    ("first", "applies"),
    [
        (target(app="web"), True),
        (target(app="other"), False),
        (selecting("app", "In", ["api", "web"]), True),
        (selecting("app", "NotIn", ["db"]), True),
        (selecting("tier", "Exists"), True),
        (selecting("tier", "DoesNotExist"), False),
        ({"kind": "Pod"}, False),
        (target("Endpoint", app="web"), False),
        (target("NetworkService", app="web"), False),
    ],
)
def test_an_offer_applies_if_a_pod_target_selects_the_pod(world, first, applies):
    db(world, "a")
    world.add(policy("near", ("topology-distance", "node", "zone")))
    world.add(offer("o", ["near"], first, target(app="db")))
    assert passing(world, labels={"app": "web", "tier": "x"}) == ("ab" if applies else "abcde")


def test_an_empty_selector_selects_every_pod_of_its_own_namespace(world):
    world.add(merged(offer("o", ["missing"], target()), ELSEWHERE))
    assert passing(world) == "abcde"
    world.add(offer("o", ["missing"], target()))
    assert "refused by offer o: ConstraintPolicy missing does not exist" in world.reason()


def test_an_invalid_selector_stops_only_pods_that_it_may_have_meant(world):
    broken = merged(selecting("tier", "Inn", ["x"]), target(app="web"))
    world.add(offer("o", [], broken))
    assert "operator 'Inn' is not In" in world.reason(labels={"app": "web"})
    assert passing(world, labels={"app": "other"}) == "abcde"


def test_an_endpoints_object_stands_for_the_node_of_its_name(world):
    world.add(
        objects.new("Endpoints", "c", metadata={"labels": {"role": "gateway"}}),
        objects.new("Endpoints", "d"),
        policy("near", ("topology-distance", "node", "zone")),
        offer("o", ["near"], target(app="web"), target("Endpoint", role="gateway")),
    )
    assert passing(world, labels={"app": "web"}) == "c"


async def test_storage_and_policy_apply_together_and_room_is_held_only_there(world):
    world.nodes(20, "bcd")
    world.claim("data", 15)
    world.claim("rival", 15)
    db(world, "a")
    assert passing(world, pod=world.pod("p", "data", annotations=NEAR_DB), hold=True) == "b"
    assert world.passing("rival", nodes=ALL) == ["c", "d"]
    assert await world.pipeline.preempt(world.pod("q", annotations=NEAR_DB), ALL) == ["a", "b"]


@pytest.mark.parametrize(
    ("annotations", "cure"),
    [
        (
            {"policies": "late"},
            lambda w: w.add(policy("late", ("topology-distance", "any", "any"))),
        ),
        (NEAR_DB, lambda w: w.delete("Pod", "db")),
        (NEAR_DB, lambda w: w.add(objects.zoned_node("d", "one", "east"))),
        ({}, lambda w: w.delete("ConstraintPolicyOffer", "o")),
    ],
    ids=["its policy is created", "its peer goes", "a node is relabelled", "its offer goes"],
)
async def test_a_refused_pod_is_woken_when(world, annotations, cure):
    db(world, "a")
    if not annotations:
        world.add(offer("o", ["missing"], target()))
    assert not (await world.pipeline.filter(world.pod("p", annotations=annotations), ["d"])).passed
    db(world, "b", "replica")
    world.delete("Pod", "replica")
    world.advance(100)
    assert await world.woken() == []
    cure(world)
    assert await world.woken() == ["p"]


class TestPeersThatArriveTogether:
    @pytest.fixture(autouse=True)
    async def _db_has_passed_filter(self, world):
        world.nodes(20, ALL)
        world.claim("data", 1)
        await world.pipeline.filter(world.pod("db", "data", labels={"app": "db"}), ALL)

    @pytest.mark.parametrize("sign", ["bind", "selected node", "pod watch"])
    async def test_a_pod_waits_to_learn_its_peer_s_node(self, world, sign):
        web = asyncio.create_task(world.pipeline.filter(world.pod("web", annotations=NEAR_DB), ALL))
        await asyncio.sleep(0)
        assert not web.done()
        if sign == "bind":
            await world.service.binder.bind("default/db", "uid-db", "c")
        elif sign == "selected node":
            world.select("data", "c")
        else:
            world.patch("Pod", "db", spec={"nodeName": "c"})
        assert (await web).passed == ["c"]

    def test_it_waits_for_as_long_as_the_write_to_the_peer_s_claim_may_take(self, world):
        world.advance(world.context.options.hold_timeout - 1)
        assert "a peer is being placed" in world.judge(annotations=NEAR_DB).parked
        world.advance(1)
        assert passing(world, annotations=NEAR_DB) == "abcde"

    async def test_and_only_briefly_for_a_peer_without_claims(self, world):
        world.delete("Pod", "db")
        await world.pipeline.filter(world.pod("plain", labels={"app": "db"}), ALL)
        assert "a peer is being placed" in world.judge(annotations=NEAR_DB).parked
        world.advance(WINNER_LIMIT)
        assert passing(world, annotations=NEAR_DB) == "abcde"

    def test_nor_for_itself(self, world):
        itself = world.pod("db", labels={"app": "db"}, annotations=NEAR_DB)
        assert passing(world, pod=itself) == "abcde"


@pytest.mark.parametrize(
    ("settings", "scheduler", "tries"),
    [
        ({}, "constraint-policy-scheduler", 0),
        (
            {"retry_on_no_offers": True, "fallback_on_no_offers": True},
            "constraint-policy-scheduler",
            0,
        ),
        ({"retry_on_no_offers": True}, "hwameistor-scheduler", 0),
        ({"retry_on_no_offers": True}, "constraint-policy-scheduler", 3),
        (
            {"retry_on_no_offers": True, "num_retries_on_failure": 5},
            "constraint-policy-scheduler",
            5,
        ),
    ],
)
async def test_a_pod_with_no_offer_proceeds_after_so_many_tries(
    make_world, settings, scheduler, tries
):
    world = make_world(**settings)
    pod = world.pod("p", schedulerName=scheduler)
    for _ in range(tries):
        for _ in range(2):
            assert (
                "waiting for a Constraint" in (await world.pipeline.filter(pod, ALL)).refused["a"]
            )
        world.advance(60)
        assert await world.woken() == ["p"]
    for _ in range(2):
        assert (await world.pipeline.filter(pod, ALL)).passed == ALL
    assert world.notices == []


async def test_a_pod_that_waits_for_an_offer_is_woken_by_it(make_world):
    world = make_world(retry_on_no_offers=True)
    await world.pipeline.filter(world.pod("p", schedulerName="constraint-policy-scheduler"), ALL)
    world.add(policy("near", ("topology-distance", "node", "zone")), offer("o", ["near"], target()))
    assert await world.woken() == ["p"]
