"""A reservation follows from facts. Each node has room for one 15 GiB claim."""

import orjson
import pytest

from extender.pods.drivers.hwameistor.claim_annotations import AFFINITY, CHOSEN, SET_ASIDE
from extender.sandbox import objects
from extender.sandbox.objects import GIB, local_volume, volume_group
from tests.support.wishes import HOSTNAME, REQUIRED, requiring
from tests.support.world import NODES, World, volume_of

CLAIM = "PersistentVolumeClaim"
HOLD_TIMEOUT = 120
NEAR_DB = {"rules": "[{name: topology-distance, limit: node}]", "peers": "app=db"}
DB = {"labels": {"app": "db"}}


def outcome(reason):
    return {"conditions": [{"type": "PodScheduled", "reason": reason}]}


@pytest.fixture
def world(world):
    world.nodes(20)
    world.add(*(objects.node(name, "1") for name in NODES))
    world.claim("data", 15)
    world.claim("rival", 15)
    return world


def rival_sees(world, **spec):
    """Per node: `+` passes, `?` is parked, `-` is refused."""
    results = (world.judge("rival", nodes=[node], cpu="0", **spec) for node in NODES)
    return "".join("+" if each.passed else "?" if each.parked else "-" for each in results)


def events(world):
    world.advance(1)
    return [(each.key, each.reason) for each in world.notices]


class TestAProvisionerThatIsDown:
    @pytest.fixture(autouse=True)
    async def _selected_long_ago(self, world):
        await world.pipeline.filter(world.pod("p", "data"), NODES)
        world.select("data", "a")
        world.advance(100 * HOLD_TIMEOUT)

    def test_the_room_stays_reserved_and_the_wait_is_reported(self, world):
        assert rival_sees(world) == "-++"
        assert events(world) == [("default/data", "ProvisioningStalled")]
        assert world.metric("extender_stalled_claims") == 1

    def test_it_outlasts_the_gap_before_the_pod_s_successor(self, world):
        world.delete("Pod", "p")
        world.advance(HOLD_TIMEOUT)
        world.pod("next", "data")
        world.advance(100 * HOLD_TIMEOUT)
        assert rival_sees(world) == "-++"

    def test_it_ends_a_while_after_the_last_pod(self, world):
        world.delete("Pod", "p")
        world.advance(3 * HOLD_TIMEOUT)
        assert rival_sees(world) == "+++"

    def test_it_counts_only_while_the_driver_could_make_it(self, world):
        world.claim("rival", 5)
        world.node("a", 20, other=10)
        assert rival_sees(world) == "+++"
        world.node("a", 20, other=2)
        assert rival_sees(world) == "-++"


@pytest.mark.parametrize(
    "spec",
    [
        {"dataSource": objects.snapshot_source("missing")},
        {"dataSourceRef": {"apiGroup": "nobody.example", "kind": "Image", "name": "x"}},
    ],
    ids=["missing source", "missing populator"],
)
def test_a_pod_keeps_no_room_for_ever_for_a_claim_that_cannot_be_made(world, spec):
    world.claim("data", 15, **spec)
    world.pod("p", "data")
    world.select("data", "a")
    assert rival_sees(world) == "-++"
    world.advance(3 * HOLD_TIMEOUT)
    assert rival_sees(world) == "+++"


def test_an_expansion_of_a_volume_in_use_stays_reserved(world):
    world.bound("old", ["a"], 1)
    world.patch(
        "PersistentVolume", "pv-old", spec={"claimRef": {"namespace": "default", "name": "old"}}
    )
    world.node("a", 20, **{"lv-old": 1})
    world.pod("user", "old", nodeName="a", cpu="0")
    world.patch("LocalVolume", "lv-old", spec={"requiredCapacityBytes": 10 * GIB})
    world.advance(100 * HOLD_TIMEOUT)
    assert rival_sees(world) == "-++"


@pytest.mark.parametrize("order", [list, reversed])
def test_growth_that_is_allocated_and_not_reported_counts_after_a_restart(world, order):
    world.node("a", 20, **{"lv-old": 1})
    world.bound("old", ["a"], 10)
    world.restart(order)
    assert rival_sees(world) == "-++"
    world.claim("rival", 10)
    world.node("a", 20, **{"lv-old": 10})
    assert rival_sees(world) == "+++"


