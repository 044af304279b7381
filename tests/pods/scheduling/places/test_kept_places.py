"""A node of 4 CPU has the data of db-0, which uses 2. A neighbour uses the rest."""

import pytest

from extender.kube.client import ApiError
from extender.kube.fields import Fields
from extender.pods.cluster.pod import read_pod
from extender.sandbox import objects
from extender.sandbox.objects import merged
from tests.support.world import World, scripted_waits

ZONE = "topology.kubernetes.io/zone"
KEPT = "node(s) refused: their room is kept for a pod whose data is there"
REFUSED = {"conditions": [{"type": "PodScheduled", "reason": "Unschedulable"}]}
PATHS = {
    "StatefulSet": "apps/v1",
    "ReplicaSet": "apps/v1",
    "Job": "batch/v1",
    "StrimziPodSet": "core.strimzi.io/v1beta2",
}


def apart_from(app):
    term = {"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": ZONE}
    return {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}


def with_port(number):
    return [{"name": "main", "ports": [{"containerPort": 1, "hostPort": number}]}]


class Site(World):
    kind = "StatefulSet"

    def __init__(self, **settings):
        super().__init__(**settings)
        self.made = 0
        self.nodes()
        for name, zone in zip("abc", "xxy", strict=True):
            self.add(objects.node(name, "4", {ZONE: zone}))
        self.bound("data", ["a"])
        self.controller(spec={"replicas": 1})
        self.pod("neighbour", cpu="2", nodeName="a")

    @property
    def path(self):
        return f"/apis/{PATHS[self.kind]}/namespaces/default/{self.kind.lower()}s/db"

    def controller(self, kind="StatefulSet", **fields):
        self.kind = kind
        self.client.objects[self.path] = {"kind": kind, **fields}

    def member(self, name="db-0", claim="data", cpu="2", **spec):
        self.made += 1
        owner = {"apiVersion": PATHS[self.kind], "kind": self.kind, "name": "db", "uid": "db"}
        metadata = {"uid": f"db{self.made}", "ownerReferences": [owner | {"controller": True}]}
        pod = objects.pod(name, claim, cpu=cpu, labels={"app": "db"}, **spec)
        self.add(merged(pod, {"metadata": metadata}))
        return read_pod(Fields(self.get("Pod", name)))

    async def reviewed(self):
        self.advance(1)
        while await self.service.kept_places.review_next():
            pass

    async def stopped(self, **spec):
        self.member(nodeName="a", **spec)
        self.delete("Pod", "db-0")
        await self.reviewed()

    def open_to(self, cpu="1", **spec):
        return "".join(self.judge(cpu=cpu, **spec).passed)

    @property
    def places(self):
        return list(self.service.kept_places.places)


@pytest.fixture
def site():
    return Site()


async def test_the_place_is_kept_until_the_successor_is_bound(site):
    await site.stopped()
    web = site.pod("web", cpu="1")
    assert (await site.pipeline.filter(web, ["a"])).refused == {"a": KEPT}
    assert await site.pipeline.preempt(web, ["a"]) == []
    successor = site.member()
    assert (site.open_to(), await site.woken()) == ("bc", [])
    assert list((await site.pipeline.filter(successor, ["a"])).passed) == ["a"]
    assert site.open_to() == "bc"
    site.patch("Pod", "db-0", spec={"nodeName": "a"})
    assert site.places == []


async def test_only_what_it_used_is_kept_and_only_from_its_equals_and_below(site):
    await site.stopped(cpu="1", priority=5)
    assert [site.open_to("1"), site.open_to("1001m")] == ["abc", "bc"]
    assert [site.open_to("2", priority=each) for each in (4, 5, 6)] == ["bc", "bc", "abc"]


async def test_pods_in_flight_cannot_take_it_together(site):
    await site.stopped(cpu="1")
    first, second = site.pod("first", cpu="1"), site.pod("second", cpu="1")
    assert list((await site.pipeline.filter(first, ["a", "b"])).passed) == ["a", "b"]
    assert (await site.pipeline.filter(second, ["a"])).parked_by == "place"
    site.patch("Pod", "first", spec={"nodeName": "b"})
    assert await site.woken() == ["second"]


async def test_a_pod_that_the_kubelet_ended_keeps_it_too(site):
    site.member(nodeName="a")
    site.patch("Pod", "db-0", status={"phase": "Failed"})
    site.delete("Pod", "db-0")
    await site.reviewed()
    assert (site.open_to(), len(site.places)) == ("bc", 1)


