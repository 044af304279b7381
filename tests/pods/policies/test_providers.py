import asyncio

import grpc
import pytest

from extender.engine.budget import REFUSAL_COST
from extender.pods.policies import calls
from extender.pods.policies.calls import (
    ANSWER_LIFE,
    CALLS_PER_NAMESPACE,
    CALLS_PER_SERVER,
    FAILURES_TO_OPEN,
    OPEN_FOR,
)
from extender.pods.scheduling.waker import UNJUDGED_BURST
from extender.sandbox import objects
from extender.sandbox.objects import offer, policy, target
from tests.support.waiting import eventually
from tests.support.world import NODES, scripted_waits

LATENCY = {"rules": "[{name: latency, request: 1.10, limit: 010}]", "peers": "app=db"}
FREE = dict.fromkeys(NODES, 0)


@pytest.fixture
def priced(make_world, server):
    def priced(**settings):
        rules = ("latency", "jitter", "b", "c")
        return make_world(providers=dict.fromkeys(rules, server.address), **settings)

    return priced


async def ask(world, name="p", nodes=NODES, annotations=LATENCY):
    return await world.pipeline.filter(world.pod(name, annotations=annotations), nodes)


async def calls_finished(world):
    await asyncio.gather(*world.cost_sources.caller.tasks)


async def test_the_provider_is_told_the_pod_the_rule_as_typed_its_peers_and_the_offer(
    priced, server
):
    world = priced()
    for name, node in [("one", "d"), ("two", "d"), ("three", "a")]:
        world.pod(name, labels={"app": "db"}, nodeName=node)
    server.costs["latency"] = {"a": 0, "b": -1, "e": 0, "never-seen": 7}
    result = await ask(world, nodes=[*NODES, "never-seen"])

    (request,) = server.requests("EndpointCost")
    source, rule = request.source, request.rule
    assert (source.apiVersion, source.kind, source.namespace, source.name) == (
        "v1",
        "Pod",
        "default",
        "p",
    )
    assert (rule.name, rule.request, rule.limit) == ("latency", "1.10", "010")
    assert (request.peerNodes, request.eligibleNodes) == (["a", "d"], [*NODES, "never-seen"])
    reason = "node(s) refused by the pod's annotations: rule latency (limit 010) is not met"
    assert (result.passed, result.refused) == (["a", "never-seen"], {"b": reason, "c": reason})


async def test_offers_weigh_equally_and_prioritize_reuses_filter_s_answers(priced, server):
    world = priced()
    table = {"latency": (10, 40, -1), "jitter": (3, 21, 1), "b": (10, 20, 0), "c": (30, 2, 0)}
    server.costs = {rule: dict(zip(NODES, costs, strict=True)) for rule, costs in table.items()}
    for name, rules in {"a": ["latency", "jitter"], "b": ["b"], "c": ["c"]}.items():
        world.add(
            policy(name, *((rule, "1", "2") for rule in rules)), offer(name, [name], target())
        )
    pod = world.pod("p")
    assert (await world.pipeline.filter(pod, NODES)).passed == ["a", "b"]
    assert list(await world.pipeline.prioritize(pod, ["a", "b"])) == [10, 0]
    assert len(server.calls) == 4


async def test_runners_up_are_ranked_whatever_the_size_of_the_costs(priced, server):
    world = priced()
    server.costs["latency"] = {"a": 2**54, "b": 0, "c": 2**63 - 1}
    scores = await world.pipeline.prioritize(world.pod("p", annotations=LATENCY), NODES)
    assert list(scores) == [5, 10, 0]


async def test_one_filter_call_has_one_budget_however_often_it_decides(priced, server):
    world = priced(provider_budget="250ms")
    waits = scripted_waits(world, each=0.1)
    waits.steps = [lambda: None] * 9
    server.answering.clear()
    await ask(world)
    assert waits.timeouts == [0.25, 0.15, 0.05]


async def test_once_the_budget_is_spent_providers_are_asked_between_the_cycles(priced, server):
    world = priced(provider_budget="250ms")
    waits, names = scripted_waits(world), [f"p{number}" for number in range(20)]
    server.costs["latency"] = FREE
    for name in names:
        assert "waiting for the provider" in (await ask(world, name)).parked
    assert waits.timeouts[:4] == [0.25] * 4
    assert max(waits.timeouts[5:]) == REFUSAL_COST
    await calls_finished(world)
    assert await world.woken() == names
    assert [(await ask(world, name)).passed for name in names] == [NODES] * 20
    assert len(server.calls) == 20


