"""What the running extender notices about pods that it has placed."""

import asyncio
import itertools
from http import HTTPStatus

import grpc
import pytest

from extender.kube.client import ApiError
from extender.pods.policies import compliance, conditions, evaluations, monitor, topology, turns
from extender.sandbox import objects
from extender.sandbox.objects import merged, offer, policy, target
from tests.support.waiting import eventually

DISTANCE = "topology-distance"
BOTH = target(app="api"), target(app="db")


def near(limit="zone", peers="app=db"):
    return {"rules": f"[{{name: {DISTANCE}, limit: {limit}}}]", "peers": peers}


def running(name, node, **spec):
    return objects.pod(name, labels={"app": name.partition("-")[0]}, nodeName=node, **spec)


def paired(rule=(DISTANCE, "node", "zone"), **spec):
    return policy("p", rule), merged(offer("o", ["p"], *BOTH), {"spec": spec})


async def violating(world):
    report = await world.service.policies.judge_running("")
    return {pod.key.partition("/")[2] for pod in report.pods if report.violations_of(pod)}


@pytest.fixture
async def monitored(make_world, server, monkeypatch):
    for name, value in {"PAUSE": 0.001, "CALLS_PER_SECOND": 1e6, "WRITES_PER_SECOND": 1e6}.items():
        monkeypatch.setattr(monitor, name, value)
    world = make_world(providers={"latency": server.address})
    task = asyncio.create_task(world.service.policies.run())
    yield world
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)
    assert not world.metric("extender_object_failures_total", kind="none")


async def counted(world, number, rule=DISTANCE):
    await eventually(lambda: world.metric("extender_policy_violations", rule=rule) == number)


def condition_changes(world):
    patches = (body for path, body in world.client.patched if path.endswith("/status"))
    return [each for body in patches for each in body["status"]["conditions"]]


@pytest.mark.parametrize("limit", topology.LEVELS)
async def test_a_running_pod_violates_exactly_where_placement_would_refuse_it(world, limit):
    world.add(
        objects.node("zone-only", labels={topology.ZONE: "one"}),
        objects.node("same-zone-only", labels={topology.ZONE: "one"}),
        objects.node("region-only", labels={topology.REGION: "east"}),
    )
    nodes = [name for name, _ in world.context.nodes.items()]
    world.add(*(running(f"api-{node}", node, annotations=near(limit)) for node in nodes))
    for first, second in itertools.combinations_with_replacement(nodes, 2):
        world.add(running("db-0", first), running("db-1", second))
        passing = world.passing(annotations=near(limit), nodes=nodes)
        assert await violating(world) == {f"api-{n}" for n in nodes if n not in passing}


@pytest.mark.parametrize(
    "peer",
    [
        running("db", "a-node-that-has-gone"),
        running("db", ""),
        merged(running("db", "c"), {"metadata": {"deletionTimestamp": "now"}}),
        merged(running("db", "c"), {"status": {"phase": "Succeeded"}}),
        merged(running("db", "c"), {"metadata": {"namespace": "other"}}),
    ],
)
async def test_what_is_not_a_running_peer_on_a_known_node_violates_nothing(world, peer):
    world.add(running("api", "a", annotations=near()), peer)
    assert await violating(world) == set()


async def test_another_scheduler_s_pod_is_only_a_peer(world):
    world.add(*paired(), running("api", "a"), running("db", "c", schedulerName="default-scheduler"))
    assert await violating(world) == {"api"}


async def test_endpoints_and_any_selector_give_peers(world):
    world.add(
        policy("p", (DISTANCE, "node", "zone")),
        offer("o", ["p"], target(app="edge"), target("Endpoint", role="gateway")),
        objects.new("Endpoints", "c", metadata={"labels": {"role": "gateway"}}),
        running("edge-0", "a"),
        running("edge-1", "c"),
        running("api", "c", annotations=near(peers="app notin (api), !absent")),
    )
    assert await violating(world) == {"edge-0", "api"}


async def test_a_peer_s_move_is_told_once_and_counted_until_it_is_back(monitored):
    world = monitored
    world.add(running("api", "a", annotations=near()), running("db", "b"))
    world.add(running("db", "c"))
    await counted(world, 1)
    world.add(running("api-2", "b", annotations=near()))
    await counted(world, 2)
    await eventually(lambda: len(world.notices) == 2)
    assert (world.notices[0].reason, world.notices[0].key) == ("PolicyViolated", "default/api")
    assert world.notices[0].message == (
        "On a, rule topology-distance (limit zone) of the pod's annotations does not hold "
        "with pod db on c: their nodes do not share a zone."
    )
    world.add(objects.zoned_node("c", "one", "east"))
    await counted(world, 0)
    assert (len(world.notices), world.client.patched) == (2, [])


