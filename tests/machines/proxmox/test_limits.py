"""What counts against a node's memory and CPUs, under either strategy."""

import pytest
from aiohttp import web

from tests.support.proxmox import GIB, MIB

either_strategy = pytest.mark.parametrize("strategy", ["least-loaded", "spread"])


async def room_in_gib(placer, strategy):
    """To within the MiB by which least-loaded stays below its limit."""
    gib = 0
    for step in (32, 16, 8, 4, 2, 1):
        gib += step * await placer.fits((gib + step) * 1024 - 1, strategy=strategy)
    return gib


@either_strategy
async def test_a_host_that_containers_fill_takes_no_large_vm(pve, placer, strategy):
    pve.node("containers", 32 * 1024, cpu=0, mem=31 * GIB)
    for vmid in range(100, 120):
        pve.guest(vmid, "containers", 1587, kind="lxc", mem=1587 * MIB)
    refused = await placer.refusal(mib=16 * 1024, strategy=strategy)
    assert refused["verdicts"][0]["rule"] == "memory"
    assert await room_in_gib(placer, strategy) == 1
    pve.node("busy", 32 * 1024, cpu=0.9, mem=8 * GIB)
    assert await placer.node(mib=16 * 1024, strategy=strategy) == "busy"


@either_strategy
async def test_an_idle_container_counts_at_its_limit(pve, placer, strategy):
    pve.node("a", 32 * 1024)
    pve.guest(100, "a", 20 * 1024, kind="lxc")
    assert await room_in_gib(placer, strategy) == 12


@either_strategy
@pytest.mark.parametrize(
    ("used", "cache", "room"),
    [(20, 0, 12), (4, 0, 24), (30, 15, 16), (30, 29, 24), (20, 1, 12)],
    ids=["the host's own", "guests' sizes", "cache", "only cache", "the cache that ZFS keeps"],
)
async def test_real_use_less_the_zfs_cache_is_a_floor(pve, placer, strategy, used, cache, room):
    pve.node("a", 32 * 1024, mem=used * GIB)
    pve.guest(100, "a", 8 * 1024)
    pve.zfs_caches["a"] = cache * GIB
    assert await room_in_gib(placer, strategy) == room


@either_strategy
async def test_a_vm_that_has_just_started_gives_no_room_back(pve, placer, strategy):
    pve.node("a", 32 * 1024, mem=20 * GIB)
    answer = await placer.place("web", 8 * 1024)
    assert await room_in_gib(placer, strategy) == 4
    pve.build(answer, 8 * 1024, memhost=GIB, mem=-5)
    pve.update("a", mem=21 * GIB)
    assert await placer.states() == {"web": "built"}
    assert await room_in_gib(placer, strategy) == 4


async def test_the_zfs_cache_is_read_again_after_a_minute(pve, placer):
    pve.node("a", 32 * 1024, mem=30 * GIB)
    pve.zfs_caches["a"] = 15 * GIB
    assert await room_in_gib(placer, "spread") == 16
    assert sum("rrddata" in call for call in pve.calls) == 1
    pve.zfs_caches["a"] = 0
    placer.clock.now += 61
    assert await room_in_gib(placer, "spread") == 2


@pytest.mark.parametrize("reply", [None, "{}", '{"data": [7]}', '{"data": [{"arcsize": "NaN"}]}'])
async def test_a_zfs_cache_that_is_not_reported_is_assumed_only_where_there_is_zfs(
    pve, placer, reply
):
    async def garble(request):
        return web.Response(text=reply) if reply and request.path.endswith("rrddata") else None

    pve.version, pve.before_reply = 8, garble
    for name in ("zfs", "lvm"):
        pve.node(name, 32 * 1024, mem=30 * GIB)
    pve.storage("zfs", "local-zfs", 100, plugintype="zfspool")
    assert "notes" not in await placer.place(mib=1024, node="zfs")
    assert not await placer.fits(17 * 1024)
    answer = await placer.place(mib=16 * 1024)
    assert answer["node"] == "zfs"
    assert answer["notes"] == [
        "zfs has 30Gi in use and does not report its ZFS cache, "
        "so 16Gi of that is taken to be cache"
    ]


@pytest.mark.parametrize("how", [{}, {"group": "db"}, {"strategy": "spread"}])
async def test_the_cpu_limit_holds_under_every_strategy(pve, placer, how):
    pve.node("a", cpus=4)
    pve.guest(100, "a", 1, cpus=12)
    pve.guest(101, "a", 1, cpus=2, kind="lxc")
    await placer.place(cores=2, **how)
    assert "needs 1 vCPU, 0 vCPU free" in (await placer.refusal(**how))["nodes"]["a"]


async def test_a_container_without_a_cpu_limit_counts_by_its_use_and_at_least_once(pve, placer):
    pve.node("a", cpus=4)
    for vmid in range(100, 110):
        pve.guest(vmid, "a", 1, cpus=4, kind="lxc", cpu=0.01)
    pve.guest(110, "a", 1, cpus=4, kind="lxc", cpu=0.75)
    assert await placer.fits(cores=3)
    assert not await placer.fits(cores=4)


@pytest.mark.parametrize(
    ("settings", "least_loaded", "spread"),
    [
        ({}, 24, 20),
        ({"memory_overcommit": 0.5}, 8, 8),
        ({"memory_adjustment": 50}, 4, 4),
        ({"memory_overcommit": 1.5}, 40, 20),
        ({"memory_adjustment": 150}, 24, 36),
        ({"memory_overcommit": 1.25, "memory_adjustment": 150}, 32, 32),
    ],
)
async def test_a_memory_limit_that_is_set_holds_under_both_strategies(
    pve, start, settings, least_loaded, spread
):
    pve.node("a", 32 * 1024)
    pve.guest(100, "a", 8 * 1024)
    pve.guest(101, "a", 4 * 1024, status="stopped")
    placer = await start(**settings)
    assert await room_in_gib(placer, "least-loaded") == least_loaded
    assert await room_in_gib(placer, "spread") == spread


@pytest.mark.parametrize(
    ("settings", "strategy"),
    [({}, "least-loaded"), ({}, "spread"), ({"memory_adjustment": 0}, "spread")],
)
async def test_a_batch_without_a_group_is_shared_out(pve, start, settings, strategy):
    for name, cpu, gib in [("a", 0.10, 64), ("b", 0.11, 63), ("c", 0.12, 62)]:
        pve.node(name, gib * 1024, cpu=cpu, mem=6 * GIB)
    placer = await start(**settings)
    nodes = [await placer.node(mib=4096, cores=2, strategy=strategy) for _ in range(9)]
    assert nodes == [*"abc"] * 3


async def test_a_batch_still_avoids_a_busy_node(pve, placer):
    pve.node("quiet", cpu=0.05, mem=4 * GIB)
    pve.node("busy", cpu=0.8, mem=40 * GIB)
    assert {await placer.node(mib=2048) for _ in range(6)} == {"quiet"}


async def test_the_zfs_cache_is_no_load(pve, placer):
    pve.node("lvm", mem=20 * GIB)
    pve.node("zfs", mem=40 * GIB)
    pve.zfs_caches["zfs"] = 32 * GIB
    assert await placer.node() == "zfs"
