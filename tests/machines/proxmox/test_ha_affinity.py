"""Proxmox 9's HA rules."""

import asyncio

import pytest
from aiohttp import web


@pytest.fixture(autouse=True)
def four_nodes(pve):
    """Each has one guest: 101 is on a, 102 on b, and so on."""
    for number, name in enumerate("abcd", start=1):
        pve.node(name, 4096)
        pve.guest(100 + number, name, 1, name=f"on-{name}", kind="lxc" if name == "b" else "qemu")


async def passing(placer, rules, **fields):
    _, body = await placer.post(haRules=rules, query={"dryRun": "true"}, **fields)
    return "".join(sorted(n for n, why in body["nodes"].items() if why.startswith("passes")))


@pytest.mark.parametrize("strategy", ["least-loaded", "spread"])
async def test_a_batch_keeps_apart_from_the_rule_s_guests_and_from_itself(pve, placer, strategy):
    pve.ha_rule("db", 101, 102, affinity="negative")
    replies = await asyncio.gather(
        *(placer.post(haRules="db", strategy=strategy) for _ in range(3))
    )
    assert sorted(body["node"] for status, body in replies if status == 200) == ["c", "d"]
    (refused,) = (body for status, body in replies if status == 409)
    assert refused["nodes"]["b"] == "has a guest that HA rule db keeps it apart from: on-b"


async def test_guests_that_keep_together_are_refused_before_they_are_split(pve, placer):
    pve.guest(200, "c", 1)
    pve.ha_rule("app", 101, 103, 200, 999, affinity="positive")
    assert await placer.node(mib=3000, haRules=["app"]) == "c"
    refused = await placer.refusal(mib=3000, haRules=["app"])
    assert refused["nodes"]["d"] == "HA rule app keeps together on c"


@pytest.mark.parametrize(
    ("nodes", "strict", "down", "expected"),
    [
        ("b,c", 1, {}, "bc"),
        ("b:2,c:1,d", 1, {}, "b"),
        ("b:2,c:1,d", 1, {"status": "offline"}, "c"),
        ("b:2,c:1,d", 0, {"hastate": "maintenance"}, "c"),
        ("b", 0, {}, "b"),
        ("b", 0, {"status": "offline"}, "acd"),
        ("b", 1, {"status": "offline"}, ""),
    ],
)
async def test_node_affinity_passes_where_ha_would_leave_it(
    pve, placer, nodes, strict, down, expected
):
    pve.ha_rule("Fast", 104, nodes=nodes, strict=strict)
    pve.update("b", **down)
    assert await passing(placer, "Fast") == expected


async def test_a_full_preferred_node_is_no_reason_to_go_where_ha_would_move_it_from(pve, placer):
    pve.ha_rule("fast", 104, nodes="b")
    pve.guest(200, "b", 4000)
    assert (await placer.refusal(haRules="fast"))["nodes"]["a"] == "HA rule fast keeps it on b"


async def test_it_shares_the_other_rules_of_the_guests_that_it_keeps_together_with(pve, placer):
    pve.ha_rule("app", 901, 902, affinity="positive")
    pve.ha_rule("chained", 902, 903, affinity="positive")
    assert await passing(placer, "app") == "abcd"
    pve.ha_rule("theirs", 903, 101, affinity="negative")
    assert await passing(placer, "app") == "bcd"
    pve.ha_rule("the other's companions", 101, 102, affinity="positive")
    assert await passing(placer, "app") == "cd"
    pve.ha_rule("where", 901, nodes="a,b,c", strict=1)
    assert await passing(placer, "app") == "c"


@pytest.mark.parametrize(
    ("fault", "expected", "note"),
    [
        ({"disable": 1}, "abcd", "HA rule db is disabled, so it was not applied"),
        ({"errors": {"resources": ["rule is ineffective"]}}, "bcd", "HA ignores it until"),
    ],
)
async def test_a_rule_that_ha_ignores(pve, placer, fault, expected, note):
    pve.ha_rule("db", 101, 901, affinity="negative", **fault)
    pve.ha_rule("app", 901, 902, affinity="positive")
    assert await passing(placer, "app") == "abcd"
    assert await passing(placer, "db") == expected
    assert note in (await placer.place(haRules="db"))["notes"][0]


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ("databse", "there is no HA rule databse; did you mean database?"),
        ("x", "until it exists, use apart or together"),
        ("east,tiers", "one node affinity rule, and it would have east, tiers"),
        ("tiers,database", "has several priorities"),
        ("database,app", "keeps apart guests that keep together"),
        ("future", "of a kind that this release does not know"),
    ],
)
async def test_rules_that_the_guest_could_not_join(pve, placer, rules, cause):
    pve.ha_rule("database", 101, 102, affinity="negative")
    pve.ha_rule("app", 101, 901, affinity="positive")
    pve.ha_rule("east", 103, nodes="a,b")
    pve.ha_rule("tiers", 104, nodes="a:2,b:1")
    pve.ha_rule("future", 104, type="rack-affinity")
    assert cause in (await placer.refusal(haRules=rules))["error"]
    assert await placer.states() == {}


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (None, "they need version 9.0"),
        ({"status": 403}, "lacks Sys.Audit on /;"),
        ({"text": '{"data": null}'}, "cannot read /cluster/ha/rules"),
        ({"text": '{"data": [{"rule": "a", "type": "b", "nodes": "a:b"}]}'}, "nodes of a rule"),
    ],
)
async def test_rules_that_cannot_be_read_stop_only_new_requests_that_name_one(
    pve, placer, reply, cause
):
    async def replace(request):
        return web.Response(**reply) if reply and request.path.endswith("rules") else None

    pve.ha_rule("db", 101, 102, affinity="negative")
    first = await placer.place("first", haRules="db")
    pve.version, pve.before_reply = 8, replace
    assert cause in (await placer.refusal(haRules="db", status=503))["error"]
    assert await placer.place("first", haRules=["db", "db"]) == first
    assert await placer.fits()
