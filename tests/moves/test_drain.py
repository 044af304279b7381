import asyncio

import pytest

from extender.errors import CommandError
from extender.sandbox import objects
from extender.sandbox.objects import GIB
from tests.support.advice import ask, inspection_of
from tests.support.moves import DEAD, outcomes


async def test_a_volume_with_no_pod_is_listed_and_moved(site):
    site.volume("data", ["a"], 40)
    site.volume("filler", ["b"], 10)
    site.add(objects.local_volume("orphan", GIB, ["a"]))
    plan = await site.plan("drain", "a")
    assert outcomes(plan) == {"data": ("migrates", "c"), "orphan": ("stays", None)}
    assert plan["status"] == 0
    assert "evictor" in plan["notes"][-1]
    site.patch("Node", "a", metadata={"labels": {"hwameistor.io/eviction": "disable"}})
    assert "evictor" not in (await ask(site, "drain", "a")).text


async def test_the_roomiest_node_is_not_chosen_if_it_lacks_the_cpu(site):
    site.add_node("roomy", 1000, cpu="1")
    site.volume("data", ["a"], 40)
    site.volume("filler", ["b"], 70)
    site.run("db-0", "a", "data", cpu="2")
    assert outcomes(await site.plan("drain", "a"))["db-0"] == ("needs-migration", "c")


async def test_a_scaled_down_member_s_claims_go_together_to_where_it_could_run(site):
    site.add_node("roomy", 1000, cpu="1")
    site.write(objects.stateful_set("db", 0, [objects.claim(n, GIB) for n in ("d", "w")], cpu="2"))
    site.volume("d-db-0", ["a"], 30)
    site.volume("w-db-0", ["a"], 30)
    site.volume("filler", ["b"], 50)
    plan = await site.plan("drain", "a")
    assert outcomes(plan) == dict.fromkeys(["d-db-0", "w-db-0"], ("migrates", "c"))


@pytest.mark.parametrize(("group", "outcome"), [("g", "needs-migration"), ("", "nowhere")])
async def test_separate_groups_need_the_first_one_s_room_twice(site, group, outcome):
    for claim in ("data", "log"):
        site.volume(claim, ["a"], 40, group=group)
    site.run("db-0", "a", "data", "log")
    assert outcomes(await site.plan("drain", "a"))["db-0"][0] == outcome


def raw_block(site):
    site.patch("LocalVolume", "lv-data", status={"rawblock": True})


def aborted(site):
    site.patch("LocalVolume", "lv-data", **objects.migration_target_added("lv-data", GIB, "a", "b"))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (raw_block, "raw block"),
        (aborted, "could delete the only complete replica"),
        (lambda site: site.snapshot("nightly", "data", ["a"]), "has snapshots"),
        (lambda site: site.patch("Node", "a", status=DEAD), "a is not Ready"),
        (lambda site: site.volume("data", ["a"], 1, migrating=True), "already migrating"),
        (lambda site: site.run("db-0", "a", "data", schedulerName="other"), "another scheduler"),
    ],
)
async def test_no_move_is_promised_that_cannot_be_made(site, spoil, words):
    site.volume("data", ["a"], 1)
    site.run("db-0", "a", "data")
    assert (await site.plan("drain", "a"))["status"] == 0
    spoil(site)
    plan = await site.plan("drain", "a")
    assert (plan["status"], plan["steps"]) == (1, [])
    assert outcomes(plan) == dict.fromkeys(["db-0", "data"], ("nowhere", None))
    assert words in plan["pods"][0]["notes"][0]


async def test_a_pod_fails_over_once_its_mirror_has_synced_and_the_replica_follows(site):
    site.volume("data", ["a", "b"], 10, published="a")
    site.add(objects.replica("lv-data", "a"), objects.replica("lv-data", "b", synced=False))
    site.run("db-0", "a", "data")
    plan = await site.plan("drain", "a")
    assert [(s["action"], s["to"]) for s in plan["steps"]] == [("fail-over", "b"), ("migrate", "c")]
    assert plan["pods"][0]["notes"] == ["waits for the mirror on b to sync"]


async def test_a_zone_s_nodes_take_nothing_from_each_other(site):
    for name in ("e1", "e2"):
        site.add_node(name, 500, zone="east")
    site.volume("data", ["e1", "e2"], 60)
    site.run("db-0", "e1", "data")
    plan = await site.plan("drain", "-l", "zone=east")
    assert (plan["status"], plan["nodes"]) == (0, ["e1", "e2"])
    targets = [each["to"] for each in plan["volumes"]]
    assert len(set(targets) & set("abc")) == 2


@pytest.mark.parametrize(
    ("healthy", "status", "words"), [(2, 0, "waits until"), (3, 1, "never lets a pod stop")]
)
async def test_a_budget_delays_or_forbids(site, healthy, status, words):
    site.run("web-0", "a")
    site.budget("web", allowed=0, healthy=healthy)
    plan = await site.plan("drain", "a")
    assert plan["status"] == status
    assert words in plan["pods"][0]["notes"][0]


async def test_an_unreadable_volume_does_not_make_a_node_look_empty(site):
    site.volume("data", ["a"], 1)
    site.patch("LocalVolume", "lv-data", spec={"thin": "perhaps"})
    plan = await site.plan("drain", "a")
    assert plan["obstacles"] == ["volume lv-data is on a, and cannot be read"]


