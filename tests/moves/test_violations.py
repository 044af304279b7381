"""What `extender violations` would do. tests/e2e/test_violations.py has it done."""

import grpc
import msgspec
import pytest

from extender.kube.resources import CONFIG_MAPS
from extender.moves import restraint
from extender.moves.eviction_log import CONFIG_MAP, Eviction, digest
from extender.moves.replacements import PREFER_NO_EVICTION
from extender.pods.policies.conditions import timestamp
from extender.sandbox import objects
from extender.sandbox.api import path_of
from extender.sandbox.objects import merged, offer, policy, target
from tests.support.advice import ask
from tests.support.moves import DEAD, Site

ZONE = "topology.kubernetes.io/zone"
NOW = 1_800_000_000
KINDS = ("CronJob", "Deployment")


@pytest.fixture
def make_site():
    """api-0 runs in zone one, and its peer in zone two, which has the nodes c and d."""

    def make(rule=("topology-distance", "node", "zone"), **settings):
        site = Site(**settings)
        get = site.client.get

        async def time():
            return NOW

        async def get_or_list(path, query=None, timeout=None):
            everything = site.client.objects.values()
            for kind in KINDS:
                if path == path_of(kind, "", ""):
                    return {"items": [each for each in everything if each["kind"] == kind]}
            return await get(path)

        site.client.time, site.client.get = time, get_or_list
        for name, zone in {"a": "one", "b": "one", "c": "two", "d": "two"}.items():
            site.add_node(name, **{ZONE: zone})
        pairing = offer("o", ["p"], target(app="api"), target(app="db"))
        site.add(policy("p", rule), merged(pairing, {"spec": {"violationPolicy": "Evict"}}))
        site.patch("ConstraintPolicyOffer", "o", spec={"grace": "0s"})
        site.write(objects.stateful_set("api", 1))
        site.run("api-0", "a")
        site.run("db-0", "c", schedulerName="default-scheduler")
        return site

    return make


@pytest.fixture
def site(make_site):
    return make_site()


async def row(site, *flags):
    answer = await site.plan("violations", *flags)
    assert answer["status"] == 1
    return answer["pods"][0]


def set_template(site, **spec):
    site.write(merged(site.get("StatefulSet", "api"), {"spec": {"template": {"spec": spec}}}))


def config_map(site, key, **data):
    site.client.objects[CONFIG_MAPS.path(key)] = {"kind": "ConfigMap", "data": data}


async def test_it_names_the_rule_the_peer_and_the_nodes_that_would_cure_it(site):
    found = await row(site)
    assert (found["pod"], found["nodes"], found["action"]) == ("default/api-0", ["c", "d"], "evict")
    (violation,) = found["violations"]
    assert [violation[each] for each in ("offer", "rule", "peer", "peerNode")] == [
        *("o", "topology-distance", "default/db-0", "c")
    ]
    assert "1 pod violates its rules" in (await ask(site, "violations")).text


async def test_it_looks_in_one_namespace_and_exits_0_without_a_violation(site):
    assert (await ask(site, "violations", "-n", "other")).status == 0
    assert (await ask(site, "violations", "-n", "other", "-A")).status == 1
    assert (await ask(site, "violations", "--exit-zero")).status == 0
    site.delete("ConstraintPolicy", "p")
    answer = await site.plan("violations")
    assert (answer["status"], answer["pods"]) == (0, [])
    assert "ConstraintPolicy p does not exist" in answer["unknown"][0]["reasons"][0]


def owned_by(kind):
    return {"metadata": {"ownerReferences": [{"kind": kind, "uid": "x", "controller": True}]}}


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"metadata": {"ownerReferences": []}}, "no controller"),
        (owned_by("DaemonSet"), "DaemonSet"),
        (owned_by("Node"), "static pod"),
        (owned_by("Job"), "lose its work"),
        (owned_by("StatefulSet"), "its StatefulSet has gone"),
        ({"spec": {"priority": 2_000_000_000}}, "system-critical"),
        ({"metadata": {"annotations": {PREFER_NO_EVICTION: ""}}}, PREFER_NO_EVICTION),
        ({"spec": {"volumes": [{"name": "v", "hostPath": {"path": "/data"}}]}}, "hostPath"),
        ({"spec": {"volumes": [{"name": "v", "emptyDir": {}}]}}, "--delete-emptydir-data"),
    ],
)
async def test_a_protected_pod_is_not_evicted(site, change, why):
    site.patch("Pod", "api-0", **change)
    found = await row(site)
    assert (found["curable"], found["action"]) == (True, "none")
    assert why in found["whyNot"]


@pytest.mark.parametrize(
    ("spec", "why"),
    [
        ({"violationPolicy": "Ignore"}, "violationPolicy Ignore"),
        ({"violationPolicy": "Mediate"}, "Mediate never evicts"),
        ({"grace": "5m"}, "its grace ends in 300 s"),
        ({"grace": "soon"}, "no valid grace"),
    ],
)
async def test_the_offer_decides(site, spec, why):
    site.patch("ConstraintPolicyOffer", "o", spec=spec)
    assert why in (await row(site))["whyNot"]


