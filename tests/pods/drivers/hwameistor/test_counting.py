"""Room that status does not show yet: expansions, imports, and volumes that were never made."""

from datetime import UTC, datetime

import pytest

from extender.advice.capacity import usages
from extender.pods.drivers.hwameistor import checks
from extender.sandbox import objects
from extender.sandbox.objects import GIB, local_volume, merged
from tests.support.world import volume_of

CLAIM = "PersistentVolumeClaim"
IMPORT = {"apiGroup": "cdi.kubevirt.io", "kind": "VolumeImportSource", "name": "image"}


def free(world):
    (usage,) = usages(world.storage)
    return usage.free // GIB


@pytest.fixture
def expanding(world):
    world.bound("data", ["a"], 5)
    world.node("a", 20, **{"lv-data": 5})
    return lambda gib: world.patch(
        "LocalVolume", "lv-data", spec={"requiredCapacityBytes": gib * GIB}
    )


def test_an_expansion_counts_until_the_node_reports_it(world, expanding):
    expanding(15)
    world.claim("new", 12)
    assert "not enough free space" in world.reason("new", nodes=["a"])
    for step in (
        lambda: world.node("a", 20, **{"lv-data": 5, "nothing": 0}),
        world.restart,
        lambda: world.restart(reversed),
        lambda: world.bound("data", ["a"], 15),
        lambda: world.node("a", 20, **{"lv-data": 15}),
    ):
        step()
        assert free(world) == 5


@pytest.mark.parametrize(("gib", "seconds"), [(21, 0), (15, 360)], ids=["too large", "stuck"])
def test_an_expansion_that_does_not_happen_takes_no_room(world, expanding, gib, seconds):
    expanding(gib)
    world.advance(seconds)
    world.patch("LocalVolume", "lv-data", status={"publishedNode": "a"})
    assert free(world) == 15


@pytest.mark.parametrize(
    "metadata",
    [
        {"ownerReferences": [{"kind": CLAIM, "uid": "uid-disk", "controller": True}]},
        {"name": "prime-uid-disk", "namespace": "populator"},
    ],
    ids=["owned", "named after it"],
)
def test_a_populator_s_helper_stands_for_the_claim_that_it_fills(world, metadata):
    world.node("a", 20)
    world.add(objects.node("a"))
    world.claim("disk", 12, dataSourceRef=IMPORT)
    world.select("disk", "a")
    assert free(world) == 8
    selected = {"annotations": {objects.SELECTED_NODE: "a"}, "uid": "uid-helper"}
    helper = merged(objects.claim("helper", 12 * GIB), {"metadata": metadata | selected})
    bound = merged(helper, {"spec": {"volumeName": volume_of("helper")}})
    for step in (
        lambda: world.add(helper),
        world.restart,
        lambda: world.restart(reversed),
        lambda: world.add(local_volume(volume_of("helper"), 12 * GIB, ["a"])),
        lambda: world.add(objects.persistent_volume(volume_of("helper"), 12 * GIB), bound),
        lambda: world.node("a", 20, **{volume_of("helper"): 12}),
    ):
        step()
        assert (free(world), world.passing("disk", nodes=["a"])) == (8, ["a"])
        assert world.service.volumes.reports.pinned_claims() == []


@pytest.mark.parametrize("placed", [False, True])
async def test_a_volume_that_was_never_made_keeps_its_room_only_for_a_while(world, placed):
    world.node("a", 20)
    world.claim("gone", 12)
    world.select("gone", "a")
    created = {"metadata": {"creationTimestamp": datetime.now(UTC).isoformat()}}
    volume = local_volume(volume_of("gone"), 12 * GIB, ["a"], placed=placed, state="Creating")
    world.add(merged(volume, created))
    assert [each async for each in checks.volumes(world.hwameistor.state)] == []
    world.delete(CLAIM, "gone")
    world.advance(350)
    assert free(world) == 8
    world.advance(11)
    assert free(world) == 20
    assert [(each.key, each.reason) for each in world.notices] == [
        (volume_of("gone"), "PromiseEnded")
    ]
    (finding,) = [each async for each in checks.volumes(world.hwameistor.state)]
    assert finding.fix.startswith(f"kubectl patch localvolume {volume_of('gone')} ")

    world.add(local_volume(volume_of("gone"), 12 * GIB, ["a"]))
    assert free(world) == 8


def test_a_restart_does_not_renew_an_old_one(world):
    world.node("a", 20)
    volume = local_volume("pvc-old", 12 * GIB, ["a"], state="Creating")
    world.add(merged(volume, {"metadata": {"creationTimestamp": "2020-01-01T00:00:00Z"}}))
    world.restart()
    assert free(world) == 20


@pytest.mark.parametrize(("count", "warnings"), [(949, 0), (950, 1)])
async def test_doctor_warns_before_the_limit_on_replicated_volumes(world, count, warnings):
    world.add(*(local_volume(f"v{number}", GIB, ["a", "b"]) for number in range(count)))
    assert len([each async for each in checks.volumes(world.hwameistor.state)]) == warnings


@pytest.mark.parametrize("retried", [False, True])
async def test_a_freed_claim_is_touched_unless_its_pod_has_come_back(world, retried):
    world.node("a", 20)
    world.claim("restored", 1)
    world.select("restored", "old-node")
    pod = world.pod("p", "restored")
    world.select("restored", None)
    assert await world.written() == {}
    if retried:
        await world.pipeline.filter(pod, ["a"])
    world.advance(2)
    assert list(await world.written()) == ([] if retried else ["restored"])