async def test_host_ports_are_kept(site):
    await site.stopped(containers=with_port(5432))
    assert [site.open_to(containers=with_port(each)) for each in (5432, 80)] == ["bc", "abc"]


async def test_its_zone_is_kept_under_anti_affinity_either_way(site):
    await site.stopped(cpu="0", affinity=apart_from("cache"))
    assert site.open_to(labels={"app": "cache"}) == "c"
    assert site.open_to(affinity=apart_from("db")) == "c"
    assert site.open_to(labels={"app": "web"}, affinity=apart_from("web")) == "abc"


async def test_until_the_controller_has_answered_the_refusal_evicts_nobody(site):
    site.client.failures = [ApiError(500, "busy")]
    await site.stopped()
    assert site.judge(cpu="1", nodes=["a"]).parked_by == "place"
    await site.reviewed()
    assert site.reason(cpu="1", nodes=["a"]) == KEPT


ENDINGS = {
    "a scale-down": lambda site: site.controller(spec={"replicas": 0}),
    "a later first ordinal": lambda site: site.controller(
        spec={"replicas": 1, "ordinals": {"start": 1}}
    ),
    "a deleted workload": lambda site: site.client.objects.pop(site.path),
    "a workload that is being deleted": lambda site: site.controller(
        metadata={"deletionTimestamp": "2026-01-01T00:00:00Z"}, spec={"replicas": 1}
    ),
    "a deleted claim": lambda site: site.delete("PersistentVolumeClaim", "data"),
    "a volume that has moved": lambda site: site.bound("data", ["b"]),
    "a minute": lambda site: site.advance(59),
}


@pytest.mark.parametrize("ending", ENDINGS)
async def test_it_is_given_up_and_the_others_are_woken(site, ending):
    await site.stopped()
    await site.pipeline.filter(site.pod("web", cpu="1"), ["a"])
    await site.reviewed()
    assert await site.woken() == []
    ENDINGS[ending](site)
    await site.reviewed()
    assert (site.places, await site.woken()) == ([], ["web"])


def replica_set(replicas, desired):
    annotations = {"deployment.kubernetes.io/desired-replicas": str(desired)}
    return {"metadata": {"annotations": annotations}, "spec": {"replicas": replicas}}


@pytest.mark.parametrize(
    ("kind", "controller", "kept"),
    [
        ("ReplicaSet", replica_set(1, 1), True),
        ("ReplicaSet", replica_set(0, 1), True),  # The Recreate strategy.
        ("ReplicaSet", replica_set(0, 0), False),
        ("Job", {}, True),
        ("Job", {"status": {"conditions": [{"type": "Complete", "status": "True"}]}}, False),
        ("StrimziPodSet", {}, True),
    ],
)
async def test_other_controllers(site, kind, controller, kept):
    site.controller(kind, **controller)
    await site.stopped()
    assert site.open_to() == ("bc" if kept else "abc")


async def test_a_surge_pod_that_already_runs_is_the_successor(site):
    site.controller("ReplicaSet", **replica_set(0, 1))
    site.member("db-new", cpu="500m", nodeName="a")
    await site.stopped(cpu="1")
    assert site.places == []


async def test_nothing_is_kept_for_a_pod_that_can_go_elsewhere_or_will_not_return(site):
    site.add(
        objects.persistent_volume("nfs", 1, driver="nfs"), objects.bound_claim("nfs", 1, "nfs")
    )
    await site.stopped(claim="nfs")
    site.pod("bare", "data", nodeName="a")
    site.delete("Pod", "bare")
    site.controller("StrimziPodSet")
    site.member(nodeName="a")
    site.patch("Pod", "db-0", status={"phase": "Succeeded"})
    assert site.places == []


async def test_it_can_be_turned_off():
    site = Site(keep_place_for=0)
    await site.stopped()
    assert site.open_to() == "abc"


@pytest.mark.parametrize("cpu", ["4", "400"])
async def test_a_successor_that_asks_for_more_than_is_there_keeps_no_more(site, cpu):
    await site.stopped(cpu="1")
    site.member(cpu=cpu, affinity=apart_from("web"))
    assert [site.open_to("1", labels={"app": "web"}), site.open_to("2")] == ["abc", "bc"]


async def test_pods_that_ran_one_after_another_do_not_add_up(site):
    site.controller("StrimziPodSet")
    for claim in ("one", "two", "three"):
        site.bound(claim, ["a"])
        await site.stopped(claim=claim, cpu="500m")
    assert [site.open_to("1500m"), site.open_to("1501m")] == ["abc", "bc"]