@pytest.mark.parametrize(("allowed", "action"), [(0, "none"), (1, "evict")])
async def test_it_foresees_what_the_disruption_budget_allows(site, allowed, action):
    site.budget("api", allowed)
    assert (await row(site))["action"] == action


async def test_each_offer_s_grace_runs_from_its_own_condition(site):
    site.patch("ConstraintPolicyOffer", "o", spec={"grace": "5m"})
    for origin, age, action in (("o", 299, "none"), ("o", 300, "evict"), ("other", 300, "none")):
        kind = f"scheduling.extender/violation-{digest(f'offer {origin}')}"
        condition = {"type": kind, "lastTransitionTime": timestamp(NOW - age)}
        site.patch("Pod", "api-0", status={"conditions": [condition]})
        assert (await row(site))["action"] == action


async def test_a_cure_needs_cpu_a_ready_node_and_the_template_s_consent(site):
    site.run("large-0", "c", cpu="3990m")
    assert (await row(site))["nodes"] == ["d"]
    set_template(site, nodeSelector={ZONE: "one"})
    assert (await row(site))["nodes"] == []
    set_template(site, nodeSelector=None, nodeName="a")
    assert "no scheduler would place it" in (await row(site))["whyNot"]
    set_template(site, nodeName=None)
    site.patch("Node", "d", status=DEAD)
    found = await row(site)
    assert (found["curable"], found["whyNot"]) == (
        False,
        "its replacement would have no better node",
    )


@pytest.mark.parametrize(
    ("replicas", "cures"), [(["a"], []), (["a", "b"], []), (["a", "d"], ["d"])]
)
async def test_a_pod_goes_only_where_its_data_is(site, replicas, cures):
    site.volume("data", replicas, 1)
    site.patch("LocalVolume", "lv-data", status={"publishedNode": "a"})
    site.run("api-0", "a", "data")
    found = await row(site)
    assert (found["nodes"], found["action"]) == (cures, "evict" if cures else "none")


async def test_no_eviction_if_placement_would_accept_the_bad_node_again(make_site, server):
    site = make_site(("x", "", ""), providers={"x": server.address}, fail_open_rules=["x"])
    server.compliance = lambda _: "Violation"
    server.costs["x"] = {"a": 9, "c": 1}
    assert "could land on a" in (await row(site))["whyNot"]
    server.costs["x"] = {"c": 1}
    assert (await row(site))["action"] == "evict"
    site.add(objects.node("a", labels={ZONE: "one"}) | {"spec": {"unschedulable": True}})
    server.failing["EndpointCost"] = grpc.StatusCode.UNAVAILABLE
    assert not (await row(site))["curable"]


@pytest.mark.parametrize(("age", "action"), [(restraint.DAY - 1, "none"), (restraint.DAY, "evict")])
async def test_a_workload_that_keeps_relapsing_is_left_alone_for_a_day(site, age, action):
    count = restraint.EVICTIONS_PER_MEMBER
    entry = Eviction("default/api-0", "old", "uid-api", NOW - age, (), 1, 1, 1, "", count, True)
    text = msgspec.json.encode(entry).decode()
    config_map(site, CONFIG_MAP, **{f"default.{digest('uid-api')}": text})
    assert (await row(site))["action"] == action


async def test_a_peer_whose_replacement_is_awaited_holds_the_offer_s_other_pods_back(site):
    site.run("db-1", "")
    site.run("db-0", "c")
    offers = (digest("default/offer o"),)
    entry = Eviction("default/db-1", "old", "uid-db", NOW - 9999, offers, 2, 2, 2, "", 1)
    config_map(
        site, CONFIG_MAP, **{f"default.{digest('uid-db')}": msgspec.json.encode(entry).decode()}
    )
    assert (await row(site))["whyNot"] == "the replacement of pod default/db-1 has no node yet"


@pytest.mark.parametrize(
    ("args", "strategy", "suspend", "action"),
    [
        (["--mitigation-grace-period", "1m"], "", False, "none"),
        (["--mitigation-grace-period", "1m"], "", True, "evict"),
        ([], "ConstraintPolicyEvaluation", False, "none"),
        ([], "RemoveDuplicates", False, "evict"),
    ],
)
async def test_it_stands_back_for_turnbuckle_s_descheduler_only(
    site, args, strategy, suspend, action
):
    pod = {"containers": [{"args": args}], "volumes": [{"configMap": {"name": "policy"}}]}
    spec = {"suspend": suspend, "jobTemplate": {"spec": {"template": {"spec": pod}}}}
    site.write(objects.new("CronJob", "descheduler", spec=spec))
    config_map(site, "default/policy", policy=strategy)
    flags = ["--execute"] if action == "none" else []
    assert (await row(site, *flags))["action"] == action
