"""Room is taken once, from the promise until the figure includes the volume."""

import itertools

import pytest

from extender.advice.capacity import usages
from extender.sandbox import csi, objects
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
    world.advance(LAG - 1)
    assert (world.free(), await world.woken()) == (40, [])
    world.advance(2)
    assert (world.free(), await world.woken()) == (100, ["p"])


def test_the_limit_grows_once_more_than_30_figures_wait_to_be_written(world):
    for node in ["a", *map(str, range(39))]:
        world.add(objects.node(node, labels={csi.NODE_KEY: node}))
        world.publish(node, 100)
        world.provision(node, node, 60)
    world.advance(LAG + 9)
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


@pytest.mark.parametrize(("policy", "waits"), [("Delete", True), ("Retain", False)])
def test_a_create_that_hides_behind_a_delete_is_not_missed(world, policy, waits):
    world.provision("old", "a", 40, persistentVolumeReclaimPolicy=policy)
    world.publish("a", 60)
    world.delete(VOLUME, volume_of("old"))
    world.provision("new", "a", 40)
    world.claim("next", 60)
    assert (world.free(), bool(world.judge("next", nodes=["a"]).parked)) == (20, waits)
    world.advance(LAG)
    assert world.free() == 60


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


@pytest.mark.parametrize(("written_after", "free"), [(5, 40), (12, 70)])
def test_a_command_and_the_server_believe_the_same_figures(written_after, free):
    world = CsiWorld(started=False)
    world.provision("data", "a", 30)
    world.advance(written_after)
    world.publish("a", 70)
    world.service.volumes.rebuild()
    seen_by_a_command = world.free()
    world.restart()
    assert (seen_by_a_command, world.free()) == (free, free)
    usage = usages(world.storage)[0]
    assert (usage.total, usage.used, usage.promised) == (100 * GIB, 30 * GIB, (70 - free) * GIB)


async def test_a_fresh_figure_ends_the_doubt_of_a_restart_and_a_new_label_does_not(world):
    world.provision("data", "a", 30)
    world.publish("a", 70)
    world.restart()
    world.claim("next", 60)
    assert "may not show" in (await world.pipeline.filter(world.pod("p", "next"), ["a"])).parked
    world.advance(12)
    writes = world.get("CSIStorageCapacity", "lvm-a")["metadata"]["managedFields"]
    labelled = {"time": world.timestamp(), "fieldsV1": {"f:metadata": {}}}
    world.patch("CSIStorageCapacity", "lvm-a", metadata={"managedFields": [*writes, labelled]})
    assert await world.woken() == []
    world.publish("a", 70)
    assert await world.woken() == ["p"]


def test_new_volumes_do_not_carry_the_doubt_of_a_restart_forward(world):
    world.provision("before", "a", 20)
    world.publish("a", 80)
    world.restart()
    for number in range(1, 4):
        world.advance(LAG / 3 - 1)
        world.provision(f"after{number}", "a", 20)
        world.publish("a", 80 - 20 * number)
    world.advance(3)
    assert world.free() == 20


@pytest.mark.parametrize("cause", ["restart", "slow create", "restart during a create"])
async def test_a_volume_that_may_be_counted_twice_evicts_nobody(world, cause):
    world.claim("data", 40)
    world.select("data", "a")
    world.claim("urgent", 50)
    world.publish("a", 60)
    steps = {"restart": world.restart, "make": lambda: world.make("data", "a", 40)}
    steps["wait"] = lambda: world.advance(15)
    orders = {"restart": "make restart", "slow create": "wait make"}
    for step in orders.get(cause, "restart make").split():
        steps[step]()
        assert step == "make" or "may not show" in world.judge("urgent", nodes=["a"]).parked
    assert "may not show" in world.judge("urgent", nodes=["a"]).parked
    world.claim("hopeless", 61)
    assert "not enough free space" in world.reason("hopeless", nodes=["a"])


def test_a_figure_that_is_made_anew_just_after_a_deletion_frees_that_room_once(world):
    world.provision("old", "a", 40)
    world.publish("a", 60)
    world.advance(LAG + 1)
    world.delete(VOLUME, volume_of("old"))
    world.delete("CSIStorageCapacity", "lvm-a")
    world.publish("a", 60)
    world.provision("new", "a", 60)
    world.publish("a", 100)
    assert world.free() == 40


def test_an_old_figure_that_is_written_again_frees_nothing(world):
    world.provision("data", "a", 30)
    for figure in (70, 100, 70):
        world.advance(20)
        world.publish("a", figure)
        assert world.free() == 70


def test_a_figure_that_is_made_anew_still_lacks_the_recent_volumes(world):
    world.provision("data", "a", 30)
    world.delete("CSIStorageCapacity", "lvm-a")
    world.publish("a", 100)
    assert world.free() == 70


@pytest.mark.parametrize("cause", ["restart", "figure", "figures", "deletion"])
async def test_a_claim_that_is_never_provisioned_prolongs_no_doubt(world, cause):
    world.provision("old", "a", 20)
    world.publish("a", 80)
    world.advance(LAG + 1)
    world.claim("stuck", 40)
    world.judge(pod=world.pod("owner", "stuck"), nodes=["a"], hold=True)
    world.select("stuck", "a")
    if cause == "restart":
        world.restart()
    elif cause == "deletion":
        world.delete(VOLUME, volume_of("old"))
    else:
        world.publish("a", 79)
    world.claim("next", 50)
    assert "may not show" in (await world.pipeline.filter(world.pod("p", "next"), ["a"])).parked
    for figure in (78, 77):
        world.advance(LAG / 2)
        if cause == "figures":  # As when writes to a ZFS pool move it.
            world.publish("a", figure)
    assert "p" in await world.woken()
    assert "not enough free space" in world.reason("next", nodes=["a"])

    world.publish("a", 30)  # The provisioner is back, and this may be its volume.
    world.claim("small", 30)
    assert "may not show" in world.judge("small", nodes=["a"]).parked
