"""fit with operators' resources, quotas, LimitRanges, update strategies and classes."""

import pytest

from extender.advice.release.rollouts import RollingUpdate
from extender.errors import CommandError
from extender.sandbox import csi, objects
from extender.sandbox.objects import GIB, merged
from tests.support.advice import ask, by_pod
from tests.support.csi import CsiWorld
from tests.support.random_clusters import HOST, REQUIRED, ZONE
from tests.support.random_releases import controller, with_image
from tests.support.world import NODES

WEB = controller("Deployment", "web", objects.pod("p"))


def custom(version, kind, name, labels=None, **spec):
    metadata = {"name": name, "labels": labels or {}}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}


def postgres(size="60Gi", instances=3, **spec):
    storage = {"size": size, "storageClass": "ssd"}
    return custom(
        "postgresql.cnpg.io/v1", "Cluster", "pg", instances=instances, storage=storage, **spec
    )


def node_pool(name, replicas, *sizes, **spec):
    volumes = [
        {"id": at, "type": "persistent-claim", "size": size, "class": "ssd"}
        for at, size in enumerate(sizes)
    ]
    spec |= {"replicas": replicas, "storage": {"type": "jbod", "volumes": volumes}}
    labels = {"strimzi.io/cluster": "k"}
    return custom("kafka.strimzi.io/v1beta2", "KafkaNodePool", name, labels, **spec)


def kafka(**shared):
    return custom("kafka.strimzi.io/v1beta2", "Kafka", "k", kafka=shared)


@pytest.fixture
def outcome(world, file):
    """Each pod's node, or else the rule of its first cause."""

    async def of(*documents, world=world):
        pods = await by_pod(world, "fit", "-f", file(*documents))
        return {name: each["node"] or each["causes"][0]["rule"] for name, each in pods.items()}

    return of


async def test_a_postgres_cluster_that_is_too_large_fails_the_release(world, file, outcome):
    assert (await ask(world, "fit", "-f", file(postgres("5Ti"), WEB))).status == 1
    assert await outcome(postgres("5Ti")) == {
        "pg-1": "capacity",
        "pg-2": "rollout",
        "pg-3": "rollout",
    }


async def test_postgres_instances_have_all_their_claims_and_their_anti_affinity(
    world, file, outcome
):
    small = {"size": "1Gi", "storageClass": "ssd"}
    cluster = postgres("1Gi", walStorage=small, tablespaces=[{"name": "idx", "storage": small}])
    first = (await by_pod(world, "fit", "-f", file(cluster)))["pg-1"]
    assert first["volumes"] == [
        {"claim": f"default/pg-1{suffix}", "nodes": ["a"]} for suffix in ("", "-wal", "-tbs-idx")
    ]
    assert (await outcome(postgres("1Gi", 4)))["pg-4"] in NODES
    required = postgres("1Gi", 4, affinity={"podAntiAffinityType": "required"})
    assert (await outcome(required))["pg-4"] == "pod-affinity"


async def test_postgres_has_its_scratch_volume_and_the_recommended_labels(outcome):
    scratch = {"volumeClaimTemplate": {"spec": objects.claim("", "50Gi", "ssd")["spec"]}}
    assert await outcome(postgres("60Gi", 1, ephemeralVolumeSource=scratch)) == {"pg-1": "capacity"}
    term = {"labelSelector": {"matchLabels": {"app.kubernetes.io/name": "postgresql"}}}
    apart = {"additionalPodAntiAffinity": {REQUIRED: [term | {"topologyKey": HOST}]}}
    assert (await outcome(postgres("1Gi", 4, affinity=apart)))["pg-4"] == "pod-affinity"


async def test_postgres_fills_gaps_in_its_serials_and_hibernates(world, outcome):
    world.bound("pg-2", ["b"], 1, pool_class="SSD")
    assert list(await outcome(postgres("1Gi"))) == ["pg-1", "pg-2", "pg-3"]
    asleep = {"metadata": {"annotations": {"cnpg.io/hibernation": "on"}}}
    assert await outcome(merged(postgres("1Gi"), asleep)) == {}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"metadata": {"annotations": {"cnpg.io/podPatch": "[]"}}}, "what cnpg.io/podPatch does"),
        ({"spec": {"bootstrap": {"recovery": {"volumeSnapshots": {}}}}}, "where the snapshots"),
    ],
)
async def test_what_only_the_operator_knows_is_not_judged(world, file, change, words):
    assert (
        f"Not judged: {words}"
        in (await ask(world, "fit", "-f", file(merged(postgres(), change)))).text
    )


async def test_an_operator_s_claims_grow_only_where_there_is_room(world, file):
    world.bound("pg-2", ["b"], 60, pool_class="SSD")
    for size, problems in [("90Gi", 0), ("900Gi", 1)]:
        answer = (await ask(world, "fit", "-f", file(postgres(size, 1)), "-o", "json")).json
        assert [each["pod"] for each in answer["pods"]] == ["default/pg-2"]
        assert len(answer["claims"]) == problems
    offline = merged(postgres("900Gi", 1), {"spec": {"storage": {"resizeInUseVolumes": False}}})
    assert (await ask(world, "fit", "-f", file(offline), "-o", "json")).json["claims"] == []


