import pytest

THERE = {"node": "b", "vmid": 500, "storage": "local-lvm"}


@pytest.fixture(autouse=True)
def two_nodes(pve):
    pve.node("a", 2048, cpu=0)
    pve.node("b", 2048)


@pytest.mark.parametrize("kind", ["qemu", "lxc"])
@pytest.mark.parametrize("status", ["running", "stopped"])
async def test_a_name_that_exists_gets_its_guest_without_any_state(pve, placer, kind, status):
    pve.guest(500, "b", 9999, name="web", kind=kind, status=status)
    assert await placer.place("web", 9999) == await placer.place("web", 9999) == THERE
    assert await placer.has_room_for_exactly(2047, node="a")
    pve.destroy(500)
    assert (await placer.place("web"))["vmid"] == 100


async def test_a_dry_run_files_nothing(pve, placer):
    pve.guest(500, "b", 1, name="web")
    assert (await placer.place("web", query={"dryRun": "true"}))["vmid"] == 500
    assert await placer.states() == {}


async def test_the_answer_follows_a_failover_and_outlasts_proxmox(pve, placer):
    pve.guest(500, "b", 1024, name="web")
    assert await placer.place("web") == THERE
    pve.guest(500, "b")
    assert await placer.place("web") == THERE
    pve.guest(500, "a", 1024, name="web")
    assert await placer.node("web") == "a"
    assert sum(call.endswith("/config") for call in pve.calls) == 1
    await pve.server.close()
    assert await placer.node("web") == "a"


@pytest.mark.parametrize(
    ("mib", "status", "node"),
    [(1024, "running", "b"), (1024, "stopped", "b"), (512, "running", "b"), (512, "stopped", "a")],
)
async def test_only_a_fresh_clone_is_still_expected_on_our_node(pve, placer, mib, status, node):
    assert await placer.node("web") == "a"
    pve.guest(100, "b", mib, status=status, name="named-otherwise")
    assert await placer.node("web") == node


async def test_a_guest_built_under_another_vmid_replaces_the_hold(pve, placer):
    await placer.place("web")
    pve.guest(500, "b", 1024, name="web")
    assert await placer.place("web") == THERE
    assert await placer.has_room_for_exactly(2047, node="a")


async def test_namesakes(pve, placer):
    pve.guest(400, "a", 1, name="web", template=1, status="stopped")
    pve.guest(401, "a", 1, name="web", kind="lxc")
    pve.guest(500, "b", 1, name="web")
    pve.guest(501, "a", 1, name="web")
    error = (await placer.refusal("web"))["error"]
    assert error == "several guests are named web (500, 501); give the vmid of one"
    pve.configs[500] = {"efidisk0": "zfs:efi", "ide2": "local:a.iso,media=cdrom", "scsi0": "ceph:d"}
    assert await placer.place("web", vmid=500) == THERE | {"storage": "ceph"}


async def test_a_storage_that_cannot_be_read_is_not_guessed(pve, placer):
    pve.guest(500, "b", 1, name="web")
    del pve.configs[500]
    answer = await placer.place("web")
    assert (answer["vmid"], answer["storage"]) == (500, "")
    assert "the storage of guest 500 cannot be read" in answer["notes"][0]
