from random import Random

import pytest

from extender.sandbox.objects import GIB
from tests.support.advice import ask
from tests.support.moves import Site, outcomes


async def test_the_smallest_move_that_is_enough_is_made(site):
    for claim, gib in {"small": 5, "medium": 20, "large": 70}.items():
        site.volume(claim, ["a"], gib)
    site.volume("filler", ["b"], 30)
    plan = await site.plan("rebalance")
    assert plan["moves"] == [{"claim": "default/medium", "from": "a", "to": "c", "size": 20 * GIB}]
    assert [(p["node"], p["before"] // GIB, p["after"] // GIB) for p in plan["pools"]] == [
        *(("a", 95, 75), ("b", 30, 30), ("c", 0, 20))
    ]
    assert "95%" in (await ask(site, "rebalance")).text


@pytest.mark.parametrize("seed", range(10))
async def test_it_overfills_nothing_and_a_second_run_finds_nothing(seed):
    random, homes = Random(seed), {}
    for node, left in zip("abcde", [98, 95, 90, 40, 10], strict=True):
        while (gib := random.randint(3, 40)) <= left or (gib := left):
            homes[f"v{len(homes)}"], left = (node, gib), left - gib

    def build():
        site = Site()
        for node in "abcde":
            site.add_node(node)
        for claim, (node, gib) in homes.items():
            site.volume(claim, [node], gib)
        return site

    plan = await build().plan("rebalance")
    assert plan["moves"]
    assert all(p["after"] <= max(p["before"], 80 * GIB) for p in plan["pools"])
    for move in plan["moves"]:
        homes[move["claim"].removeprefix("default/")] = (move["to"], move["size"] // GIB)
    assert (await build().plan("rebalance"))["moves"] == []


async def test_only_as_many_pods_as_needed_leave_the_node_that_has_a_waiting_pod_s_data(site):
    site.volume("data", ["a"], 10)
    site.run("db-0", None, "data", cpu="2")
    site.run("big-0", "a", cpu="2500m")
    site.run("tiny-0", "a", cpu="100m")
    plan = await site.plan("rebalance")
    assert [(s["action"], s["pods"]) for s in plan["steps"]] == [("make-room", ["default/big-0"])]
    assert outcomes(plan)["db-0"] == ("runs", "a")


async def test_the_data_moves_if_the_pods_in_the_way_may_not(site):
    site.volume("data", ["a"], 10)
    site.run("db-0", None, "data", cpu="2")
    site.run("big-0", "a", cpu="3", priority=10)
    assert [move["claim"] for move in (await site.plan("rebalance"))["moves"]] == ["default/data"]


async def test_free_space_is_gathered_for_a_new_claim(site):
    for node, gib in zip("abc", [30, 40, 50], strict=True):
        site.volume(f"on-{node}", [node], gib)
    site.claim("large", 90)
    site.run("db-0", None, "large")
    plan = await site.plan("rebalance")
    assert [move["claim"] for move in plan["moves"]] == ["default/on-a"]
    assert outcomes(plan)["db-0"] == ("runs", "a")