async def test_a_stricter_policy_is_noticed(monitored):
    monitored.add(*paired(), running("api", "a"), running("db", "c"))
    await counted(monitored, 2)
    for limit, count in (("region", 0), ("node", 2)):
        monitored.add(policy("p", (DISTANCE, "node", limit)))
        await counted(monitored, count)


async def test_only_the_leader_counts_and_a_new_one_starts_by_itself(monitored):
    world = monitored
    world.add(*paired(), running("api", "a"), running("db", "c"))
    await counted(world, 2)
    world.context.acting = False
    await counted(world, 0)
    world.add(running("api-2", "a"))
    world.advance(1)  # The service finds that it leads.
    await counted(world, 3)


async def test_the_start_of_a_violation_is_written_once_and_removed_when_it_ends(monitored):
    world = monitored
    world.client.failures.append(ApiError(HTTPStatus.INTERNAL_SERVER_ERROR, "not now"))
    db = running("db", "c", schedulerName="default-scheduler")
    world.add(*paired(violationPolicy="Evict"), running("api", "a"), db)
    await eventually(lambda: not world.client.failures)
    world.advance(monitor.RETRY_AFTER)
    (written,) = await eventually(lambda: condition_changes(world))
    world.patch("Pod", "api", status={"conditions": [written]})
    world.add(running("db", "d", schedulerName="default-scheduler"))
    world.add(running("api-2", "d"), running("other", "c", annotations=near()))
    await counted(world, 2)
    world.delete("ConstraintPolicy", "p")  # Unknown, which must not restart the grace.
    await counted(world, 1)
    assert condition_changes(world) == [written]
    world.add(policy("p", (DISTANCE, "node", "any")))
    await eventually(lambda: condition_changes(world)[1:])
    assert condition_changes(world)[1:] == [{"type": written["type"], "$patch": "delete"}]


async def test_a_provider_is_asked_once_a_period_for_each_pair(monitored, server):
    world = monitored
    world.add(
        *paired(("latency", "5", "10"), period="30s"), running("api", "a"), running("db", "b")
    )
    (request,) = await eventually(lambda: server.requests("Evaluate"))
    assert {name: (t.namespace, t.kind, t.name) for name, t in request.targets.items()} == {
        "t0": ("default", "Pod", "api"),
        "t1": ("default", "Pod", "db"),
    }
    assert (request.rule.name, request.rule.request, request.rule.limit) == ("latency", "5", "10")
    server.compliance = lambda _: "Violation"
    world.advance(29)
    world.add(running("other", "c", annotations=near()))
    await counted(world, 1)
    assert len(server.calls) == 1
    world.advance(1)
    await counted(world, 2, "latency")
    assert (len(server.calls), world.context.wait_budget.spent) == (2, 0)


async def test_a_provider_s_failure_is_unknown_and_keeps_the_grace_running(monitored, server):
    world, server.compliance = monitored, lambda _: "Violation"
    db = running("db", "b", schedulerName="default-scheduler")
    world.add(*paired(("latency", "5", "10"), violationPolicy="Evict"), running("api", "a"), db)
    written = await eventually(lambda: condition_changes(world))
    world.patch("Pod", "api", status={"conditions": written[:1]})
    server.failing["Evaluate"] = grpc.StatusCode.UNAVAILABLE
    world.advance(5)
    await counted(world, 0, "latency")
    server.failing.clear()
    world.advance(5)
    await counted(world, 1, "latency")
    assert {each.get("reason") for each in condition_changes(world)} == {conditions.VIOLATED}
    assert len(world.notices) == 1


@pytest.mark.parametrize(
    ("level", "findings"),
    [
        ("Compliant", []),
        ("Limit", []),
        ("Violation", [True]),
        ("Pending", [False]),
        (9, [False]),
        ("Error", [False]),
    ],
)
async def test_only_the_level_violation_is_one(make_world, server, level, findings):
    world, server.compliance = make_world(providers={"x": server.address}), lambda _: level
    world.add(running("api", "a", annotations={"rules": "[{name: x}]"}))
    report = await world.service.policies.judge_running("default")
    assert [each.violated for each in report.findings["default/api"]] == findings


async def test_calls_grow_with_pods_and_nodes_and_stop_when_they_fail(make_world, server):
    world, size = make_world(providers={"x": server.address}), 2 * compliance.FEW_PEERS
    world.add(*paired(("x", "", "")))
    world.add(*(running(f"{app}-{n}", "ab"[n % 2]) for app in ("api", "db") for n in range(size)))
    assert await violating(world) == set()
    assert size <= len(server.calls) <= 2 * size * 2
    server.calls.clear()
    server.failing["Evaluate"] = grpc.StatusCode.INTERNAL
    report = await world.service.policies.judge_running("")
    assert len(report.findings) == 2 * size
    assert len(server.calls) <= evaluations.FAILURES_TO_STOP + evaluations.CALLS_AT_ONCE


