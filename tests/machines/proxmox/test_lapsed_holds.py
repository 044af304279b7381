"""Terraform may apply long after it planned."""

import pytest
from aiohttp import web

HOLD_TIMEOUT, A_MONTH = 1800, 31 * 86_400


@pytest.fixture(autouse=True)
def two_nodes(pve):
    pve.node("a", 4097, cpu=0.01)
    pve.node("b", 4097, cpu=0.5)


async def lapse(placer):
    """Lets all holds end, and their vmids' rest too."""
    placer.clock.now += HOLD_TIMEOUT
    assert "held" not in (await placer.states()).values()
    placer.clock.now += A_MONTH


async def test_its_room_is_freed_but_its_vmid_goes_to_others_last(placer):
    for name in ("first", "second"):
        await placer.place(name, 4096)
        placer.clock.now += 1
    await lapse(placer)
    assert await placer.has_room_for_exactly(4096, node="a")
    assert (await placer.place())["vmid"] == 102
    assert (await placer.place(vmidRegex="^10[014]$"))["vmid"] == 104
    vmids = [(await placer.post(vmidRange="100-103"))[1].get("vmid") for _ in range(4)]
    assert vmids == [103, 100, 101, None]
    assert (await placer.place("first"))["vmid"] == 105


@pytest.mark.parametrize("resting", [True, False])
async def test_asking_again_gets_the_same_answer_though_another_is_better_now(pve, start, resting):
    placer = await start()
    first = await placer.place("web", diskGiB=10)
    placer.clock.now += HOLD_TIMEOUT
    assert await placer.states() == {}
    pve.update("a", cpu=0.99)
    pve.storage("a", "larger", 5000)
    placer = await start()
    placer.clock.now += HOLD_TIMEOUT if resting else A_MONTH
    assert (await placer.place("web", diskGiB=10, query={"dryRun": "true"}))["vmid"] == 100
    assert await placer.place("web", diskGiB=10) == first
    assert await placer.states() == {"web": "held"}
    assert await placer.has_room_for_exactly(3072, node="a")


async def test_an_answer_that_no_longer_fits_keeps_its_vmid_and_says_so(pve, placer):
    await placer.place("web")
    await lapse(placer)
    pve.guest(500, "a", 4000)
    answer = await placer.place("web")
    assert (answer["node"], answer["vmid"]) == ("b", 100)
    assert answer["notes"][0].endswith("no longer fits: node a, vmid 100, storage local-lvm")


@pytest.mark.parametrize(
    ("needs", "vmid"),
    [({"mib": 2048}, 100), ({"vmidRange": "200-300"}, 200), ({"vmid": 7000}, 7000)],
)
async def test_its_name_may_ask_for_something_else(placer, needs, vmid):
    await placer.place("web")
    await lapse(placer)
    assert (await placer.place("web", **needs))["vmid"] == vmid


async def test_a_late_apply_is_held_and_keeps_its_groups_while_it_is_built(pve, placer):
    first = await placer.place("db", 2048, apart="db")
    await lapse(placer)
    pve.guest(100, "a")
    assert "ask again in ten seconds" in (await placer.refusal("db", 2048, apart="db"))["error"]
    pve.guest(100, "a", 512, status="stopped", name="db")
    assert await placer.states() == {"db": "building"}
    assert await placer.has_room_for_exactly(2048, node="a")
    assert not await placer.fits(apart="db", node="a")
    assert await placer.place("db", 2048, apart="db") == first


@pytest.mark.parametrize("kind", ["qemu", "lxc"])
async def test_a_stranger_s_guest_with_its_vmid_is_not_taken_for_it(pve, placer, kind):
    await placer.place("web")
    await lapse(placer)
    pve.guest(100, "a", 1024, name="made-by-hand", kind=kind)
    assert (await placer.place("web"))["vmid"] == 101


async def test_a_clone_that_failed_can_be_tried_again_with_the_same_plan(pve, placer):
    first = await placer.place("web")
    pve.guest(100, "a", 512, status="stopped")
    assert await placer.states() == {"web": "building"}
    pve.destroy(100)
    await lapse(placer)
    assert (await placer.place("other"))["vmid"] == 101
    assert await placer.place("web") == first


async def test_releasing_it_frees_the_vmid(placer):
    await placer.place("web")
    await lapse(placer)
    await placer.client.delete("/placements/web")
    placer.clock.now += 600
    assert (await placer.place())["vmid"] == 100


async def test_a_failure_while_asking_again_loses_nothing(pve, placer):
    async def fail_the_check(request):
        return web.Response(status=500) if "vmid" in request.query else None

    first = await placer.place("web")
    await lapse(placer)
    pve.before_reply = fail_the_check
    await placer.refusal("web", status=503)
    pve.before_reply = None
    assert (await placer.place("other", node="b"))["vmid"] == 101
    assert await placer.place("web") == first


@pytest.mark.parametrize(("query", "states"), [({}, {"web": "held"}), ({"dryRun": "true"}, {})])
async def test_planning_again_renews_the_hold(placer, query, states):
    await placer.place("web")
    placer.clock.now += HOLD_TIMEOUT - 1
    await placer.place("web", query=query)
    placer.clock.now += HOLD_TIMEOUT - 1
    assert await placer.states() == states
