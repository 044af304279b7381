"""Node `a` has room for one of the 15 GiB claims, so `rival` shows whether `first` is counted."""

import pytest

from extender.sandbox import objects
from extender.sandbox.objects import GIB
from extender.sandbox.pools import Pool, storage_node
from tests.support.world import NODES, World, volume_of

CLAIM = "PersistentVolumeClaim"
FIRST = volume_of("first")
HOLD_TIMEOUT = 120


@pytest.fixture
def world(world):
    world.nodes(20)
    world.claim("first", 15)
    world.claim("rival", 15)
    return world


def rival_sees(world, **spec):
    """Per node: `+` passes, `?` is held, `-` is refused."""

    def verdict(node):
        result = world.judge("rival", nodes=[node], **spec)
        return "+" if result.passed else "?" if result.parked else "-"

    return "".join(map(verdict, NODES))


def filter_first(world, nodes=NODES, **spec):
    return world.judge(pod=world.pod("first", "first", **spec), nodes=nodes, hold=True)


def test_every_node_that_fits_is_passed_and_held(world):
    assert filter_first(world).passed == NODES
    assert rival_sees(world) == "???"
    assert "claim rival yet: the room is held" in world.judge("rival").parked


def test_a_volume_counts_exactly_once_from_filter_to_node_status(world):
    world.claim("rest", 5)
    filter_first(world)
    steps = [
        lambda: world.select("first", "a"),
        lambda: world.add(objects.local_volume(FIRST, 15 * GIB, ["a"], placed=False)),
        lambda: world.add(objects.local_volume(FIRST, 15 * GIB, ["a"])),
        lambda: world.patch(CLAIM, "first", spec={"volumeName": FIRST}, status={"phase": "Bound"}),
        lambda: world.patch("Pod", "first", spec={"nodeName": "a"}),
        lambda: world.advance(10 * HOLD_TIMEOUT),
        lambda: world.node("a", 20, **{FIRST: 15}),
        lambda: world.node("a", 20),  # An older status, written late.
        world.restart,
    ]
    for step in steps:
        step()
        assert (rival_sees(world), world.passing("rest")) == ("-++", NODES)


def test_binding_keeps_the_charge_while_the_volume_watch_trails(world):
    filter_first(world)
    world.patch(
        CLAIM,
        "first",
        metadata={"annotations": {objects.SELECTED_NODE: "a"}},
        spec={"volumeName": FIRST},
    )
    assert rival_sees(world) == "-++"
    world.add(objects.local_volume(FIRST, 15 * GIB, ["a"]))
    world.delete("LocalVolume", FIRST)
    assert rival_sees(world) == "+++"


def test_volume_slots_are_held_too(world):
    world.add(storage_node("a", {"HDD": Pool(100 * GIB, slots=1)}))
    filter_first(world, ["a"])
    assert rival_sees(world) == "?++"
    world.select("first", "a")
    assert "volume count" in world.reason("rival", nodes=["a"])


def test_filtering_again_replaces_the_hold(world):
    filter_first(world)
    assert filter_first(world, ["a", "b"]).passed == ["a", "b"]
    assert rival_sees(world) == "??+"
    filter_first(world, ["diskless"])
    assert rival_sees(world) == "+++"


def test_a_selected_claim_does_not_compete_with_itself(world):
    world.select("first", "a")
    assert filter_first(world).passed == ["a"]
    assert rival_sees(world) == "-++"


def test_a_shared_claim_counts_once_and_outlives_a_sharer_s_refusal(world):
    world.claim("rest", 5)
    filter_first(world)
    sharer = world.pod("sharer", "first")
    assert world.passing(pod=sharer, hold=True) == NODES
    assert world.passing("rest") == NODES
    world.judge(pod=sharer, nodes=["diskless"], hold=True)
    assert rival_sees(world) == "???"


def test_a_pod_s_claims_are_held_all_or_nothing(world):
    world.claim("fast", 1, "ssd")
    assert world.passing("first", "fast", hold=True) == []
    assert rival_sees(world) == "+++"


def test_deleting_the_pod_only_starts_the_time_limit(world):
    filter_first(world)
    world.advance(HOLD_TIMEOUT - 1)
    world.delete("Pod", "first")
    world.advance(HOLD_TIMEOUT - 1)
    assert rival_sees(world) == "???"
    world.advance(1)
    assert rival_sees(world) == "+++"


def test_a_hold_expires_sooner_than_a_charge(world):
    filter_first(world)
    world.advance(HOLD_TIMEOUT)
    assert rival_sees(world) == "+++"
    world.select("first", "b")
    world.advance(3 * HOLD_TIMEOUT - 1)
    assert rival_sees(world) == "+-+"


@pytest.mark.parametrize(
    "ending",
    [
        pytest.param(lambda w: w.delete(CLAIM, "first"), id="claim deleted"),
        pytest.param(lambda w: w.patch(CLAIM, "first", metadata={"uid": "x"}), id="claim replaced"),
        pytest.param(
            lambda w: w.patch(CLAIM, "first", spec={"volumeName": "s"}), id="static volume"
        ),
    ],
)
def test_a_hold_ends_with_its_claim(world, ending):
    filter_first(world)
    ending(world)
    assert rival_sees(world) == "+++"


def test_a_hold_ends_when_its_pod_is_bound(world):
    filter_first(world)
    world.patch("Pod", "first", spec={"nodeName": "b"})
    assert rival_sees(world) == "+?+"
    world.advance(1)
    assert rival_sees(world) == "+++"