async def test_another_scheduler_ignores_our_annotations_and_finds_no_mirror(site):
    site.run("web-0", "a", schedulerName="other", annotations={"unknown": "x"})
    site.volume("data", ["a", "b"], 1)
    site.run("db-0", "a", "data", schedulerName="other")
    found = outcomes(await site.plan("drain", "a"))
    assert (found["web-0"][0], found["db-0"][0]) == ("moves", "nowhere")


async def test_emptydir_data_is_deleted_only_on_request(site):
    site.run("web-0", "a", volumes=[{"name": "cache", "emptyDir": {}}])
    assert "--delete-emptydir-data" in (await site.plan("drain", "a"))["obstacles"][0]
    assert (await site.plan("drain", "a", "--delete-emptydir-data"))["status"] == 0


async def test_reboot_says_who_is_down_and_orders_the_nodes(site):
    for at, node in enumerate("aab"):
        site.volume(f"data-{at}", [node], 1)
        site.run(f"db-{at}", node, f"data-{at}")
    site.run("web-0", "c")
    site.budget("db", allowed=1)
    plan = await site.plan("drain", "a", "b", "c", "--reboot")
    assert [(r["node"], r["moves"], r["down"], len(r["obstacles"])) for r in plan["reboots"]] == [
        ("c", ["default/web-0"], [], 0),
        ("b", [], ["default/db-2"], 0),
        ("a", [], ["default/db-0", "default/db-1"], 1),
    ]
    assert plan["status"] == 1
    assert "allows 1 down, and this takes 2" in (await ask(site, "drain", "a", "--reboot")).text


@pytest.mark.parametrize(
    ("words", "error"),
    [
        ([], "either the names of nodes or --selector"),
        (["-l", ""], "would match every node"),
        (["-l", "zone=mars"], "no node matches"),
        (["a", "--rebuild", "typo"], "there is no claim default/typo"),
    ],
)
async def test_bad_input_is_named(site, words, error):
    with pytest.raises(CommandError, match=error):
        await ask(site, "drain", *words)


async def test_a_member_that_is_down_goes_before_those_that_would_wait_for_it(site):
    for at, (node, gib) in enumerate([("a", 20), (None, 10)]):
        site.volume(f"data-{at}", ["a"], gib)
        site.run(f"db-{at}", node, f"data-{at}")
    plan = await site.plan("drain", "a")
    assert [step["pods"] for step in plan["steps"]] == [["default/db-1"], ["default/db-0"]]


async def test_no_data_goes_to_a_cordoned_node_even_if_its_pod_would(site):
    site.add_node("roomy", 1000)
    site.volume("data", ["a"], 40)
    site.run("db-0", "a", "data", tolerations=[{"operator": "Exists"}])
    assert outcomes(await site.plan("drain", "a"))["data"] == ("migrates", "roomy")
    site.patch("Node", "roomy", spec={"unschedulable": True})
    assert outcomes(await site.plan("drain", "a"))["data"] == ("migrates", "b")


async def test_obstacles_name_what_the_operator_can_act_on(site):
    site.volume("data", ["a"], 1)
    site.snapshot("nightly", "data", ["a"])
    site.add(objects.local_snapshot("orphan", "lv-data", GIB, ["a"]))
    site.add(objects.pod("bare", nodeName="a"))
    plan = await site.plan("drain", "a")
    assert plan["obstacles"] == [
        "pod default/bare: no controller would make it again, so delete the pod yourself",
        "claim default/data has nowhere to go",
    ]
    assert plan["volumes"][0]["notes"] == [
        "claim default/data cannot move: it is not thin and has snapshots, so first delete "
        "LocalVolumeSnapshot snapcontent-orphan, VolumeSnapshot default/nightly"
    ]


@pytest.mark.parametrize(
    ("drained", "causes"),
    [
        ("a", [(1, "no room to migrate"), (1, "the node is cordoned")]),
        ("ab", [(1, "no room to migrate")]),
        ("abc", [(3, "the cluster has no other node")]),
    ],
)
async def test_the_drained_nodes_are_not_counted_among_those_that_refuse(site, drained, causes):
    site.volume("data", ["a"], 60)
    site.volume("filler", ["c"], 60)
    site.run("db-0", "a", "data")
    site.patch("Node", "b", spec={"unschedulable": True})
    (pod,) = (await site.plan("drain", *drained))["pods"]
    for cause, (count, words) in zip(pod["causes"], causes, strict=True):
        assert (cause["nodes"], words in cause["reason"]) == (count, True), cause


async def test_a_tie_goes_to_the_same_node_whichever_list_arrives_first(site, monkeypatch):
    site.volume("data", ["a"], 40)
    site.volume("on-c", ["c"], 10)
    site.volume("on-b", ["b"], 10)
    inspection = inspection_of(site)
    cache, list_page = inspection.service.context.cache, site.client.list_page
    del cache.fill_once  # The real one.

    async def nodes_are_slow(path, *others):
        for _ in range(100 * path.endswith("nodes")):
            await asyncio.sleep(0)
        return await list_page(path, *others) | {"metadata": {"resourceVersion": "1"}}

    site.client.list_page = nodes_are_slow
    monkeypatch.setattr("tests.support.advice.inspection_of", lambda *_: inspection)
    assert outcomes(await site.plan("drain", "a"))["data"] == ("migrates", "b")