class TestASecondVolumeThatFails:
    @pytest.fixture(autouse=True)
    async def _sent_back(self, world):
        world.claim("log", 1)
        await world.pipeline.filter(world.pod("p", "log", "data", cpu="1", priority=5), NODES)
        world.select("log", "a")
        world.select("data", "a")
        world.select("data", None)

    @pytest.mark.parametrize("made", [False, True])
    def test_its_room_is_kept_beside_the_first(self, world, made):
        if made:
            world.add(local_volume(volume_of("log"), GIB, ["a"]))
            world.add(objects.persistent_volume(volume_of("log"), GIB))
            world.patch(CLAIM, "log", spec={"volumeName": volume_of("log")})
        world.advance(100 * HOLD_TIMEOUT)
        assert [rival_sees(world, priority=each) for each in (0, 10)] == ["-++", "-++"]
        world.restart(reversed)
        assert rival_sees(world)[0] != "+"

    def test_and_so_is_its_cpu(self, world):
        assert world.passing(cpu="1") == ["b", "c"]
        assert world.passing(cpu="1", priority=10) == NODES

    @pytest.mark.parametrize(
        "end", [lambda w: w.delete("Pod", "p"), lambda w: w.select("log", None)]
    )
    def test_until_nothing_ties_the_pod_there(self, world, end):
        end(world)
        assert rival_sees(world) == "+++"


class TestAPodThatIsPinnedAndHasNeverPassed:
    @pytest.fixture(autouse=True)
    def _pinned(self, world):
        world.bound("old", ["a"])
        world.pod("p", "old", "data", priority=5)

    def test_it_keeps_its_room_as_a_nominee_would(self, world):
        assert [rival_sees(world, priority=each) for each in (5, 6)] == ["-++", "+++"]
        world.advance(3 * HOLD_TIMEOUT)
        assert (rival_sees(world), events(world)) == ("+++", [("default/data", "PromiseEnded")])

    def test_a_new_pod_renews_nothing(self, world):
        world.advance(3 * HOLD_TIMEOUT)
        world.delete("Pod", "p")
        world.pod("q", "old", "data")
        assert rival_sees(world) == "+++"

    def test_two_such_pods_do_not_block_each_other(self, world):
        world.bound("other", ["a"])
        second = world.pod("q", "other", "rival", priority=5)
        first = world.context.pods.get("default/p")
        assert [world.passing(pod=each) for each in (first, second)] == [["a"], []]


class TestANewLeader:
    @pytest.fixture(autouse=True)
    async def _passed_by_the_last(self, world):
        await world.pipeline.filter(world.pod("p", "data", **DB), NODES)

    @pytest.mark.parametrize("earlier", [None, "Unschedulable", "SchedulerError"])
    @pytest.mark.parametrize("nominated", [None, "a"])
    def test_it_keeps_the_room_until_the_write_lands(self, world, earlier, nominated):
        world.patch("Pod", "p", status=outcome(earlier) if earlier else {})
        world.nominate("p", nominated)
        world.restart(reversed)
        world.advance(HOLD_TIMEOUT - 1)
        assert rival_sees(world, priority=10) == "???"
        world.select("data", "a")
        assert rival_sees(world, priority=10) == "-++"

    async def test_or_until_the_pod_is_filtered_again(self, world):
        world.patch("Pod", "p", status=outcome("Unschedulable"))
        world.restart()
        assert await world.woken() == ["p"]
        await world.pipeline.filter(world.context.pods.get("default/p"), ["b"])
        assert rival_sees(world) == "+?+"

    @pytest.mark.parametrize("reason", ["Unschedulable", "SchedulerError"])
    def test_or_refused(self, world, reason):
        world.restart()
        world.patch("Pod", "p", status=outcome(reason))
        assert rival_sees(world) == "+++"

    @pytest.mark.parametrize(
        "spec", [{"cpu": "2"}, {"nodeSelector": {"no": "where"}}, {"schedulerName": "theirs"}]
    )
    def test_a_refused_pod_that_cannot_have_passed_keeps_nothing(self, world, spec):
        world.pod("p", "data", **spec)
        world.patch("Pod", "p", status=outcome("Unschedulable"))
        world.restart()
        assert rival_sees(world) == "+++"

    def test_its_peers_wait_for_it_and_follow_it_through_provisioning(self, world):
        world.restart()
        assert "a peer is being placed" in world.judge(annotations=NEAR_DB).parked
        world.select("data", "b")
        world.restart(reversed)
        world.advance(10 * HOLD_TIMEOUT)
        assert world.passing(annotations=NEAR_DB) == ["b"]