async def test_an_answer_keeps_while_its_pod_waits_for_another(priced, server):
    world = priced(provider_budget="0s")
    server.costs = {"latency": FREE, "jitter": FREE}
    await ask(world, annotations={"rules": "[{name: latency}]"})
    await calls_finished(world)
    both = {"rules": "[{name: latency}, {name: jitter}]"}
    assert "rule jitter" in (await ask(world, annotations=both)).parked
    world.advance(10 * ANSWER_LIFE)
    await calls_finished(world)
    assert ((await ask(world, annotations=both)).passed, len(server.calls)) == (NODES, 2)


async def test_a_refusal_stands_while_it_is_asked_again_and_the_same_wakes_nobody(priced, server):
    world = priced()
    refused = (await ask(world)).refused
    world.advance(ANSWER_LIFE)
    scripted_waits(world)
    assert (await ask(world)).refused == refused
    await calls_finished(world)
    assert (await world.woken(), len(server.calls)) == ([], 2)


async def test_a_crowd_s_timed_retries_are_made_in_memory(priced, server):
    world, names = priced(), [f"p{number}" for number in range(3 * UNJUDGED_BURST)]
    for name in names:
        await ask(world, name)
    world.advance(ANSWER_LIFE)
    assert await world.woken_once_asked() == names[:UNJUDGED_BURST]
    assert len(server.calls) == 5 * UNJUDGED_BURST


async def test_one_namespace_s_backlog_leaves_calls_for_another(priced, server):
    world = priced(provider_budget="0s")
    server.answering.clear()
    for number in range(2 * CALLS_PER_SERVER):
        await ask(world, f"p{number}")
    await world.pipeline.filter(world.pod_in("other", annotations=LATENCY), NODES)
    await eventually(lambda: len(server.calls) == CALLS_PER_NAMESPACE + 1)
    assert "other" in {each.source.namespace for each in server.requests("EndpointCost")}


async def test_a_full_store_of_answers_puts_off_new_questions(priced, server, monkeypatch):
    monkeypatch.setattr(calls, "REMEMBERED_PER_NAMESPACE", 1)
    world = priced(provider_budget="0s")
    server.costs["latency"] = FREE
    for name in ("first", "second"):
        await ask(world, name)
    await calls_finished(world)
    assert ((await ask(world, "first")).passed, len(server.calls)) == (NODES, 1)
    world.advance(ANSWER_LIFE)
    assert await world.woken_once_asked() == ["second"]


async def test_a_reply_of_too_many_entries_is_a_failure(priced, server):
    server.costs["latency"] = dict.fromkeys(map(str, range(20_001)), 0)
    assert (await ask(priced())).refused["a"].endswith("its reply has over 20,000 entries")


async def test_rules_of_one_name_are_each_asked_and_repeats_once(priced, server):
    world = priced()
    server.costs["latency"] = FREE
    world.add(policy("loose", ("latency", "1", "9")), policy("strict", ("latency", "1", "2")))
    await ask(
        world,
        annotations={
            "policies": "loose,strict",
            "rules": "[{name: latency, request: 1, limit: 2}]",
        },
    )
    assert sorted(each.rule.limit for each in server.requests("EndpointCost")) == ["2", "9"]


async def test_a_pod_s_rules_are_asked_at_the_same_time(priced, server):
    server.costs = {"latency": FREE, "jitter": FREE}
    server.answering.clear()
    asking = asyncio.create_task(
        ask(priced(), annotations={"rules": "[{name: latency}, {name: jitter}]"})
    )
    await eventually(lambda: len(server.calls) == 2)
    server.answering.set()
    assert (await asking).passed == NODES


async def test_a_refusal_is_cached_briefly_and_retried_on_the_timer(priced, server):
    world = priced()
    await ask(world)
    server.costs["latency"] = FREE
    assert ((await ask(world)).passed, len(server.calls)) == ([], 1)
    world.advance(ANSWER_LIFE)
    assert await world.woken_once_asked() == ["p"]
    assert (await ask(world)).passed == NODES


