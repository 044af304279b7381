import subprocess
import sys
from pathlib import Path

import pytest

from extender.sandbox import objects
from extender.sandbox.objects import GIB, offer, policy, target
from extender.sandbox.outcomes import decided, outcome_of, placed
from extender.sandbox.process import Process, free_port
from tests.support.providers import StandInServer, serving
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]
TURNBUCKLE = {"schedulerName": "constraint-policy-scheduler"}
LATENCY = {"rules": "[{name: latency, request: 5, limit: 10}]"}


async def refused_with(api, name, words):
    async def found():
        return words in outcome_of(await api.get("Pod", name)).refusal

    await eventually(found, f"pod {name} to be refused with {words!r}")


async def test_an_offer_a_named_policy_and_inline_rules_each_place_a_pod(cluster, server):
    await cluster.add_nodes(4, 1)
    table = {"latency": (10, 40, -1), "jitter": (3, 21, 1), "b": (10, 20, 0), "c": (30, 2, 0)}
    server.costs = {
        rule: dict(zip(["n1", "n2", "n3"], row, strict=True)) for rule, row in table.items()
    }
    for name, rules in {"a": ["latency", "jitter"], "b": ["b"], "c": ["c"]}.items():
        await cluster.api.create(
            policy(name, *((rule, "1", "2") for rule in rules)),
            offer(name, [name], target(app="offered")),
        )
    await cluster.start(*(f"--provider={rule}={server.address}" for rule in table))
    await cluster.api.create(
        objects.pod("offered", labels={"app": "offered"}, **TURNBUCKLE),
        objects.pod("named", annotations={"policies": "b"}, **TURNBUCKLE),
        objects.pod(
            "inline", annotations={"rules": "[{name: c}, {name: latency}, {name: jitter}]"}
        ),
    )
    assert await cluster.bound(3) == {"offered": "n1", "named": "n3", "inline": "n1"}


async def test_a_pod_starts_by_itself_once_its_policy_exists_and_its_provider_relents(
    cluster, server
):
    await cluster.add_nodes(3, 1)
    await cluster.start(f"--provider=latency={server.address}")
    await cluster.api.create(objects.pod("p", annotations={"policies": "fast"}))
    await refused_with(cluster.api, "p", "ConstraintPolicy fast does not exist")
    await cluster.api.create(policy("fast", ("latency", "5", "10")))
    await refused_with(cluster.api, "p", "rule latency (limit 10) is not met")
    server.costs["latency"] = {"n2": 1}
    assert await placed(cluster.api, "p") == "n2"


async def test_a_hanging_provider_holds_up_only_its_own_pods(cluster, server):
    await cluster.add_nodes(3, 1)
    server.costs["latency"] = {"n1": 1}
    server.answering.clear()
    await cluster.start(f"--provider=latency={server.address}", "--call-timeout=10m")
    await cluster.create_all(objects.pod(f"stuck{n}", annotations=LATENCY) for n in range(30))
    await cluster.create_all(objects.pod(f"free{n}") for n in range(30))
    assert (await cluster.bound(30)).keys() == {f"free{n}" for n in range(30)}
    await refused_with(cluster.api, "stuck0", "waiting for the provider of rule latency")
    server.answering.set()
    assert (await cluster.bound(60))["stuck29"] == "n1"


async def test_running_out_of_retries_posts_an_event(cluster, server):
    await cluster.add_nodes(1, 1)
    flags = ["--min-delay-on-failure=50ms", "--num-retries-on-failure=2"]
    await cluster.start(f"--provider=latency={server.address}", *flags)
    await cluster.api.create(objects.pod("p", annotations=LATENCY))
    assert (await cluster.event("RetriesExhausted"))["involvedObject"]["name"] == "p"
    assert await cluster.metric('extender_wakeups_total{cause="timer"}') == 2


async def test_a_conflict_between_a_volume_and_a_policy_shows_in_the_reason(cluster, server):
    await cluster.add_nodes(3, 10)
    await cluster.storage.add_volume("data", GIB, ["n0"])
    server.costs["latency"] = {"n0": -1, "n1": 1, "n2": 1}
    await cluster.start(f"--provider=latency={server.address}")
    await cluster.api.create(objects.pod("p", "data", annotations=LATENCY))
    await refused_with(cluster.api, "p", "1 node(s) refused by the pod's annotations: rule latency")
    refusal = (await decided(cluster.api, ["p"]))["p"].refusal
    assert "2 node(s) refused claim data: no replica of its volume is there" in refusal


