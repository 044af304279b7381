"""Room is taken once, from the promise until the figure includes the volume."""

import itertools
from random import Random

import pytest

from extender.pods.drivers.csi_capacity.estimate import FreeSpaceEstimate
from extender.sandbox.objects import GIB
from tests.support.csi import CsiWorld
from tests.support.world import volume_of

VOLUME = "PersistentVolume"
LAG = 150


@pytest.mark.parametrize(
    "order", list(itertools.permutations(["made", "bound", "published"])), ids=" ".join
)
def test_in_any_order_a_volume_is_never_missed_and_ends_up_counted_once(world, order):
    world.claim("data", 30)
    world.judge("data", nodes=["a"], hold=True)
    world.select("data", "a")
    steps = {
        "made": lambda: world.make("data", "a", 30),
        "bound": lambda: world.bind("data"),
        "published": lambda: world.publish("a", 70),
    }
    for at, step in enumerate(order):
        steps[step]()
        world.advance(1)
        figure_is_ahead = "published" in order[: at + 1] and "made" not in order[: at + 1]
        assert world.free() == (40 if figure_is_ahead else 70)
    world.advance(1000)
    assert (world.free(), world.notices, world.context.ledger.tentative) == (70, [], {})


def test_a_figure_that_has_only_some_of_a_burst_frees_nothing(world):
    for number in range(3):
        world.provision(f"c{number}", "a", 30)
    for figure in (70, 40, 10):
        world.publish("a", figure)
        world.advance(20)
        assert world.free() == 10


async def test_a_figure_that_never_moves_is_believed_in_the_end(world):
    world.provision("data", "a", 60)
    world.claim("next", 60)
    await world.pipeline.filter(world.pod("p", "next"), ["a"])
    world.advance(LAG)
    assert (world.free(), await world.woken()) == (40, [])
    world.advance(2)
    assert (world.free(), await world.woken()) == (100, ["p"])


def test_the_limit_grows_with_the_figures_that_wait_to_be_written(world):
    for node in "abc":
        world.provision(node, node, 60)
    world.advance(LAG + 2)
    assert world.free() == 40
    world.advance(1)
    assert world.free() == 100


@pytest.mark.parametrize("policy", ["Delete", "Retain"])
@pytest.mark.parametrize("figure_first", [False, True])
def test_a_deletion_frees_its_room_with_the_figure_and_only_once(world, policy, figure_first):
    for name in ("old", "other"):
        world.provision(name, "a", 40, persistentVolumeReclaimPolicy=policy)
    world.publish("a", 20)
    steps = [lambda: world.delete(VOLUME, volume_of("old")), lambda: world.publish("a", 60)]
    for step in steps[:: -1 if figure_first else 1]:
        step()
    assert world.free() == 60
    world.provision("new", "a", 50)
    assert world.free() == 10


@pytest.mark.parametrize(("policy", "free"), [("Delete", 60), ("Retain", 20)])
def test_a_create_that_hides_behind_a_delete(world, policy, free):
    world.provision("old", "a", 40, persistentVolumeReclaimPolicy=policy)
    world.publish("a", 60)
    world.delete(VOLUME, volume_of("old"))
    world.provision("new", "a", 40)
    assert world.free() == free


@pytest.mark.parametrize("promised", [False, True])
def test_space_that_something_else_takes_is_not_mistaken_for_our_volume(world, promised):
    world.claim("data", 30)
    world.select("data", "a" if promised else None)
    world.publish("a", 70)
    world.advance(10 * promised)
    world.make("data", "a", 30)
    assert world.free() == 40


def test_a_new_disk_counts_at_once_even_in_a_burst(world):
    world.provision("data", "a", 90)
    world.publish("a", 10)
    world.publish("a", 110)
    assert world.free() == 110


def test_an_expansion_counts_before_the_figure_has_it(world):
    world.provision("data", "a", 10)
    world.publish("a", 90)
    world.patch(VOLUME, volume_of("data"), spec={"capacity": {"storage": "50Gi"}})
    assert world.free() == 50
    world.publish("a", 50)
    assert world.free() == 50


def test_a_volume_that_is_described_by_hand_takes_nothing(world):
    world.make("static", "a", 30, claimRef=None)
    assert world.free() == 100


@pytest.mark.parametrize("order", [list, reversed])
def test_a_restart_doubts_the_figure_for_recent_volumes_only(world, order):
    world.provision("old", "a", 20)
    world.advance(LAG + 60)
    world.provision("recent", "a", 30)
    world.publish("a", 50)
    world.claim("promised", 5)
    world.select("promised", "a")
    world.advance(50)
    world.restart(order)
    assert world.free() == 15
    world.advance(LAG - 49)
    assert world.free() == 45


def test_one_look_trusts_a_figure_that_is_newer_than_the_volume():
    world = CsiWorld(started=False)
    world.provision("included", "a", 30)
    world.publish("a", 70)
    world.advance(5)
    world.provision("later", "a", 10)
    world.service.volumes.rebuild(inspecting=True)
    assert world.free() == 60


def test_a_figure_that_is_made_anew_still_lacks_the_recent_volumes(world):
    world.provision("data", "a", 30)
    world.delete("CSIStorageCapacity", "lvm-a")
    world.publish("a", 100)
    assert world.free() == 70


@pytest.mark.parametrize("seed", range(200))
def test_under_churn_the_room_is_never_above_the_truth_and_reaches_it(seed):
    """The figure is measured at random moments, and written in order up to LAG later."""
    random, volumes, estimate, queued = Random(seed), {}, FreeSpaceEstimate(100 * GIB), []
    for now in range(0, 2000, 5):
        roll = random.random() if now < 1500 else 1
        if roll < 0.3 and (size := random.choice([10, 20, 30]) * GIB) <= estimate.room:
            volumes[str(now)] = size
            estimate.made(str(now), now, size)
        elif 0.3 <= roll < 0.45 and volumes:
            name = random.choice(sorted(volumes))
            estimate.deleted(name, now, volumes.pop(name))
        free = 100 * GIB - sum(volumes.values())
        if now % 60 == 0 or random.random() < 0.3:
            queued.append((now + random.uniform(0, 80), free))
        while queued and queued[0][0] <= now:
            estimate.published(now, queued.pop(0)[1], 0)
        estimate.settle(now, LAG)
        assert estimate.room <= free
    assert (estimate.room, estimate.at_rest) == (free, True)