async def test_what_a_command_had_no_time_to_ask_is_unknown(make_world, server, monkeypatch):
    monkeypatch.setattr(evaluations, "COMMAND_LIMIT", 0.01)
    server.answering.clear()
    world = make_world(providers={"x": server.address}, call_timeout="10m")
    world.add(*paired(("x", "", "")), running("api", "a"), running("db", "b"))
    report = await world.service.policies.judge_running("")
    assert [each.violated for found in report.findings.values() for each in found] == [False] * 2


async def test_a_hanging_provider_delays_no_other_rule(monitored, server):
    server.answering.clear()
    monitored.add(*paired(("latency", "5", "10")), running("api", "a"), running("db", "b"))
    await eventually(lambda: server.calls)
    monitored.add(running("other", "c", annotations=near()))
    await counted(monitored, 1)


async def test_events_are_bounded_and_the_newest_violation_goes_first(monitored):
    world, many = monitored, 3 * monitor.EVENT_BURST
    world.add(
        running("db", "c"), *(running(f"a-{n}", "a", annotations=near()) for n in range(many))
    )
    await counted(world, many)
    world.add(running("late", "a", annotations=near()))
    await counted(world, many + 1)
    assert len(world.notices) == monitor.EVENT_BURST
    world.advance(1 / monitor.EVENT_RATE)
    (notice,) = await eventually(lambda: world.notices[monitor.EVENT_BURST :])
    assert notice.key == "default/late"


async def test_a_namespace_with_too_many_rules_leaves_the_others_judged(world, monkeypatch):
    monkeypatch.setattr(compliance, "ROOM_PER_NAMESPACE", 5 * (compliance.RECORD + 1))
    world.add(*(running(f"p-{n}", "a", annotations=near(peers=f"app=x{n}")) for n in range(20)))
    for pod in (running("db", "c"), *(running(f"api-{n}", "a", annotations=near()) for n in "12")):
        world.add(merged(pod, {"metadata": {"namespace": "other"}}))
    report = await world.service.policies.judge_running("")
    assert list(report.problems.values()) == [compliance.TOO_MUCH] * 15
    assert await violating(world) == {"api-1", "api-2"}


async def test_nothing_is_kept_for_a_namespace_whose_pods_have_gone(monitored):
    monitored.add(*paired(), running("api", "a"), running("db", "c"))
    await counted(monitored, 2)
    monitored.delete("Pod", "api")
    monitored.delete("Pod", "db")
    await eventually(lambda: not monitored.service.policies._monitor._watched)
    await counted(monitored, 0)


async def test_judging_running_pods_tracks_no_selector_for_placement(world):
    world.add(*(running(f"p-{n}", "a", annotations=near(peers=f"app=x{n}")) for n in range(20)))
    await violating(world)
    assert world.cost_sources.peers._pods.tracked == {}


async def test_namespaces_take_turns_and_rest_for_the_time_they_use(world, monkeypatch):
    order, rests, sleep = [], [], asyncio.sleep

    def steps(name, count):
        for _ in range(count):
            world.clock.now += 1.01 * turns.SLICE
            order.append(name)
            yield

    async def rest(seconds):
        rests.append(seconds)
        await sleep(0)

    monkeypatch.setattr(turns.asyncio, "sleep", rest)
    share = turns.TimeShare(world.clock)
    await asyncio.gather(share.run(steps("large", 100)), share.run(steps("small", 2)))
    assert order[:6].count("small") == 2
    assert sum(rests) >= 100 * turns.SLICE * turns.REST_PER_WORK


@pytest.mark.parametrize(
    ("given", "period", "grace"),
    [
        ({"period": "1.5m", "grace": "0s"}, 90, 0),
        ({"period": "0s", "grace": "250ms"}, 60, 0.25),
        ({"period": "1ms", "grace": "-1s"}, 1, None),
        ({"period": 5, "grace": "soon"}, 10, None),
        ({"period": None, "grace": "9" * 400 + "h"}, 10, None),
    ],
)
def test_a_bad_period_or_grace_leaves_the_offer_readable(world, given, period, grace):
    world.add(*paired(**given))
    terms = world.context.cache.stores["ConstraintPolicyOffer"].get("default/o").enforcement
    assert (terms.period, terms.grace) == (period, grace)


def test_the_numbers_of_zones_that_have_gone_are_used_again(world):
    world.add(running("db", "a"))
    for number in range(100):
        world.add(objects.zoned_node("passing", f"zone{number}", f"region{number}"))
        assert world.passing(annotations=near("region"), nodes=["c", "d", "passing"]) == ["c"]
        if number % 2:
            world.delete("Node", "passing")
    assert world.cost_sources.topology._numbers.highest < 10
