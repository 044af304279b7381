from pathlib import Path

import orjson
import pytest

from extender.machines.proxmox.inventory import read_inventory
from tests.support.proxmox import GIB, MIB

PUBLISHED = Path(__file__).parents[4] / "shared/upstream/proxmox-replies"
DRY = {"dryRun": "true"}
published = pytest.mark.skipif(not PUBLISHED.is_dir(), reason="no published replies are at hand")


def reply(name):
    return orjson.loads((PUBLISHED / f"{name}.json").read_bytes())["data"]


@published
async def test_least_loaded_on_a_published_cluster(pve, placer):
    pve.rows = reply("get_cluster_resources")
    pve.configs = {row["vmid"]: {} for row in pve.rows if "vmid" in row}
    explained = await placer.place(query=DRY)
    assert explained.pop("nodes").keys() == {"node1", "node2", "node3"}
    scores = {
        each["name"]: int(each["figures"].partition("NodeResource ")[2].partition(";")[0])
        for each in explained.pop("verdicts")[0]["nodes"]
    }
    assert scores == {"node1": 1341, "node2": 933, "node3": 593}
    assert explained == {"node": "node1", "vmid": 102, "storage": "local-lvm"}
    assert (await placer.place(vmidRange="100-150"))["vmid"] == 102


@published
@pytest.mark.parametrize(
    ("node", "total", "in_use"),
    [
        ("node1", 98776588288, 45275222016),
        ("node2", 98785284096, 63819849728 + 1556501504),  # What guest 113 has yet to touch.
        ("node3", 98776571904, 46290939904),
    ],
)
@pytest.mark.parametrize("strategy", ["least-loaded", "spread"])
async def test_the_room_on_a_published_cluster(pve, placer, node, total, in_use, strategy):
    """These hosts run Ceph, and use 8Gi to 11Gi more than their guests' sizes."""
    pve.rows = reply("get_cluster_resources")
    room = total // MIB - in_use // MIB
    assert await placer.has_room_for_exactly(room, node=node, strategy=strategy)


@published
async def test_a_published_tag_makes_a_member(pve, placer):
    pve.rows = reply("get_cluster_resources")
    assert [await placer.node(group="lb") for _ in range(3)] == ["node1", "node2", "node3"]


@published
def test_the_published_guests_of_a_node_read_with_their_odd_types():
    rows = [row | {"type": "lxc", "node": "a"} for row in reply("get_node_lxc")]
    assert {type(row["vmid"]) for row in rows} == {int, str}
    rows += [row | {"type": "qemu", "node": "a"} for row in reply("get_node_qemu")]
    guests = read_inventory([*rows, {"type": "node", "node": "a"}]).guests
    assert guests.keys() == {int(row["vmid"]) for row in rows}


@pytest.mark.parametrize(("ratio", "cores"), [(None, 3), (3.75, 2), ("3.45", 1)])
async def test_cpus_may_reach_their_limit(pve, start, ratio, cores):
    pve.node("a", cpus=4)
    pve.guest(100, "a", 1, cpus=12.5)
    pve.guest(101, "a", 1, cpus=99, status="stopped")
    pve.guest(102, "a", 1, cpus=2, kind="lxc", status="stopped")
    placer = await start(**{"cpu_overcommit": ratio} if ratio else {})
    assert await placer.fits(cores=cores, sockets=0)
    assert not await placer.fits(cores=cores + 1)
    assert not await placer.fits(cores=cores, sockets=2)
    pve.guest(100, "a", 1, cpus=4 * float(ratio or 4) - 1)
    assert await placer.fits(cores=1)


@pytest.mark.parametrize(("ratio", "room"), [(1, 59), (1.5, 109), (0.9, 49)])
async def test_memory_stays_below_its_limit(pve, start, ratio, room):
    pve.node("a", 100)
    pve.guest(100, "a", 40)
    pve.guest(101, "a", 99, status="stopped")
    pve.guest(102, "a", 99, kind="lxc", status="stopped")
    assert await (await start(memory_overcommit=ratio)).has_room_for_exactly(room)


@pytest.mark.parametrize("strategy", ["least-loaded", "spread"])
async def test_a_vm_never_gets_more_vcpus_than_its_node_has_cpus(pve, placer, strategy):
    pve.node("small", 99_999, cpus=4, cpu=0)
    pve.node("large", cpus=12)
    answer = await placer.place(cores=6, sockets=2, strategy=strategy)
    assert answer["node"] == "large"
    pve.build(answer, cpus=12)
    assert set((await placer.refusal(cores=13, strategy=strategy))["nodes"].values()) == {
        "fewer CPUs than the VM's 13 vCPUs, so it cannot start there"
    }


@pytest.mark.parametrize("status", ["paused", "suspended", "io-error", "prelaunch", "inmigrate"])
async def test_every_vm_that_is_not_stopped_holds_its_memory(pve, placer, status):
    pve.node("a", 101)
    pve.build(await placer.place("web", 40), 40, status=status)
    pve.guest(200, "a", 10, status=status)
    assert await placer.states() == {"web": "built"}
    assert await placer.has_room_for_exactly(50)