async def test_short_lived_pods_do_not_add_up_for_a_waiting_pod_either(site):
    site.pod("db", "data", cpu="4")
    for _ in range(3):
        site.pod("brief", cpu="500m", nodeName="a")
        site.delete("Pod", "brief")
    assert [site.open_to("1500m"), site.open_to("1501m")] == ["abc", "bc"]


async def test_a_successor_that_has_grown_leaves_its_sibling_s_place_alone(site):
    site.bound("more", ["a"])
    site.controller(spec={"replicas": 2})
    site.member("db-1", "more", cpu="1", nodeName="a")
    await site.stopped(cpu="1")
    site.delete("Pod", "db-1")
    grown = site.member(cpu="2")
    await site.reviewed()
    assert site.reason(pod=grown, nodes=["a"]) == KEPT
    assert site.passing(pod=site.member("db-1", "more", cpu="1")) == ["a"]


async def test_what_frees_up_piece_by_piece_is_a_waiting_pod_s_own(site):
    for name in ("one", "two"):
        site.pod(name, cpu="1", nodeName="a")
    site.pod("db", "data", cpu="2")
    site.delete("Pod", "one")
    assert site.open_to() == "bc"
    site.advance(59)
    site.delete("Pod", "two")
    site.advance(59)
    assert site.open_to() == "bc"
    site.advance(1)
    assert site.open_to() == "abc"


async def test_a_waiting_pod_keeps_nothing_that_was_free_unless_it_can_start(site):
    site.pod("small", cpu="1m", nodeName="a")
    site.pod("db", "data", cpu="3")
    assert site.open_to("1999m") == "abc"
    site.delete("Pod", "small")
    assert [site.open_to("1999m"), site.open_to("2")] == ["abc", "bc"]


@pytest.mark.parametrize(
    "spec",
    [
        {"cpu": "5"},
        {"cpu": "2", "nodeSelector": {"no": "such"}},
        {"cpu": "2", "schedulingGates": [{"name": "later"}]},
        {"cpu": "2", "annotations": {"rules": "["}},
    ],
    ids=["too large", "not admitted", "gated", "refused by us"],
)
async def test_a_waiting_pod_that_could_never_run_there_keeps_nothing(site, spec):
    site.pod("db", "data", **spec)
    site.delete("Pod", "neighbour")
    assert site.open_to("4") == "abc"


async def test_of_two_waiting_pods_one_gets_the_room(site):
    site.bound("more", ["a"])
    older, newer = site.pod("older", "data", cpu="3"), site.pod("newer", "more", cpu="3")
    site.delete("Pod", "neighbour")
    assert (site.passing(pod=older), site.reason(pod=newer, nodes=["a"])) == (["a"], KEPT)


async def test_a_node_that_is_uncordoned_is_first_for_the_pods_whose_data_it_has(site):
    site.patch("Node", "a", spec={"unschedulable": True})
    await site.stopped()
    site.member()
    site.advance(600)
    assert site.places == []
    site.patch("Node", "a", spec={"unschedulable": False})
    assert site.open_to() == "bc"


async def test_a_new_process_finds_the_successors_that_wait(site):
    site.member()
    del site.client.objects[site.path]
    site.restart()
    assert site.open_to() == "bc"


@pytest.mark.parametrize("status", [{}, REFUSED], ids=["new", "retried"])
async def test_kube_scheduler_may_hear_of_the_stop_first(site, status):
    site.member(nodeName="a")
    site.add(merged(objects.pod("web", cpu="1"), {"status": status}))
    web, waits = read_pod(Fields(site.get("Pod", "web"))), scripted_waits(site)
    assert (await site.pipeline.filter(web, ["a"])).parked_by == "place"
    assert list((await site.pipeline.filter(web, ["a", "b"])).passed) == ["b"]
    assert waits.timeouts
    site.delete("Pod", "db-0")
    await site.reviewed()
    assert (await site.pipeline.filter(web, ["a"])).refused == {"a": KEPT}


async def test_if_nothing_leaves_kube_scheduler_is_believed(site):
    site.member(nodeName="a")
    web, _ = site.pod("web", cpu="1"), scripted_waits(site)
    assert (await site.pipeline.filter(web, ["a"])).parked
    site.advance(10)
    assert await site.woken() == ["web"]
    assert list((await site.pipeline.filter(web, ["a"])).passed) == ["a"]
