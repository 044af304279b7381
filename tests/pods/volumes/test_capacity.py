import pytest

from extender.engine.scores import WHOLE
from extender.sandbox import objects
from extender.sandbox.objects import GIB, MIB
from extender.sandbox.pools import Pool, storage_node
from tests.support.world import NODES, volume_of


def fits(world, pool, *sizes):
    world.add(storage_node("a", {"HDD": pool}))
    world.add(*(objects.claim(f"c{at}", size) for at, size in enumerate(sizes)))
    return world.passing(*(f"c{at}" for at in range(len(sizes))), nodes=["a"]) == ["a"]


@pytest.mark.parametrize(
    ("pool", "sizes", "expected"),
    [
        pytest.param(Pool(20 * GIB), ["5Gi"], True, id="a Pending claim is not waited for"),
        pytest.param(Pool(20 * GIB), ["20Gi"], True, id="equality fits"),
        pytest.param(Pool(20 * GIB), [20 * GIB + 1], False, id="one byte more does not"),
        pytest.param(Pool(20 * GIB), ["10Gi", "10Gi"], True, id="a sum that fits"),
        pytest.param(Pool(20 * GIB), ["11Gi", "10Gi"], False, id="each fits but the sum does not"),
        pytest.param(Pool(12 * MIB), ["5Mi", "5Mi"], False, id="each is rounded up to 4Mi"),
        pytest.param(
            Pool(20 * GIB, {"volume": 10 * GIB, "snapshot": 8 * GIB}),
            ["5Gi"],
            False,
            id="snapshots use space",
        ),
        pytest.param(Pool(GIB, {"v": MIB}, slots=2), ["4Mi"], True, id="the last slot"),
        pytest.param(Pool(GIB, {"v": MIB}, slots=2), ["4Mi", "4Mi"], False, id="too few slots"),
        pytest.param(Pool(0), ["4Mi"], False, id="an empty pool"),
    ],
)
def test_new_claims_fit_or_not(world, pool, sizes, expected):
    assert fits(world, pool, *sizes) is expected


def test_each_limit_has_its_own_reason(world):
    world.add(
        storage_node("full", {"HDD": Pool(GIB)}),
        storage_node("crowded", {"HDD": Pool(20 * GIB, slots=0)}),
        storage_node("ssd-only", {"SSD": Pool(20 * GIB)}),
    )
    world.nodes(names=["limited"])
    limit = {"LocalStorage_PoolHDD": {"volumeCapacityBytesLimit": GIB}}
    world.patch("LocalStorageNode", "limited", status={"pools": limit})
    world.node("resting", state="Maintain")
    world.claim("data", 1.5)
    expected = {
        "full": "not enough free space in the HDD pool for 1.5Gi",
        "crowded": "the HDD pool has reached its volume count limit",
        "ssd-only": "no HDD pool",
        "limited": "larger than the HDD pool's limit for one volume",
        "resting": "the LocalStorageNode is not Ready",
    }
    assert world.judge("data", nodes=list(expected)).refused == {
        node: f"node(s) refused claim data: {why}" for node, why in expected.items()
    }


def test_each_pool_is_summed_by_itself(world):
    world.add(
        storage_node("a", {"HDD": Pool(20 * GIB)}),
        storage_node("b", {"SSD": Pool(20 * GIB)}),
        storage_node("c", {"HDD": Pool(20 * GIB), "SSD": Pool(20 * GIB)}),
    )
    world.claim("slow", 15)
    world.claim("fast", 15, "ssd")
    assert world.passing("fast") == ["b", "c"]
    assert world.passing("slow", "fast") == ["c"]


def test_a_claim_with_no_candidate_is_not_rescued_by_the_next(world):
    world.nodes()
    world.claim("fast", 1, "ssd")
    world.claim("slow", 1)
    assert "no SSD pool" in world.reason("fast", "slow")


def test_a_bound_claim_is_not_added_to_the_demand(world):
    world.node("a", 20, **{"lv-old": 12})
    world.bound("old", ["a"], 12)
    world.claim("new", 5)
    assert world.passing("old", "new") == ["a"]


def test_a_claim_mounted_twice_counts_once(world):
    world.nodes()
    world.claim("data", 15)
    assert world.passing("data", "data") == NODES


def test_a_pending_claim_that_the_node_already_lists_counts_once(world):
    world.claim("data", 15)
    world.node("a", 20, **{volume_of("data"): 15})
    assert world.passing("data") == ["a"]


def test_a_deleted_volume_leaves_no_charge(world):
    world.node("a", 10, **{"lv-old": 8})
    world.bound("old", ["a"], 8)
    world.claim("new", 8)
    assert world.passing("new") == []
    world.delete("PersistentVolumeClaim", "old")
    world.delete("LocalVolume", "lv-old")
    assert world.passing("new") == []
    world.node("a", 10)
    assert world.passing("new") == ["a"]