def test_a_charge_ends_when_provisioning_fails_or_the_claim_goes(world):
    world.select("first", "a")
    world.select("first", None)
    assert rival_sees(world) == "+++"
    world.select("first", "b")
    world.delete(CLAIM, "first")
    assert rival_sees(world) == "+-+"
    world.advance(1)
    assert rival_sees(world) == "+++"


def test_a_retained_volume_stays_charged_without_its_claim(world):
    world.select("first", "a")
    world.delete(CLAIM, "first")
    world.add(objects.local_volume(FIRST, 15 * GIB, ["a"]))
    world.advance(HOLD_TIMEOUT)
    assert rival_sees(world) == "-++"


def test_scores_see_holds_and_charges_but_not_the_pod_s_own(world):
    world.claim("small", 1)
    filter_first(world, ["a"])
    assert (world.scores("small"), world.scores("first")) == ([2, 10, 10], [0, 0, 0])
    world.select("first", "b")
    assert world.scores("small") == [10, 2, 10]


def test_a_nominated_pod_keeps_its_room_against_equal_and_lower_priority(world):
    first = world.pod("first", "first", priority=10)
    world.patch("Pod", "first", status={"nominatedNodeName": "a"})
    assert [rival_sees(world, priority=each) for each in (9, 10, 11)] == ["-++", "-++", "+++"]
    assert world.passing(pod=first, nodes=["a"]) == ["a"]
    refused = [{"type": "PodScheduled", "reason": "Unschedulable"}]
    world.patch("Pod", "first", status={"conditions": refused})
    world.restart(reversed)
    assert rival_sees(world) == "-++"
    world.patch("Pod", "first", status={"nominatedNodeName": None})
    assert rival_sees(world) == "+++"


def test_a_nominated_pod_that_passes_filter_counts_once(world):
    world.claim("rest", 5)
    first = world.pod("first", "first")
    world.patch("Pod", "first", status={"nominatedNodeName": "a"})
    world.judge(pod=first, nodes=["a"], hold=True)
    assert world.passing("rest") == NODES
    world.select("first", "a")
    assert world.passing("rest") == NODES


async def test_preempt_holds_its_nodes_until_the_nomination_shows(world):
    first = world.pod("first", "first", priority=10)
    assert await world.pipeline.preempt(first, ["a", "b"]) == ["a", "b"]
    assert rival_sees(world) == "??+"
    world.patch("Pod", "first", status={"nominatedNodeName": "a"})
    assert rival_sees(world) == "-++"


class TestReplicas:
    @pytest.fixture(autouse=True)
    def _mirrored(self, world):
        world.claim("first", 15, "mirrored")

    def test_every_candidate_is_held_until_the_volume_names_its_nodes(self, world):
        filter_first(world, ["a"])
        assert rival_sees(world) == "???"
        world.select("first", "a")
        assert rival_sees(world) == "-??"
        world.add(objects.local_volume(FIRST, 15 * GIB, ["a", "c"], placed=False))
        assert rival_sees(world) == "-+-"

    @pytest.mark.parametrize("order", [list, reversed])
    def test_the_hold_is_rebuilt_at_start_up(self, world, order):
        world.select("first", "a")
        world.restart(order)
        assert rival_sees(world) == "-??"

    def test_the_time_limit_keeps_the_selected_node_and_posts_an_event(self, world):
        filter_first(world)
        world.select("first", "a")
        world.advance(HOLD_TIMEOUT)
        world.node("b", 21)
        assert rival_sees(world) == "-++"
        assert [(each.key, each.reason) for each in world.notices] == [
            ("default/first", "ReplicaHoldExpired")
        ]

    def test_failed_provisioning_ends_the_hold(self, world):
        filter_first(world)
        world.select("first", "a")
        world.select("first", None)
        assert rival_sees(world) == "+++"

    def test_it_waits_while_the_controller_could_pick_a_node_that_we_have_filled(self, world):
        world.select("rival", "c")
        assert "a replica could be put where the room is held" in world.judge("first").parked
        world.node("c", 20, **{volume_of("rival"): 15})
        assert world.passing("first") == ["a", "b"]

    def test_a_stuck_charge_does_not_make_it_wait_for_ever(self, world):
        world.select("rival", "c")
        world.advance(HOLD_TIMEOUT)
        assert world.passing("first") == ["a", "b"]


def test_new_claims_wait_after_start_up_until_selections_are_quiet():
    world = World(startup_quiet="1s")
    world.nodes(100)
    world.bound("old", ["a"])
    for name in ("queued", "new", "later"):
        world.claim(name, 1)
    assert world.passing("old") == ["a"]
    world.advance(0.9)
    world.select("queued", "a")
    world.advance(0.9)
    assert "has just started" in world.judge("new").parked
    world.advance(0.2)
    world.select("later", "a")
    world.advance(0.1)
    assert world.passing("new") == NODES


def test_pods_that_arrive_together_are_all_placed_before_any_status_changes(world):
    chosen = []
    for name in ("w", "x", "y", "z"):
        world.claim(name, 6)
        chosen.append(world.passing(name, hold=True)[0])
        world.select(name, chosen[-1])
    assert chosen == ["a", "a", "a", "b"]


def test_a_burst_s_best_node_moves_on_before_any_node_is_selected(world):
    for name, gib in zip(NODES, (1000, 995, 992), strict=True):
        world.node(name, gib)
    best = []
    for number in range(6):
        world.claim(f"c{number}", 10)
        best.append(NODES[world.scores(f"c{number}").index(10)])
        world.judge(f"c{number}", hold=True)
    assert best == NODES * 2