async def test_node_pools_share_ids_and_inherit_from_their_kafka(world, file, outcome):
    large = kafka(resources={"requests": {"cpu": "3"}})
    pools = node_pool("a", 2, "1Gi", "2Gi"), node_pool("b", 2, "1Gi")
    assert list((await outcome(large, *pools)).items())[-1] == ("k-b-3", "cpu")
    pods = await by_pod(world, "fit", "-f", file(large, pools[0], node_pool("b", 2, resources={})))
    assert all(each["node"] for each in pods.values())
    claims = [each["claim"] for each in pods["k-a-1"]["volumes"]]
    assert claims == ["default/data-0-k-a-1", "default/data-1-k-a-1"]
    racked = kafka(rack={"topologyKey": ZONE})
    pools = (node_pool(role, 1, "1Gi", roles=[role]) for role in ("broker", "controller"))
    found = await outcome(racked, *pools)
    assert (found["k-broker-0"], found["k-controller-1"] in NODES) == ("node-affinity", True)


async def test_a_pool_replaces_only_the_parts_of_the_template_that_it_has(outcome):
    apart = {"labelSelector": {"matchLabels": {"team": "x"}}, "topologyKey": HOST}
    shared = kafka(template={"pod": {"affinity": {"podAntiAffinity": {REQUIRED: [apart]}}}})
    for part, last in (("podSet", ["pod-affinity"]), ("pod", NODES)):
        pool = node_pool("a", 4, template={part: {"metadata": {"labels": {"any": "label"}}}})
        pool["metadata"]["labels"]["team"] = "x"
        assert (await outcome(shared, pool))["k-a-3"] in last


async def test_node_ids_come_and_go_as_the_annotations_say(world, outcome):
    labels = {"strimzi.io/name": "k-kafka", "strimzi.io/pool-name": "a"}
    for number in range(3):
        world.pod(f"k-a-{number}", labels=labels, nodeName="a")
    ids = {"strimzi.io/remove-node-ids": "[1-0]", "strimzi.io/next-node-ids": "[2, 20-30]"}
    for replicas, expected in ((2, [0, 2]), (4, [0, 1, 2, 20])):
        pool = merged(node_pool("a", replicas), {"metadata": {"annotations": ids}})
        assert list(await outcome(kafka(), pool)) == [f"k-a-{each}" for each in expected]


async def test_a_kafka_is_not_judged_by_the_pools_of_another(world, file):
    other = merged(kafka(), {"metadata": {"name": "other"}})
    answer = await ask(world, "fit", "-f", file(kafka(), other, node_pool("a", 1)))
    assert "the brokers of Kafka other" in answer.text
    assert "the brokers of Kafka k" not in answer.text


@pytest.mark.parametrize("beside", [[], [WEB]])
async def test_a_resource_that_may_make_pods_has_its_own_status(world, file, beside):
    path = file(custom("db.example/v1", "Redis", "r"), *beside)
    answer = await ask(world, "fit", "-f", path)
    assert answer.status == 3
    assert "Not judged: an operator may make pods for 1 Redis (db.example)" in answer.text


@pytest.mark.parametrize(
    ("spec", "runs"),
    [
        ({"hard": {"pods": "2"}}, 2),
        ({"hard": {"cpu": "1500m"}}, 1),
        ({"hard": {"limits.memory": "1Ti"}}, 0),
        ({"hard": {"persistentvolumeclaims": "1"}}, 1),
        ({"hard": {"ssd.storageclass.storage.k8s.io/requests.storage": "25Gi"}}, 2),
        ({"hard": {"hdd.storageclass.storage.k8s.io/requests.storage": "0"}}, 3),
        ({"hard": {"pods": "0"}, "scopes": ["BestEffort"]}, 3),
        ({"hard": {"pods": "1"}, "scopes": ["NotTerminating"]}, 1),
    ],
)
async def test_a_quota_admits_only_so_many(outcome, spec, runs):
    claim = objects.claim("d", "10Gi", "ssd")
    database = controller("StatefulSet", "db", objects.pod("p", cpu="1"), claim, replicas=3)
    found = list((await outcome(objects.new("ResourceQuota", "q", spec=spec), database)).values())
    assert found == [*NODES[:runs], *["quota", "rollout", "rollout"][: 3 - runs]]


async def test_a_quota_refuses_the_release_s_own_objects(outcome):
    quota = objects.new("ResourceQuota", "q", spec={"hard": {"count/deployments.apps": "1"}})
    with pytest.raises(CommandError, match=r"has 0 of count/deployments\.apps left"):
        await outcome(quota, WEB, controller("Deployment", "second", objects.pod("p")))