@pytest.mark.parametrize("claims", [False, True], ids=["plain", "with new claims"])
async def test_peers_that_arrive_together_share_a_zone(cluster, claims):
    for number in range(12):
        node = objects.zoned_node(f"n{number}", f"zone{number % 6}")
        await cluster.storage.add_node(f"n{number}", node, HDD=100 * GIB)
    await cluster.start()
    names = [f"team{team}-{member}" for member in range(3) for team in range(6)]
    await cluster.create_all(objects.claim(name, "1Gi") for name in names)
    rules = "[{name: topology-distance, request: zone, limit: zone}]"
    await cluster.create_all(
        objects.pod(
            name,
            *[name] * claims,
            labels={"app": name[:5]},
            annotations={"rules": rules, "peers": f"app={name[:5]}"},
        )
        for name in names
    )
    nodes = await cluster.bound(len(names))
    assert len({(name[:5], int(node[1:]) % 6) for name, node in nodes.items()}) == 6


async def test_a_provider_is_found_by_its_service(cluster):
    await cluster.add_nodes(3, 1)
    # gRPC resolves every name under .localhost to loopback by itself.
    await cluster.start("--cluster-domain=localhost")
    await cluster.api.create(objects.pod("p", annotations=LATENCY))
    await refused_with(cluster.api, "p", "rule latency has no provider")
    labels = {"constraint.ciena.com/provider-latency": "enabled"}
    async with serving(StandInServer(), port=5309) as server:
        server.costs["latency"] = {"n1": 0}
        spec = {"clusterIP": "None"}
        await cluster.api.create(
            objects.new("Service", "s", metadata={"labels": labels}, spec=spec)
        )
        try:
            assert await placed(cluster.api, "p") == "n1"
        finally:
            await cluster.api.delete("Service", "s")


async def test_the_manual_s_example_provider(cluster, tmp_path):
    generate = [
        "-m",
        "grpc_tools.protoc",
        f"--python_out={tmp_path}",
        f"--grpc_python_out={tmp_path}",
    ]
    source = ["-I", ROOT / "extender/pods/policies/wire", "ruleprovider.proto"]
    subprocess.run([sys.executable, *generate, *source], check=True)
    (tmp_path / "provider.py").write_text((ROOT / "docs/examples/provider.py").read_text())
    address = f"127.0.0.1:{free_port()}"
    provider = Process("provider", [sys.executable, tmp_path / "provider.py", address], tmp_path)
    cluster.plane.processes.append(provider)
    provider.start()

    await cluster.add_nodes(4, 1, cpu="1")
    await cluster.start(f"--provider=latency={address}")
    await cluster.api.create(
        objects.pod("db", cpu="1", labels={"app": "db"}, nodeName="n0"),
        objects.pod(
            "web", annotations={"rules": "[{name: latency, limit: 10ms}]", "peers": "app=db"}
        ),
    )
    assert await placed(cluster.api, "web") == "n1"


async def test_an_edit_that_puts_an_offer_over_a_limit_binds_none_of_its_pods(cluster):
    api = cluster.api
    await cluster.add_nodes(2, 1)
    await api.create(
        policy("beside", ("topology-distance", "node", "node")),
        offer("o", ["beside"], target(app="web"), target(app="db")),
        objects.pod("db", labels={"app": "db"}, nodeName="n0"),
        objects.pod("web", labels={"app": "web"}, nodeSelector={"kubernetes.io/hostname": "n1"}),
    )
    await cluster.start()
    await refused_with(api, "web", "rule topology-distance (limit node) is not met")
    await api.patch("ConstraintPolicyOffer", "o", {"spec": {"policies": ["beside"] * 1001}})
    await api.create(objects.pod("second", labels={"app": "web"}), objects.pod("uncovered"))
    await refused_with(api, "second", "default/o cannot be read: spec.policies has over 1,000")
    await placed(api, "uncovered")
    await api.patch("ConstraintPolicyOffer", "o", {"spec": {"policies": ["beside"]}})
    assert await placed(api, "second") == "n0"
    assert not outcome_of(await api.get("Pod", "web")).node