async def test_after_a_restart_the_last_in_the_queue_does_not_overtake_the_first():
    world = World(startup_quiet="1s")
    world.node("a")
    for name, priority in [("high", 10), ("low", 0)]:
        world.claim(name, 15)
        world.pod(name, name, priority=priority)
    world.restart()
    world.advance(5)
    for name in ("high", "low"):
        assert (
            await world.pipeline.filter(world.context.pods.get(f"default/{name}"), ["a"])
        ).parked
    world.advance(1)
    assert (await world.woken())[0] == "high"


async def test_a_binding_s_nomination_names_the_winner_and_is_no_preemption(world):
    await world.pipeline.filter(world.pod("p", "data", **DB), NODES)
    world.nominate("p", "b")
    assert rival_sees(world, priority=10) == "+?+"
    assert world.passing(annotations=NEAR_DB) == ["b"]
    world.select("data", "b")
    world.advance(3 * HOLD_TIMEOUT)
    assert events(world) == [("default/data", "ProvisioningStalled")]


async def test_a_nomination_by_someone_unknown_names_no_winner(world):
    await world.pipeline.filter(world.pod("p", "data"), NODES)
    world.patch("Pod", "p", status={"nominatedNodeName": "b"})
    assert rival_sees(world) == "???"


async def test_peers_wait_for_a_pod_whose_replicas_are_being_chosen(world):
    world.claim("pair", 1, "mirrored")
    assert (await world.pipeline.filter(world.pod("db", "pair", **DB), NODES)).parked
    assert "a peer is being placed" in world.judge(annotations=NEAR_DB).parked


class TestAClaimThatGoesFirst:
    @pytest.fixture(autouse=True)
    async def _parked(self, world):
        world.claim("log", 1)
        world.claim("pair", 1, "mirrored")
        pod = world.pod("p", "pair", "log", cpu="600m", **DB)
        assert (await world.pipeline.filter(pod, ["a"])).parked
        await world.written()

    @pytest.mark.parametrize("restart", [False, True])
    def test_the_pod_s_cpu_is_kept_however_long_that_takes(self, world, restart):
        if restart:
            world.restart()
        world.advance(10 * HOLD_TIMEOUT)
        assert [world.passing(cpu=cpu) for cpu in ("400m", "500m")] == [NODES, ["b", "c"]]

    async def test_also_against_small_pods_that_pass_together(self, world):
        small = [world.pod(f"small{number}", cpu="200m") for number in range(3)]
        passed = [(await world.pipeline.filter(pod, NODES)).passed for pod in small]
        assert passed == [NODES, NODES, ["b", "c"]]

    def test_and_so_is_its_place_under_anti_affinity(self, world):
        term = {"labelSelector": {"matchLabels": {"app": "db"}}, "topologyKey": HOSTNAME}
        avoiding = {"podAntiAffinity": {REQUIRED: [term]}}
        assert world.passing(cpu="0", affinity=avoiding) == ["b", "c"]

    async def test_a_pod_that_was_kept_out_is_woken_when_that_ends(self, world):
        assert (await world.pipeline.filter(world.pod("web", cpu="1"), ["a"])).parked
        world.add(volume_group("g", ["log"], ["a"]))
        world.add(local_volume(volume_of("log"), GIB, ["a"], group="g"))
        assert await world.woken() == ["p"]
        world.delete("Pod", "p")
        assert await world.woken() == ["web"]


@pytest.mark.parametrize("affinity", [None, requiring(HOSTNAME, "NotIn", "c")])
@pytest.mark.parametrize(
    ("removed", "restart"), [([CHOSEN], False), ([CHOSEN], True), ([CHOSEN, SET_ASIDE], False)]
)
async def test_the_affinity_is_put_back_if_someone_removes_the_choice(
    world, affinity, removed, restart
):
    world.claim("pair", 1, "mirrored")
    await world.pipeline.filter(world.pod("p", "pair", affinity=affinity), NODES)
    await world.written()
    world.select("pair", "a")
    world.annotate("pair", dict.fromkeys(removed))
    if restart:
        world.restart()
    await world.written()
    left = world.annotations("pair")
    assert (orjson.loads(left.get(AFFINITY, "null")), SET_ASIDE in left) == (affinity, False)
