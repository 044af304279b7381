"""Thin disks count at their provisioned size."""

import asyncio

import pytest

from extender.machines.proxmox import guest_disks
from extender.machines.proxmox.drives import read_drives
from tests.support.proxmox import GIB, MIB


@pytest.fixture(autouse=True)
def one_node(pve):
    pve.node("a", disk_gib=99)  # 100Gi, of which one is written.


async def has_room_for(placer, gib, **fields):
    fits = await placer.fits(diskGiB=gib, **fields)
    return fits and not await placer.fits(diskGiB=gib + 1, **fields)


def configs_read(pve):
    return sum(call.endswith("/config") for call in pve.calls)


@pytest.mark.parametrize(("ratio", "built"), [(None, 2), (2, 5), (0.5, 1)])
async def test_unwritten_disks_fill_a_storage_up_to_the_overcommit(pve, start, ratio, built):
    placer = await start(**{"disk_overcommit": ratio} if ratio else {})
    for _ in range(built):
        pve.build(await placer.place(diskGiB=40), maxdisk=40 * GIB)
    assert set((await placer.states()).values()) == {"built"}
    reason = (await placer.refusal(diskGiB=40))["nodes"]["a"]
    assert reason.endswith(f"left to provision at diskOvercommit {ratio or 1}")


async def test_no_overcommit_lets_a_disk_exceed_the_free_space(start):
    assert await has_room_for(await start(disk_overcommit=10), 99)


async def test_every_disk_of_every_guest_counts_on_its_own_storage(pve, placer):
    pve.node("b", disk_gib=99)
    for node in "ab":
        pve.storage(node, "ceph", 99, shared=1)
    pve.guest(100, "a", 1, status="stopped")
    pve.configs[100] = {"scsi0": "local-lvm:a,size=10G", "scsi1": "ceph:b,size=20G"}
    pve.guest(101, "b", 1, kind="lxc")
    pve.configs[101] = {"rootfs": "local-lvm:c,size=30G", "mp0": "ceph:d,mp=/srv,size=5G"}
    assert await has_room_for(placer, 90, node="a", storage="local-lvm")
    assert await has_room_for(placer, 70, node="b", storage="local-lvm")
    assert await has_room_for(placer, 75, node="a", storage="ceph")
    assert (await placer.place(node="b"))["storage"] == "ceph"


def test_sizes_in_a_configuration():
    config = {
        "scsi0": "size=1.5T,file=thin:a",
        "virtio1": "thin:b,backup=0,size=2252M,ssd=1",
        "efidisk0": "thin:efi,size=528K",
        "sata0": "other:c,size=4096",
        "sata1": "unsized:d,size=many",
        "sata2": "/dev/sdb,size=1T",
        "mp0": "/srv,mp=/srv",
        "ide2": "isos:iso/debian.iso,media=cdrom,size=600M",
        "unused0": "thin:old",
    }
    thin = 1536 * GIB + 2252 * MIB + 528 * 1024
    assert read_drives(config).sizes == {"thin": thin, "other": 4096, "unsized": 0}


async def test_a_disk_counts_once_while_its_vm_is_built(pve, placer):
    await placer.place("web", diskGiB=60)
    for size in (8, 60):
        pve.guest(100, "a", 512, status="stopped", maxdisk=size * GIB)
        assert await placer.fits(diskGiB=39)
        assert not await placer.fits(diskGiB=41)


async def test_a_clone_needs_its_template_s_disks_though_the_request_names_none(pve, placer):
    pve.template(9000, "a", scsi0="local-lvm:base,size=20G", scsi1="local-lvm:data,size=10G")
    assert [(await placer.post(template=9000))[0] for _ in range(3)] == [200, 200, 409]


async def test_sizes_are_read_once_for_all_processes_until_they_change_or_age(pve, start):
    pve.guest(100, "a", 1, maxdisk=10 * GIB)
    assert await has_room_for(await start(), 90)
    placer = await start()
    assert await has_room_for(placer, 90)
    assert configs_read(pve) == 1
    pve.guest(100, "a", 1, maxdisk=20 * GIB)
    assert await has_room_for(placer, 80)
    pve.configs[100]["scsi1"] = "local-lvm:more,size=30G"
    placer.clock.now += guest_disks.MAX_AGE
    assert await has_room_for(placer, 50)
    pve.destroy(100)
    assert await has_room_for(placer, 99)


async def test_a_guest_that_cannot_be_read_counts_by_its_boot_disk_and_is_named(pve, placer):
    pve.node("b", disk_gib=99)
    pve.guest(100, "a", 1, maxdisk=30 * GIB)
    del pve.configs[100]
    assert await has_room_for(placer, 70, node="a")
    (note,) = (await placer.place(node="a"))["notes"]
    assert note.startswith("local-lvm may have more provisioned than was counted: the disks of")
    assert "guest 100 cannot be read" in note
    assert "VM.Audit" in note
    assert "notes" not in await placer.place(node="b")


async def test_a_token_that_sees_only_some_guests_is_told_so(pve, placer):
    pve.privileges.remove("VM.Audit")
    (note,) = (await placer.place())["notes"]
    assert note.startswith("guests that are not listed, and their disks, were not counted")


async def test_guests_of_a_dead_node_keep_their_share_of_a_shared_storage(pve, placer):
    pve.node("b")
    for node in "ab":
        pve.storage(node, "ceph", 99, shared=1)
    pve.guest(100, "b", 1)
    pve.configs[100] = {"scsi0": "ceph:a,size=60G"}
    assert await has_room_for(placer, 40, storage="ceph")
    pve.update("b", status="offline")
    pve.guest(100, "b")
    pve.guest(101, "b")
    assert await has_room_for(placer, 40, storage="ceph")
    (note,) = (await placer.place(storage="ceph"))["notes"]
    assert note.endswith("guest 101 cannot be read (b is offline)")


async def test_a_node_that_hangs_stops_no_placement(pve, placer, monkeypatch):
    proceed = asyncio.Event()

    async def hang(request):
        if request.path.endswith("/config"):
            await proceed.wait()

    pve.guest(100, "a", 1, maxdisk=30 * GIB)
    pve.before_reply = hang
    with monkeypatch.context() as patch:
        patch.setattr(guest_disks, "READING_TIME", 0.05)
        assert "no answer in 0.05 s" in (await placer.place())["notes"][0]
    proceed.set()
    assert "notes" not in await placer.place()