def test_an_ephemeral_volume_counts_as_the_claim_made_for_it(world):
    world.node("a", 5)
    world.node("b", 20)
    world.claim("job-scratch", 10)
    pod = world.pod("job", volumes=[{"name": "scratch", "ephemeral": {"volumeClaimTemplate": {}}}])
    assert world.passing(pod=pod) == ["b"]

    owner = {"kind": "Pod", "name": "job", "uid": "an-earlier-pod", "controller": True}
    world.patch("PersistentVolumeClaim", "job-scratch", metadata={"ownerReferences": [owner]})
    assert "claim default/job-scratch has not been seen" in world.judge(pod=pod).parked


def test_the_deprecated_class_annotation_wins(world):
    world.nodes()
    world.claim("data", 1)
    annotations = {"volume.beta.kubernetes.io/storage-class": "ssd"}
    world.patch("PersistentVolumeClaim", "data", metadata={"annotations": annotations})
    assert "no SSD pool" in world.reason("data")


@pytest.mark.parametrize("claims", [["pair"], ["single", "pair"]], ids=["first", "not first"])
def test_replicas_need_enough_nodes_anywhere_in_the_cluster(world, claims):
    world.node("a")
    world.node("small", 1)
    world.node("resting", state="Maintain")
    world.claim("single", 1)
    world.claim("pair", 5, "mirrored")
    assert "claim pair: it needs 2 replicas" in world.reason(*claims, nodes=["a"])
    world.node("not-offered")
    assert world.passing(*claims, nodes=["a"]) == ["a"]


@pytest.mark.parametrize(
    ("parameters", "words"),
    [
        ({"replicaNumber": None}, "replicaNumber of StorageClass odd is missing"),
        ({"replicaNumber": "two"}, "replicaNumber of StorageClass odd is 'two'"),
        ({"replicaNumber": "0"}, "from 1 to 4"),
        ({"replicaNumber": "5"}, "from 1 to 4"),
        ({"replicaNumber": " 1"}, "from 1 to 4"),
        (
            {"thin": "true", "replicaNumber": "2"},
            "replicaNumber of StorageClass odd is '2'; with thin",
        ),
        ({"thin": "TRUE", "convertible": "True"}, "convertible of StorageClass odd is 'True'"),
        ({"poolClass": None}, "poolClass of StorageClass odd is missing"),
        ({"poolClass": "hdd"}, "poolClass of StorageClass odd is 'hdd'"),
    ],
)
def test_a_class_that_the_driver_would_refuse_is_named(world, parameters, words):
    world.nodes()
    world.add(objects.storage_class("odd", **parameters))
    world.claim("data", 1, "odd")
    assert words in world.reason("data")


@pytest.mark.parametrize("size", ["1Mi", "0", "7Ei"])
def test_a_size_outside_the_limits_is_named(world, size):
    world.nodes()
    world.add(objects.claim("data", size))
    assert "volumes of StorageClass hdd can be 4Mi to 1Pi" in world.reason("data")


def raw_scores(world, *claims):
    pod = world.pod("scored", *claims)
    (result,) = world.pipeline.decider.decide(pod, world.context.index.nowhere()).results
    return (result.scores()[1:] * 100 // WHOLE).tolist()


@pytest.mark.parametrize(
    ("free", "sizes", "expected"),
    [
        pytest.param(8, [2], 75, id="a quarter taken"),
        pytest.param(100, [71], 29, id="no float turns 29 into 28"),
        pytest.param(100, [42], 58, id="nor 58 into 56"),
        pytest.param(8, [2, 2], 50, id="claims in one pool are scored as their sum"),
        pytest.param(0, [2], 0, id="nothing free"),
        pytest.param(1, [2], 0, id="more than is free"),
    ],
)
def test_the_raw_score_is_the_share_left_free(world, free, sizes, expected):
    world.node("a", 200, used=200 - free)
    for at, size in enumerate(sizes):
        world.claim(f"c{at}", size)
    assert raw_scores(world, *(f"c{at}" for at in range(len(sizes)))) == [expected]


def test_the_raw_score_is_the_mean_over_pools(world):
    world.add(storage_node("a", {"HDD": Pool(8 * GIB), "SSD": Pool(8 * GIB)}))
    world.claim("slow", 2)
    world.claim("fast", 6, "ssd")
    assert raw_scores(world, "slow", "fast") == [50]


def test_scores_follow_free_space_and_only_the_emptiest_pool_gets_10(world):
    for name, size in zip(NODES, (900, 1000, 800), strict=True):
        world.node(name, size)
    world.add(objects.claim("data", "4Mi"))
    assert world.scores("data") == [8, 10, 7]
    assert world.scores("data", nodes=["a", "c"]) == [10, 8]
    assert world.scores("data", nodes=[]) == []


def test_a_pod_with_only_bound_volumes_has_no_preference(world):
    world.node("a", 100)
    world.node("b", 10)
    world.bound("data", ["a", "b"])
    assert world.scores("data") == [0, 0, 0]
