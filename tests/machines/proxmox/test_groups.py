"""Strict groups, pins and maintenance."""

import asyncio

import pytest

DRY = {"dryRun": "true"}


@pytest.fixture(autouse=True)
def three_nodes(pve):
    for name, load in [("a", 0.1), ("b", 0.2), ("C", 0.3)]:
        pve.node(name, 4096, cpu=load)


@pytest.mark.parametrize("strategy", ["least-loaded", "spread"])
async def test_members_that_keep_apart_never_share_a_node(placer, strategy):
    replies = await asyncio.gather(*(placer.post(apart="db", strategy=strategy) for _ in range(4)))
    assert sorted(body["node"] for status, body in replies if status == 200) == ["C", "a", "b"]
    (refused,) = (body for status, body in replies if status == 409)
    assert refused["nodes"]["a"].startswith("has a member of db, which keeps apart: new")


@pytest.mark.parametrize("given", ["DB", "plb_anti_affinity_db", ["other", "db"], "other, db"])
async def test_proxlb_s_tags_make_members(pve, placer, given):
    pve.guest(100, "a", 1, tags="x;plb_anti_affinity_db", status="stopped")
    pve.guest(101, "b", 1, tags="plb_anti_affinity_DB", kind="lxc")
    pve.guest(102, "C", 1, tags="db;plb_anti_affinity_db2;plb_affinity_db")
    pve.template(9000, "C", tags="plb_anti_affinity_db")
    assert await placer.node(apart=given) == "C"
    assert not await placer.fits(apart=given)


async def test_members_that_keep_together_are_refused_before_they_are_split(pve, placer):
    first = await placer.place(node="b", together="app")
    assert await placer.node(together="app") == "b"
    refused = await placer.refusal(mib=3000, together="app")
    assert refused["nodes"]["a"] == "app keeps together on b"
    pve.guest(200, "C", 1, tags="plb_affinity_cache")
    assert await placer.node(together="cache") == "C"
    assert not await placer.fits(together="cache,app")
    pve.build(first)
    pve.guest(first["vmid"], "C", 1024)
    assert await placer.node(together="cache,app") == "C"


async def test_a_member_counts_on_the_node_that_proxlb_will_move_it_to(pve, placer):
    pve.guest(100, "a", 1, tags="plb_anti_affinity_db;plb_affinity_app;plb_pin_b;plb_pin_gone")
    assert await placer.node(apart="db") == "C"
    assert await placer.node(together="app") == "b"


async def test_a_clone_inherits_its_template_s_groups_and_pins(pve, placer):
    for node in "abC":
        pve.storage(node, "ceph", 100, shared=1)
    pve.template(9000, "a", "plb_pin_b;plb_pin_c;plb_anti_affinity_web", scsi0="ceph:base")
    first = await placer.place(template=9000)
    assert [first["node"], await placer.node(template=9000)] == ["b", "C"]
    pve.build(first, template=9000)
    nodes = (await placer.refusal(template=9000))["nodes"]
    assert nodes["a"] == "the template's tags pin it to b, C"
    assert "keeps apart" in nodes["b"]


async def test_nodes_under_maintenance_take_nothing_new(start):
    old = await (await start()).place("old")
    placer = await start(maintenance_nodes="a, b")
    assert (old["node"], await placer.place("old")) == ("a", old)
    assert await placer.node() == "C"
    assert (await placer.refusal(node="a"))["nodes"]["a"] == "in maintenance, by maintenanceNodes"
    notes = (await (await start(maintenance_nodes="pve9")).place("web"))["notes"]
    assert notes == ["maintenanceNodes: there is no node pve9"]


async def test_the_dry_run_shows_every_node_s_reason(pve, start):
    pve.guest(100, "b", 1, name="db-1", tags="plb_anti_affinity_db")
    nodes = (await (await start(maintenance_nodes="a")).place(apart="db", query=DRY))["nodes"]
    assert nodes.pop("C").startswith("passes: needs 1 vCPU")
    assert nodes == {
        "a": "in maintenance, by maintenanceNodes",
        "b": "has a member of db, which keeps apart: db-1",
    }
