import asyncio
import contextlib
import sqlite3
from collections import Counter
from pathlib import Path

import pytest
from aiohttp import web

from extender.machines.proxmox.errors import Unavailable
from tests.support.proxmox import GIB
from tests.support.waiting import eventually

HALF_AN_HOUR = 1800


@pytest.fixture(autouse=True)
def one_node(pve):
    pve.node("a", 101, cpus=16, disk_gib=100)


@pytest.mark.parametrize("asking", ["least-loaded", "spread"])
@pytest.mark.parametrize("placed", ["least-loaded", "spread"])
@pytest.mark.parametrize("template", [10, 60])
async def test_a_vm_counts_once_at_every_step_of_its_building(
    pve, placer, template, placed, asking
):
    async def counts_as(mib, state):
        assert await placer.states() == {"web": state}
        room = 101 - mib - (asking == "least-loaded")
        assert await placer.has_room_for_exactly(room, strategy=asking)

    answer = await placer.place("web", 40, 2, strategy=placed)
    await counts_as(40, "held")
    pve.guest(100, "a")
    await counts_as(40, "building")
    pve.guest(100, "a", template, status="stopped")
    await counts_as(max(template, 40), "building")
    pve.guest(100, "a", 40, cpus=2, status="stopped")
    await counts_as(40, "building")
    pve.guest(100, "a", 30, cpus=2)
    await counts_as(40, "building")
    pve.guest(100, "a", 40, cpus=2)
    await counts_as(40, "built")
    pve.guest(100, "a", 30, cpus=2)
    await counts_as(30, "built")
    assert await placer.place("web", 40, 2, strategy=placed) == answer


async def test_cpus_and_disk_are_held_too(pve, start):
    placer = await start(cpu_overcommit=1)

    async def room_is(cores, gib):
        fits = await placer.fits(cores=cores, diskGiB=gib)
        return (
            fits
            and not await placer.fits(cores=cores + 1)
            and not await placer.fits(diskGiB=gib + 1)
        )

    await placer.place("web", 10, 3, sockets=2, diskGiB=60)
    assert await room_is(10, 40)
    assert (await placer.refusal(mib=1, cores=11))["nodes"] == {
        "a": "the room is held for other placements: needs 11 vCPU, 10 vCPU free after 6 vCPU held"
    }
    (storage,) = (row for row in pve.rows if row.get("storage") == "local-lvm")
    pve.guest(100, "a", 10, cpus=1, maxdisk=8 * GIB)
    storage["disk"] += 8 * GIB
    assert await room_is(10, 40)
    pve.guest(100, "a", 10, cpus=6, maxdisk=60 * GIB)
    storage["disk"] += 52 * GIB
    assert await room_is(10, 40)
    assert await placer.states() == {"web": "built"}


async def test_a_clone_that_starts_on_its_template_s_node_keeps_its_room(pve, placer):
    pve.node("templates", 101)
    await placer.place("web", 40, node="a")
    pve.guest(100, "templates", 10, status="stopped")
    assert await placer.has_room_for_exactly(60, node="a")
    pve.guest(100, "templates", 40)
    assert await placer.has_room_for_exactly(100, node="a")
    assert await placer.has_room_for_exactly(60, node="templates")


async def test_the_time_limit_forgets_an_unbuilt_vm_and_only_ends_a_built_one_s_hold(pve, placer):
    await placer.place("unbuilt", 30)
    await placer.place("stopped", 30)
    pve.guest(101, "a", 10, status="stopped")
    placer.clock.now += HALF_AN_HOUR - 1
    assert await placer.has_room_for_exactly(40)
    placer.clock.now += 1
    assert await placer.has_room_for_exactly(100)
    assert await placer.states() == {"stopped": "built"}
    assert (await placer.place("another", 50))["vmid"] == 102


@pytest.mark.parametrize("size", [None, 40])
async def test_a_placement_goes_with_its_guest(pve, placer, size):
    await placer.place("web", 40)
    pve.guest(100, "a", size)
    assert "web" in await placer.states()
    pve.destroy(100)
    assert await placer.states() == {}
    assert await placer.has_room_for_exactly(100)


async def test_a_vmid_that_a_container_took_is_given_up(pve, placer):
    await placer.place("web", 40)
    pve.guest(100, "a", 1, kind="lxc")
    assert (await placer.place("web", 40))["vmid"] == 101


async def test_delete_frees_everything_and_can_be_repeated(placer):
    name = "team/web 1; 'é' %41?"
    first = await placer.place(name, 100)
    assert await placer.states() == {name: "held"}
    for _ in range(2):
        path = "/placements/team%2Fweb%201%3B%20'%C3%A9'%20%2541%3F"
        assert (await placer.client.delete(path)).status == 204
    assert await placer.place("other", 100) == first | {"vmid": 101}


async def test_the_same_name_gives_the_same_answer_or_a_conflict(pve, placer):
    first = await placer.place("web", 100, allowedNodes=["a", "b"])
    same = {"allowedNodes": "b, a", "sockets": 0, "strategy": "least-loaded", "group": None}
    assert await placer.place("web", "100", diskGiB="", **same) == first
    assert (await placer.refusal("web", 50, diskGiB=1, allowedNodes=["a", "b"]))["error"] == (
        "web was placed with other needs (memoryMiB 100, diskGiB null); "
        "delete that placement first, or use another name"
    )
    await pve.server.close()
    assert await placer.place("web", 100, **same) == first
    assert await placer.states() == {"web": "held"}
    placer.clock.now += HALF_AN_HOUR
    await placer.refusal("web", 100, status=503, **same)


