import asyncio
import itertools
import re
from random import Random

import pytest

from extender.machines.proxmox.id_patterns import IdPattern


@pytest.fixture(autouse=True)
def guests(pve):
    pve.node("a")
    pve.node("dead", status="offline")
    pve.guest(100, "a", 1, kind="lxc")
    pve.guest(101, "a", 1, template=1, status="stopped")
    pve.guest(103, "dead")
    pve.guest(200, "a")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, [102, 104, 105]),
        ({"vmidRange": "100-104"}, [102, 104, "vmidRange 100-104 has no free vmid"]),
        ({"vmidRange": " 199 - 201 ", "vmidRegex": "7"}, [199, 201]),
        ({"vmidRegex": "0$"}, [110, 120]),
        ({"vmidRegex": "^[12]0[01]$"}, [201, "no free vmid from 102 up matches vmidRegex"]),
        ({"vmidRegex": r"^9{7}[[:digit:]]9\z"}, [999999909, 999999919]),
        ({"vmidRegex": r"^((\d*)*)*5000000$"}, [5000000, 15000000]),
        ({"vmidRegex": r"(?x) \A (?P<a>\x33|\u0034) (?i:0) {2,} $ # round"}, [300, 400, 3000]),
        ({"vmidRegex": r"^[[:alnum:]]\pN[0-9--0-6]$"}, [107, 108, 109, 117]),
        ({"vmidRegex": "(?x) ^3 # [sic\n [5]0"}, [350, 3500]),
        ({"vmidRegex": "#|987654321"}, [987654321, "no free vmid from 102 up matches vmidRegex"]),
        ({"vmidRegex": f"({'|'.join(f'{n}1?' for n in range(10))}){{9}}"}, [100000000]),
        ({"vmid": 777, "vmidRange": "300-301"}, [777, "vmid 777 belongs to placement new0"]),
        ({"vmid": 100}, ["vmid 100 belongs to guest lxc/100"]),
        ({"vmid": "103"}, ["vmid 103 belongs to guest qemu/103"]),
    ],
)
async def test_the_choice_of_vmid(placer, fields, expected):
    answers = [(await placer.post(**fields))[1] for _ in expected]
    assert [each.get("vmid") or each["error"] for each in answers] == expected


async def test_the_datacenter_s_range_is_kept_unless_the_request_has_one(pve, placer):
    pve.first_id = 5000
    requests = [{}, {"vmidRegex": "1$"}, {"vmidRange": "100-9999"}]
    assert [(await placer.place(**each))["vmid"] for each in requests] == [5000, 5001, 102]


async def test_the_end_of_the_datacenter_s_range(pve, placer):
    pve.id_limit = 105
    answers = [await placer.place() for _ in range(2)]
    assert [each["vmid"] for each in answers] == [102, 104]
    assert "to the end of the datacenter's next-id range" in (await placer.refusal())["error"]
    for each in answers:
        pve.build(each)
    assert "range is full; widen it" in (await placer.refusal())["error"]
    assert (await placer.place(vmidRange="300-400"))["vmid"] == 300


@pytest.mark.parametrize("freed", ["released", "ours, destroyed", "another's, destroyed"])
async def test_a_freed_vmid_rests_across_restarts(pve, start, freed):
    placer = await start()
    if freed == "another's, destroyed":
        pve.guest(102, "a", 1)
    elif answer := await placer.place("web"):
        if freed == "released":
            await placer.client.delete("/placements/web")
        else:
            pve.build(answer)
    await placer.states()
    pve.destroy(102)
    placer = await start()
    assert (await placer.place())["vmid"] == 104
    placer.clock.now += 599
    error = (await placer.refusal(vmidRange="102-102"))["error"]
    assert error == "vmidRange 102-102 has no free vmid, but for those that rest (vmidRest)"
    assert await placer.fits(vmid=102)
    assert await (await start(vmid_rest=0)).fits(name="eager", vmidRange="102-102")
    placer.clock.now += 1
    assert (await placer.place())["vmid"] == 102


async def test_an_id_that_is_taken_just_after_the_inventory_is_not_given(pve, placer):
    made, proceed = pve.stall_next_inventory()
    placing = asyncio.create_task(placer.place("web"))
    await made.wait()
    pve.guest(102, "a")
    proceed.set()
    assert (await placing)["vmid"] == 104


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("[a-z]", "matches no vmid"),
        (r"^\d{1,2}$", "matches no vmid"),
        (r"\d{10}", "matches no vmid"),
        ("^0", "matches no vmid"),
        ("1^2", "matches no vmid"),
        (r"^(\d+)+x$", "matches no vmid"),
        ("(" * 30 + "1*" + "){9}" * 30, "not a usable"),
        ("(", "not a usable regular expression: unclosed group"),
        (r"(\d)\1", "not a usable regular expression: backreferences"),
        ("(?=1)", "not a usable regular expression: look-around"),
        ("^___$", "matches no vmid"),
        ("[0-9&&[^5]]", "not supported for vmids"),
        ("1" * 257, "at most 256"),
    ],
)
async def test_a_regex_that_cannot_serve_is_refused_before_proxmox_is_asked(
    pve, placer, pattern, cause
):
    refused = await placer.refusal(vmidRegex=pattern, status=400)
    assert re.match(f"vmidRegex: .*({cause})", refused["error"])
    assert not pve.calls


def random_pattern(random, depth=0):
    def part():
        if depth < 2 and random.random() < 0.25:
            branches = (random_pattern(random, depth + 1) for _ in range(random.randint(1, 2)))
            atom = f"({'|'.join(branches)})"
        else:
            atom = random.choice([*"0129.", r"\d", r"\D", "[1-3]", "[^1]", r"[^\s05]", "x"])
        anchor = random.choice(["^", "$", r"\b", r"\B", *[""] * 16])
        return atom + random.choice(["?", "*", "+?", "{2}", "{1,3}", *[""] * 6]) + anchor

    return random.choice(["^", ""]) + "".join(part() for _ in range(random.randint(1, 3)))


def test_the_ids_of_a_pattern_are_those_that_trying_each_one_finds():
    random, compared = Random(0), 0
    for _ in range(150):
        pattern, lowest = random_pattern(random), random.randint(100, 1500)
        expected = [n for n in range(lowest, 2500) if re.search(pattern, str(n))]
        try:
            ids = IdPattern(pattern).ids_from(lowest)
        except ValueError as error:
            assert "matches no vmid" in str(error), pattern  # noqa: PT017
            ids = []
        assert list(itertools.takewhile(lambda n: n < 2500, ids)) == expected, pattern
        compared += bool(expected)
    assert compared > 50