@pytest.mark.parametrize(("costs", "expected"), [(FREE, NODES), ({}, [])], ids=["yes", "no"])
async def test_a_slow_answer_wakes_the_pod_and_keeps_until_it_is_used(
    priced, server, costs, expected
):
    world = priced(provider_budget="10ms")
    server.costs["latency"] = costs
    server.answering.clear()
    assert (await ask(world)).refused["a"].endswith("waiting for the provider of rule latency")
    assert await world.woken() == []
    server.answering.set()
    await calls_finished(world)
    assert await world.woken() == ["p"]
    world.advance(30)
    result = await ask(world)
    assert (result.passed, len(server.calls)) == (expected, 1)
    assert not any("waiting" in reason for reason in result.refused.values())


async def test_only_the_first_pod_waits_for_a_hanging_provider(priced, server):
    world = priced(provider_budget="10ms")
    server.answering.clear()
    await ask(world, "first")
    world.context.signals.wait = None
    assert "waiting for the provider" in (await ask(world, "second")).refused["a"]
    assert await world.pipeline.preempt(world.pod("third", annotations=LATENCY), NODES) == []


async def test_preempt_prices_the_nodes_that_filter_was_not_offered(priced, server):
    world = priced()
    server.costs["latency"] = {"a": -1, "b": 3, "c": -1}
    await ask(world, nodes=["a"])
    assert await world.pipeline.preempt(world.pod("p", annotations=LATENCY), list("bcd")) == ["b"]


async def test_no_provider_is_asked_about_a_pod_that_storage_refuses_everywhere(priced, server):
    world = priced()
    world.claim("data", 1)
    await world.pipeline.filter(world.pod("p", "data", annotations=LATENCY), NODES)
    assert server.calls == []


async def test_a_call_ends_at_the_call_timeout(priced, server):
    server.answering.clear()
    result = await ask(priced(call_timeout="20ms"))
    assert result.refused["a"].endswith("failed: no answer within callTimeout")


async def test_a_failing_provider_is_left_alone_for_a_while(priced, server):
    world = priced()
    server.failing["EndpointCost"] = grpc.StatusCode.INTERNAL
    for number in range(10):
        reason = (await ask(world, f"p{number}")).refused["a"]
        assert reason.endswith("the provider of rule latency failed: INTERNAL: out of order")
    assert len(server.calls) == world.metric("extender_provider_calls_total", result="failure")
    assert len(server.calls) == FAILURES_TO_OPEN

    server.failing.clear()
    server.costs = {"latency": FREE, "jitter": FREE}
    assert (await ask(world, "other", annotations={"rules": "[{name: jitter}]"})).passed == NODES
    world.advance(OPEN_FOR)
    assert len(await world.woken_once_asked()) == 10
    assert (await ask(world, "p0")).passed == NODES


@pytest.mark.parametrize(
    ("names", "opens"), [("", False), ("latency", False), ("latency,x", True), ("*", True)]
)
async def test_a_rule_fails_open_only_where_the_settings_say_so(priced, server, names, opens):
    server.failing["EndpointCost"] = grpc.StatusCode.UNAVAILABLE
    result = await ask(
        priced(fail_open_rules=names), annotations={"rules": "[{name: latency}, {name: x}]"}
    )
    assert result.passed == (NODES if opens else [])


async def test_failing_open_does_not_lift_a_refusal(priced):
    assert (await ask(priced(fail_open_rules="*"))).passed == []


def service(namespace, name, value="enabled"):
    labels = {
        f"constraint.ciena.com/{role}": value for role in ("provider-x", "underlay-controller")
    }
    return objects.new("Service", name, metadata={"namespace": namespace, "labels": labels})


@pytest.mark.parametrize(
    ("trusted", "services", "expected"),
    [
        ("", [("default", "own")], "own.default"),
        ("", [("default", "own", "disabled")], None),
        ("", [("attacker", "evil")], None),
        ("system", [("attacker", "evil"), ("system", "shared")], "shared.system"),
        ("*", [("system", "shared"), ("another", "first")], "first.another"),
    ],
)
def test_a_service_counts_for_its_own_namespace_unless_trusted(
    make_world, trusted, services, expected
):
    world = make_world(trusted_namespaces=trusted)
    world.add(*(service(*each) for each in services))
    directory = world.cost_sources.directory
    found = [directory.provider("x", "default"), directory.underlay("default")]
    assert found == [
        f"{expected}.svc.cluster.local:{port}" if expected else "" for port in (5309, 9999)
    ]


async def test_a_new_provider_wakes_the_pods_that_lacked_one(world):
    await ask(world, annotations={"rules": "[{name: x}]"})
    world.add(service("attacker", "evil"))
    assert await world.woken() == []
    world.add(service("default", "own"))
    assert await world.woken() == ["p"]
