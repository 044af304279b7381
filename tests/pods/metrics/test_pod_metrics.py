"""Waiting pods are counted under the causes of `extender pending`."""

from collections import Counter

import msgspec
import pytest

from extender.pods.metrics import gauges, pods
from extender.pods.volumes.move_records import MOVES, Step, StepVolume
from extender.sandbox.objects import GIB
from tests.support.advice import by_pod
from tests.support.metrics import surveyed
from tests.support.moves import DEAD

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
UNREACHABLE = {"taints": [{"key": "node.kubernetes.io/unreachable", "effect": "NoSchedule"}]}


def needing(**term):
    term |= {"labelSelector": {"matchLabels": {"app": "db"}}, "topologyKey": "zone"}
    return {"podAffinity": {REQUIRED: [term]}}


async def test_the_causes_are_those_of_pending(site):
    for name in ("dead", "gone", "closed"):
        site.add_node(name)
        site.volume(name, [name], 1)
        site.pod(name, name)
    site.patch("Node", "dead", status=DEAD, spec=UNREACHABLE)
    site.patch("Node", "closed", spec={"unschedulable": True})
    site.delete("Node", "gone")
    for name, gib in {"huge": 900, "made": 1, "pinned": 1, "bypass": 1}.items():
        site.claim(name, gib)
        site.pod(name, name, nodeName="a" if name == "bypass" else None)
    site.select("made", "a")
    site.select("pinned", "closed")
    site.claim("classless", 1, "nothing")
    site.volume("single", ["a"], 1)
    site.patch("PersistentVolumeClaim", "single", spec={"accessModes": ["ReadWriteOncePod"]})
    site.run("owner", "a", "single")
    site.run("peer", "b")
    site.volume("on-c", ["c"], 1)
    near = {"rules": "[{name: topology-distance, limit: node}]", "peers": "app=peer"}
    site.pod("torn", "on-c", annotations=near)
    for name in ("classless", "single", "missing"):
        site.pod(name, name)
    site.pod("greedy", cpu="9")
    site.pod("greedy-too", cpu="9", schedulerName="default-scheduler")
    site.pod("picky", nodeSelector={"no": "such"})
    site.pod("gated", schedulingGates=[{"name": "x"}])
    site.pod("lonely", affinity=needing())
    site.pod("lost", schedulerName="nobody")
    site.pod("next")
    counted = (await surveyed(site)).values("pending_pods")
    assert counted == Counter(each["cause"] for each in (await by_pod(site, "pending")).values())
    assert (len(counted), counted["cpu"]) == (17, 2)
    assert (site.client.patched, site.context.ledger.tentative) == ([], {})


async def test_a_pod_that_needs_namespaces_labels_gets_no_wrong_cause(site):
    site.run("db", "a")
    site.pod("web", affinity=needing(namespaceSelector={"matchLabels": {"team": "x"}}))
    assert (await surveyed(site)).values("pending_pods") == {"not-judged": 1}


async def test_a_crowd_is_judged_in_turns_and_always_counted_in_full(site, monkeypatch):
    monkeypatch.setattr(pods, "MOST_JUDGED", 2)
    for number in range(3):
        site.pod(f"p{number}", cpu="9")
    scraper = await surveyed(site)
    assert scraper.values("pending_pods") == {"cpu": 2, "not-judged": 1}
    assert (await scraper.survey()).values("pending_pods") == {"cpu": 3}
    site.add_node("large", cpu="64")
    assert (await scraper.survey()).values("pending_pods") == {"cpu": 1, "unknown": 2}
    assert (await scraper.survey()).values("pending_pods") == {"unknown": 3}
    site.patch("Pod", "p0", spec={"nodeName": "large"})
    site.delete("Pod", "p1")
    assert (await scraper.survey()).values("pending_pods") == {"unknown": 1}


async def test_bytes_count_each_claim_once_with_its_replicas_until_it_has_a_node(site):
    site.claim("shared", 200)
    site.claim("pair", 150, "mirrored")
    site.claim("fast", 7, "ssd")
    site.claim("placed", 1)
    site.claim("unused", 1)
    site.volume("bound", ["a"], 1)
    site.select("placed", "a")
    site.pod("one", "shared", "pair", "bound")
    site.pod("two", "shared", "fast", "placed")
    assert (await surveyed(site)).gib("pending_bytes") == {"HDD": 500, "SSD": 7}


@pytest.mark.parametrize("most_named", [1, 50])
async def test_stranded_pods_are_counted_once_by_their_dead_node(site, most_named, monkeypatch):
    monkeypatch.setattr(gauges, "MOST_NAMED", most_named)
    for name, nodes in {"on": "a", "both": "ab", "waits": "b", "spare": "ac", "well": "c"}.items():
        site.volume(name, list(nodes), 1)
        site.run(name, nodes if name in ("on", "well") else None, name)
    site.run("stateless", "a")
    scraper = await surveyed(site)
    assert scraper.values("stranded_pods") == {}
    site.patch("Node", "a", status=DEAD)
    site.delete("Node", "b")
    second = "b" if most_named > 1 else gauges.OTHERS
    assert (await scraper.survey()).values("stranded_pods") == {"a": 2, second: 1}


async def test_a_step_counts_once_however_many_volumes_record_it(site):
    def record(names, started):
        volumes = tuple(StepVolume(f"pv-{n}", f"default/{n}", "uid", f"lv-{n}", GIB) for n in names)
        for name in names:
            site.volume(name, ["a"], 1, migrating=name == started)
            step = Step("drain", "migrate", "a", "b", volumes=volumes, started=name == started)
            annotations = {MOVES: msgspec.json.encode([step]).decode()}
            site.patch("PersistentVolume", f"pv-{name}", metadata={"annotations": annotations})

    record(["data", "logs"], started="data")
    record(["later"], started=None)
    scraper = await surveyed(site)
    steps = {("drain", "a", "started"): 1, ("drain", "a", "planned"): 1}
    assert scraper.values("move_steps") == steps
    assert scraper.values("migrating_volumes") == {"lv-data": 1}
    site.delete("LocalVolume", "lv-data")
    site.delete("PersistentVolume", "pv-later")
    assert (await scraper.survey()).values("migrating_volumes") == {}
    assert scraper.values("move_steps") == steps | {("drain", "a", "planned"): 0}