@pytest.mark.parametrize(
    "item",
    [
        {"type": "Container", "min": {"cpu": "2"}},
        {"type": "Container", "default": {"cpu": "500m"}},
        {"type": "Pod", "max": {"memory": "1Gi"}},
        {"type": "PersistentVolumeClaim", "max": {"storage": "5Gi"}},
    ],
)
async def test_a_limit_range_refuses_what_is_out_of_bounds(outcome, item):
    database = controller("StatefulSet", "db", objects.pod("p", cpu="1"), objects.claim("d", "9Gi"))
    ranges = objects.new("LimitRange", "r", spec={"limits": [item]})
    assert await outcome(ranges, database) == {"db-0": "admission"}


@pytest.mark.parametrize(
    ("surge", "unavailable", "steps"),
    [(1, 0, "+x -b +y -a"), (0, 1, "-b +x -a +y"), (1, 1, "-b +x +y -a")],
)
def test_a_rolling_update_stays_within_its_bounds(surge, unavailable, steps):
    seen = []
    rollout = RollingUpdate([], ["-a", "-b"], "xy", surge, unavailable)
    for batch in rollout.batches(seen.append, None):
        seen += [f"+{key}" for key in batch]
    assert " ".join(seen) == steps


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ({}, {"db-0": "rollout", "db-1": "cpu"}),
        ({"rollingUpdate": {"partition": 1}}, {"db-0": "a", "db-1": "cpu"}),
        ({"type": "OnDelete"}, {"db-0": "a", "db-1": "b"}),
    ],
)
async def test_a_stateful_set_is_updated_from_its_last_member(world, outcome, strategy, expected):
    owner = {"ownerReferences": [{"kind": "StatefulSet", "uid": "db", "controller": True}]}
    for at, node in enumerate("ab"):
        pod = objects.pod(f"db-{at}", labels={"app": "db"}, nodeName=node)
        world.add(merged(pod, {"metadata": owner}))
    database = controller(
        "StatefulSet", "db", objects.pod("p"), replicas=2, updateStrategy=strategy
    )
    assert await outcome(with_image(database, resources={"requests": {"cpu": "9"}})) == expected


@pytest.mark.parametrize("storage_class", ["lvm", "hdd", "mirrored"])
async def test_each_order_starts_from_the_same_cluster(file, storage_class):
    """The release fills every pool, so it would fail if a trial left anything behind."""
    world = CsiWorld()
    world.nodes(100, ["a", "b"])
    count = {"lvm": 3, "hdd": 2, "mirrored": 1}[storage_class]
    claim = objects.claim("d", "100Gi", storage_class)
    database = controller("StatefulSet", "db", objects.pod("p"), claim, replicas=count)
    answer = await ask(world, "fit", "-f", file(database, WEB))
    assert answer.status == 0, answer.text


async def test_a_pod_that_loses_in_one_order_is_at_risk(world, file):
    picky = controller("Deployment", "picky", objects.pod("p", cpu="3", nodeSelector={HOST: "a"}))
    easy = controller("Deployment", "easy", objects.pod("p", cpu="3"))
    answer = await ask(world, "fit", "-f", file(picky, easy))
    assert answer.status == 1
    assert answer.text.startswith("1 of 2 pods fit in the worst order; at risk: default/picky")


async def test_an_immediate_volume_may_be_made_where_its_pod_cannot_run(outcome):
    world = CsiWorld()
    world.add(csi.csi_class("now") | {"volumeBindingMode": "Immediate"})
    claim = objects.claim("data", GIB, "now")
    assert await outcome(claim, objects.pod("p", "data"), world=world) == {"p": "a"}
    picky = objects.pod("p", "data", nodeSelector={HOST: "a"})
    assert await outcome(claim, picky, world=world) == {"p": "immediate"}


async def test_a_new_class_on_unknown_pools_is_not_judged(file):
    own = csi.csi_class("nvme", **{"topolvm.io/device-class": "nvme"})
    path = file(own, objects.claim("data", GIB, "nvme"), objects.pod("p", "data"))
    answer = await ask(CsiWorld(), "fit", "-f", path)
    assert (answer.status, "the room for StorageClass nvme" in answer.text) == (3, True)


async def test_of_two_default_classes_of_one_age_the_first_by_name_wins(world, file):
    default = {"storageclass.kubernetes.io/is-default-class": "true"}
    for name in ("ssd", "hdd"):
        marked = {"annotations": default, "creationTimestamp": "2026-01-01T00:00:00Z"}
        world.patch("StorageClass", name, metadata=marked)
    path = file(objects.claim("data", "150Gi", None), objects.pod("p", "data"))
    assert (await by_pod(world, "fit", "-f", path))["p"]["node"] == "a"


async def test_a_misspelt_kind_of_an_installed_operator_is_refused(outcome):
    with pytest.raises(CommandError, match="did you mean VolumeSnapshot"):
        await outcome(custom("snapshot.storage.k8s.io/v1", "VolumeSnapshots", "s"), WEB)