@pytest.mark.parametrize(
    ("sizes", "usable"),
    [
        *[({"maxdisk": size}, True) for size in (2**64 - 1, 2**64, 1.8446744e19, str(2**64))],
        ({"maxdisk": 2**64, "disk": 2**63}, True),
        ({"maxdisk": f"{100 * GIB}.0", "disk": None}, True),
        ({"maxdisk": 0, "disk": 0}, False),
        ({"maxdisk": None, "disk": None}, False),
        ({"maxdisk": GIB, "disk": 2**64}, False),
        *[({"disk": odd}, False) for odd in (-1, "NaN", "n/a")],
    ],
)
async def test_no_size_of_a_storage_stops_the_others(pve, placer, sizes, usable):
    pve.node("a", disk_gib=200)
    pve.storage("a", "odd", 100, **sizes)
    pve.guest(100, "a", 1, maxdisk=2**64)
    pve.configs[100] = {"scsi0": f"elsewhere:disk,size={2**64}"}
    assert (await placer.place(diskGiB=150))["storage"] == "local-lvm"
    status, body = await placer.post(diskGiB=60)
    assert (status, body.get("storage")) == ((200, "odd") if usable else (409, None))


async def test_an_idle_node_wins_until_something_is_held_on_it(pve, placer):
    pve.node("busy", cpu=0.5, mem=32 * GIB)
    pve.node("idle2", cpu=0)
    pve.node("idle1", mem=0)
    assert [await placer.node() for _ in range(2)] == ["idle1", "idle2"]


async def test_each_node_gets_its_reason(pve, placer):
    pve.node("a-offline", status="offline")
    pve.node("a-maintenance", hastate="maintenance")
    pve.node("a-blank", maxmem=0)
    pve.node("a-small", 2048)
    pve.node("a-slow", cpus=3)
    pve.guest(100, "a-slow", 1, cpus=10)
    pve.node("a-diskless", disk_gib=0)
    pve.node("a-full", disk_gib=9)
    pve.node("b")
    pve.node("a-unlisted")
    allowed = [row["node"] for row in pve.rows if row["type"] == "node"][:-1]
    refused = await placer.refusal("db", 4096, 3, diskGiB=10, nodeRegex="a-", allowedNodes=allowed)
    assert refused["error"] == "no node can take db"
    assert "lacks Sys.Audit" in refused["nodes"].pop("a-blank")
    assert refused["nodes"] == {
        "a-offline": "offline",
        "a-maintenance": "in maintenance",
        "a-small": "not enough memory below the limit: needs 4Gi, 2Gi free",
        "a-slow": "not enough CPU: needs 3 vCPU, 2 vCPU free",
        "a-diskless": "no available storage takes images",
        "a-full": "not enough room on any storage: local-lvm has 9Gi free",
        "b": "does not match nodeRegex",
        "a-unlisted": "not in allowedNodes",
    }
    assert "no node a-smal; did you mean a-small?" in (await placer.refusal(node="a-smal"))["error"]


async def test_a_node_regex_that_would_backtrack_is_matched_like_any_other(pve, placer):
    pve.node("a" * 60 + "-")
    pve.node("aaa", cpu=0.9)
    assert await placer.node(nodeRegex="^(a+)+$") == "aaa"


async def test_a_request_s_allowed_nodes_replace_the_cluster_s_and_settle_ties(pve, start):
    for name in "abc":
        pve.node(name)
    placer = await start(allowed_nodes="c,b")
    assert await placer.node(group="g", query=DRY) == "c"
    assert await placer.node(group="g", allowedNodes=["gone", "b", "a"]) == "b"


@pytest.mark.parametrize(
    ("adjustment", "used", "reservable"),
    [
        *[(100, 29, 1), (100, 30, 0), (100, 31, 0)],
        *[(200, 58, 2), (200, 60, 0), (200, 62, 0)],
        (0, 100, 30),
    ],
)
async def test_reservable_memory(pve, start, adjustment, used, reservable):
    pve.node("a", 30)
    pve.guest(100, "a", used, status="stopped")
    pve.guest(101, "a", 500, status="stopped", template=1)
    placer = await start(memory_adjustment=adjustment)
    assert await placer.has_room_for_exactly(reservable, strategy="spread")


async def test_spread_counts_containers_and_their_templates(pve, placer):
    pve.node("a", 30, cpus=1)
    pve.guest(100, "a", 5, kind="lxc")
    pve.guest(101, "a", 7, kind="lxc", status="stopped", template=1)
    assert await placer.has_room_for_exactly(18, group="g")


async def test_an_adjustment_of_zero_subtracts_no_holds_either(pve, start):
    pve.node("a", 30)
    placer = await start(memory_adjustment=0)
    assert [await placer.node(mib=30, group="g") for _ in range(2)] == ["a", "a"]


