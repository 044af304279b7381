"""A restarted extender does not give away the room of a write that is still on its way."""

from collections import Counter

import pytest

from extender.sandbox import objects
from extender.sandbox.objects import SELECTED_NODE
from tests.support.crowds import URGENT
from tests.support.gates import both_ways
from tests.support.slow_webhook import slow_claim_writes
from tests.support.waiting import eventually
from tests.support.wishes import HOSTNAME


@pytest.fixture
async def webhook(cluster, tmp_path):
    async with slow_claim_writes(cluster.api, tmp_path, SELECTED_NODE, delay=6) as webhook:
        yield webhook


async def one_pod_for_each(cluster, nodes, prefix, **spec):
    for node in nodes:
        claim = objects.claim(f"{prefix}-{node}", "60Gi")
        await cluster.submit([claim], nodeSelector={HOSTNAME: node}, **spec)


@both_ways
async def test_a_restart_overfills_nothing_while_a_webhook_delays_the_writes_to_claims(
    cluster, webhook
):
    nodes = await cluster.add_nodes(3, 100)
    await cluster.start()
    webhook.counting.clear()  # However slow the restart is, the writes land after it.
    await one_pod_for_each(cluster, nodes, "early")
    await eventually(lambda: len(webhook.delayed) == 3, "kube-scheduler to write to the claims")
    await cluster.restart_extender()
    webhook.counting.set()
    await one_pod_for_each(cluster, nodes[:1], "rival")
    # A preemptor's nomination gives way to an urgent pod. A binding's must not.
    await one_pod_for_each(cluster, nodes[1:], "urgent", **URGENT)

    await cluster.bound(3)
    await eventually(lambda: not webhook.delayed, "every write to land")
    await cluster.metric_reaches("extender_holds", 0)
    sent = Counter((await cluster.selected_nodes()).values())
    assert (sent, cluster.storage.overfills) == (dict.fromkeys(nodes, 1), [])