@pytest.mark.parametrize("processes", [1, 3])
async def test_fifty_at_once_get_fifty_vmids_and_overcommit_nothing(pve, start, processes):
    for name in "bcde":
        pve.node(name, 101, cpus=4, disk_gib=100)
    placers = [await start() for _ in range(processes)]
    replies = await asyncio.gather(
        *(placers[n % processes].post(f"vm{n}", 10, diskGiB=10) for n in range(60))
    )
    assert Counter(status for status, _ in replies) == {200: 50, 409: 10}
    placed = [body for status, body in replies if status == 200]
    assert sorted(each["vmid"] for each in placed) == list(range(100, 150))
    assert Counter(each["node"] for each in placed) == dict.fromkeys("abcde", 10)
    assert pve.calls.count("resources") < 20


@pytest.mark.parametrize("token", ["sees all", "sees one pool", "unknown"])
async def test_120_requests_share_the_readings_of_a_slow_proxmox(pve, placer, token):
    """Few calls follow each other, so it does not matter much how long each takes."""
    for name in "bcdefghijkl":
        pve.node(name, 101, disk_gib=100)
    half_are_asking = asyncio.Barrier(60)

    async def slow(request):
        if "vmid" in request.query and token == "sees one pool":
            await half_are_asking.wait()
        others = {
            "sees one pool": web.json_response({"data": {}}),
            "unknown": web.Response(status=500),
        }
        return others.get(token) if request.path.endswith("permissions") else None

    made, proceed = pve.stall_next_inventory()
    replies = asyncio.gather(*(placer.place(mib=10) for _ in range(120)))
    await made.wait()
    pve.before_reply = slow

    async def all_have_arrived():
        return placer.service._clusters["default"].under_way == 120

    await eventually(all_have_arrived)
    proceed.set()
    placed = await replies
    assert len({each["vmid"] for each in placed}) == 120
    assert max(Counter(each["node"] for each in placed).values()) == 10
    assert pve.calls.count("resources") == 2
    assert sum("rrddata" in call for call in pve.calls) == 12
    assert len(pve.calls) - 12 <= (128 if token == "sees one pool" else 16)


async def test_one_name_at_once_gets_one_placement(placer):
    answers = await asyncio.gather(*(placer.place("web", 60) for _ in range(5)))
    assert answers == [{"node": "a", "vmid": 100, "storage": "local-lvm"}] * 5


@pytest.mark.parametrize("meanwhile", ["built", "built and released", "placed and built"])
async def test_a_slow_inventory_does_not_undo_what_happened_meanwhile(pve, start, meanwhile):
    slow, quick = await start(), await start()
    if meanwhile != "placed and built":
        await quick.place("first", 60)
    made, proceed = pve.stall_next_inventory()
    second = asyncio.create_task(slow.post("second", 60))
    await made.wait()
    await quick.place("first", 60)
    pve.guest(100, "a", 60)
    assert await quick.states() == {"first": "built"}
    if meanwhile == "built and released":
        await quick.client.delete("/placements/first")
    proceed.set()
    assert (await second)[0] == 409
    assert await quick.states() == ({} if "released" in meanwhile else {"first": "built"})


async def test_a_slow_inventory_does_not_expire_a_vm_that_was_built_meanwhile(pve, start):
    slow, quick = await start(), await start()
    await quick.place("late", 60)
    slow.clock.now += HALF_AN_HOUR
    stalled, proceed = asyncio.Event(), asyncio.Event()

    async def stall_the_last_check(request):
        if request.query:
            pve.before_reply = None
            stalled.set()
            await proceed.wait()

    pve.before_reply = stall_the_last_check
    listing = asyncio.create_task(slow.states())
    await stalled.wait()
    pve.guest(100, "a", 60)
    assert await quick.states() == {"late": "built"}
    proceed.set()
    assert await listing == {"late": "built"}


async def test_a_file_of_schema_version_1_opens_whole(pve, start, tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "state.db")) as database:
        database.executescript((Path(__file__).parents[2] / "data/proxmox-v1.sql").read_text())
    pve.guest(100, "a", 10, status="stopped")
    placer = await start()
    assert await placer.states() == {"db": "built", "web": "held"}
    assert await placer.place("db", 10) == {"node": "a", "vmid": 100, "storage": "local-lvm"}
    assert (await placer.place("web", 40, 2, diskGiB=20, group="web"))["vmid"] == 101
    assert await placer.has_room_for_exactly(60)
    await placer.client.delete("/placements/web")
    assert (await (await start()).place(mib=1))["vmid"] == 102


async def test_a_file_of_schema_version_2_opens_whole(pve, start, tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "state.db")) as database:
        database.executescript((Path(__file__).parents[2] / "data/proxmox-v2.sql").read_text())
    pve.guest(100, "a", 10, status="stopped")
    placer = await start()
    assert await placer.states() == {"db": "built", "web": "held"}
    web = {"node": "a", "vmid": 101, "storage": "local-lvm", "fullClone": True}
    assert await placer.place("web", 40, 2, template=9000) == web
    assert await placer.has_room_for_exactly(60)
    assert not await placer.fits(apart="db")
    assert (await placer.place(mib=1))["vmid"] == 103


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("CREATE TABLE recipes (name)", "some other program's database"),
        ("PRAGMA application_id = 1802528120; PRAGMA user_version = 9", "schema version 9"),
        (None, "not a database"),
    ],
)
async def test_a_file_that_is_not_ours_is_left_as_it_is(start, tmp_path, script, cause):
    file = tmp_path / "state.db"
    if script:
        with contextlib.closing(sqlite3.connect(file)) as database:
            database.executescript(script)
    else:
        file.write_text("some notes\n" * 20)
    before = file.read_bytes()
    with pytest.raises(Unavailable, match=cause):
        await start()
    assert file.read_bytes() == before