@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize(
    ("sizes", "chosen", "left"),
    [((20, 30, 15), "213212", (4, 6, 7)), ((25, 35, 15), "21321212", (1, 3, 7))],
)
async def test_spread_s_sequences(pve, placer, sizes, chosen, left, built):
    for number, size in enumerate(sizes, start=1):
        pve.node(f"pve{number}", size)
    for number in chosen:
        answer = await placer.place(mib=8, group="workers")
        assert answer["node"] == f"pve{number}"
        if built:
            pve.guest(answer["vmid"], answer["node"], 8, tags="k8s;workers")
    reasons = (await placer.refusal(mib=8, group="workers"))["nodes"]
    for number, size in enumerate(left, start=1):
        assert f"needs 8Mi, {size}Mi free" in reasons[f"pve{number}"]


@pytest.mark.parametrize(
    ("member", "expected"),
    [
        ({"tags": "a;Workers"}, "pve2"),
        ({"tags": "workers", "kind": "lxc"}, "pve2"),
        ({"tags": "workers-2"}, "pve1"),
        ({"tags": "workers", "template": 1}, "pve1"),
    ],
)
async def test_fewest_members_beats_most_memory(pve, placer, member, expected):
    for number, size in enumerate((60, 20, 20), start=1):
        pve.node(f"pve{number}", size)
    pve.guest(100, "pve1", 0, **member)
    assert await placer.node(mib=10, group="workers") == expected


async def test_an_exact_fit_is_the_last_resort(pve, placer):
    pve.node("a", 8)
    pve.node("b", 8)
    pve.node("c", 9)
    pve.guest(100, "a", 0, tags="g")
    pve.guest(101, "c", 0, tags="g")
    assert [await placer.node(mib=8, group="g") for _ in range(3)] == ["c", "a", "b"]


async def test_a_member_counts_once_and_where_its_guest_is(pve, placer):
    pve.node("a", 200)
    pve.node("b", 100)
    pve.guest(100, "b", 1, tags="g")
    vmid = (await placer.place(mib=1, group="g"))["vmid"]
    pve.guest(vmid, "a", 1, tags="g")
    assert await placer.node(mib=1, group="g", query=DRY) == "a"
    pve.guest(100, "a", 1, tags="g")
    pve.guest(vmid, "b", 1)
    assert await placer.node(mib=1, group="g", query=DRY) == "a"


async def test_the_storage_with_most_room_is_chosen_and_another_node_tried(pve, placer):
    pve.node("best", cpu=0, disk_gib=20)
    pve.storage("best", "zfs", 30)
    pve.storage("best", "nfs", 900, status="unknown")
    pve.node("other", disk_gib=100, cpu=0.9, mem=32 * GIB)
    answers = [await placer.place(diskGiB=20) for _ in range(3)]
    assert [(each["node"], each["storage"]) for each in answers] == [
        *[("best", "zfs"), ("best", "local-lvm"), ("other", "local-lvm")]
    ]
    assert (await placer.refusal(storage="nfs"))["nodes"] == {
        "best": "storage nfs cannot be used: it is not available",
        "other": "storage nfs cannot be used: it is not on the node",
    }
    assert "does not take images" in (await placer.refusal(storage="local"))["nodes"]["best"]
    assert await placer.node(storage="local-lvm") == "other"


async def test_a_shared_storage_is_held_once_for_all_nodes(pve, placer):
    for name in "ab":
        pve.node(name, disk_gib=0)
        pve.storage(name, "ceph", 100, shared=1, maxdisk=str(101 * GIB))
    await placer.place(node="a", diskGiB=60)
    reason = (await placer.refusal(node="b", diskGiB=41))["nodes"]["b"]
    assert reason.endswith("ceph has 40Gi free after 60Gi held")
    assert await placer.node(node="b", diskGiB=40) == "b"


async def test_of_the_plugins_that_the_file_disables_only_the_limits_concern_spread(
    pve, start, tmp_path
):
    file = tmp_path / "plugins.yaml"
    file.write_text(
        "filters:\n  CPUOvercommit: {enable: false}\n  MemoryOvercommit: {enable: no}\n"
        "  NodeName: {config: {a: b}}\n  NodeRegex: {enable: false}\n  Other: {enable: false}\n"
        "scores: {NodeResource: {enable: false}, Random: }\nvmids: {Range: {enable: false}}\n"
    )
    pve.node("idle", 10, cpus=1, cpu=0)
    pve.node("large", 20, cpus=1)
    pve.guest(900, "large", 0, cpus=99)
    placer = await start(scheduler_plugin_config=file)
    ignored = {"nodeRegex": "idle", "vmidRange": "200-300", "vmidRegex": "7$", "query": DRY}
    answer = await placer.place(mib=99, **ignored)
    assert (answer["node"], answer["vmid"]) == ("large", 107)
    assert await placer.node(node="idle") == "idle"
    answer = await placer.place(mib=1, group="g", nodeRegex="large", vmidRange="200-300")
    assert (answer["node"], answer["vmid"]) == ("large", 200)
