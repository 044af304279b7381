"""The scheduler over objects fed by hand, where a test chooses what each patch does."""

import asyncio
import itertools

import pytest

from extender.kube.client import UNREACHABLE, ApiError
from extender.machines.ironcore.service import IronCoreService
from extender.sandbox.objects import merged
from tests.support.ironcore import machine, pool, pool_of
from tests.support.world import ManualClock, with_uid

GONE = {"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}}


class Site:
    """It is also the API client. `stored` is what the API server has."""

    def __init__(self):
        self.clock, self.stored, self.notices, self.failures = ManualClock(), {}, [], []
        self.patches = []
        self._versions = itertools.count(1)
        self.service = IronCoreService(self, "default/lease", 15, 60, self.clock)
        self.service.events.warn = self.notices.append
        self.service.scheduler.start()

    def write(self, raw):
        raw = merged(with_uid(raw), {"metadata": {"resourceVersion": str(next(self._versions))}})
        self.stored[raw["metadata"]["name"]] = raw
        return raw

    def add(self, *raws):
        for raw in raws:
            self.service.fleet.cache.stores[raw["kind"]].put(self.write(raw))

    def delete(self, name):
        kind = self.stored.pop(name)["kind"]
        self.service.fleet.cache.stores[kind].remove(
            f"default/{name}" if kind == "Machine" else name
        )

    async def get(self, path, timeout):
        return self.stored[path.rpartition("/")[2]]

    async def merge_patch(self, path, patch):
        name = path.rpartition("/")[2]
        self.patches.append((name, pool_of(patch)))
        status, lands = self.failures.pop(0) if self.failures else (None, True)
        if patch["metadata"]["resourceVersion"] != self.stored[name]["metadata"]["resourceVersion"]:
            raise ApiError(409, "the object has been modified")
        if lands:
            self.write(merged(self.stored[name], patch))
        if status is not None:
            raise ApiError(status, "no luck")
        return self.stored[name]

    async def settle(self, seconds=0):
        """Lets time pass, and does all that is due. Returns each machine's pool."""
        self.clock.now += seconds
        scheduler = self.service.scheduler
        scheduler.worker.work.set()
        while scheduler.worker.work.is_set():
            scheduler.worker.work.clear()
            while not scheduler.step():
                pass
            await scheduler.worker.drain()
        return {n: pool_of(raw) for n, raw in self.stored.items() if raw["kind"] == "Machine"}

    def metric(self, name, **labels):
        return self.service.metrics.get_sample_value(name, labels)


@pytest.fixture
def site():
    return Site()


@pytest.mark.parametrize(
    ("toleration", "tolerated"),
    [
        ({"key": "k", "value": "v"}, True),
        ({"key": "k", "operator": "Equal", "value": "v", "effect": "PreferNoSchedule"}, True),
        ({"key": "k", "operator": "Exists"}, True),
        ({"operator": "Exists"}, True),
        ({"value": "v"}, True),
        ({"key": "k"}, False),
        ({"key": "other", "operator": "Exists"}, False),
        ({"key": "k", "operator": "Exists", "effect": "NoExecute"}, False),
        ({"key": "k", "operator": "In", "value": "v"}, False),
    ],
)
async def test_tolerations(site, toleration, tolerated):
    taint = {"key": "k", "value": "v", "effect": "PreferNoSchedule"}
    site.add(pool("a", taints=[taint], x=1), machine("m", tolerations=[toleration]))
    assert await site.settle() == {"m": "a" if tolerated else None}


@pytest.mark.parametrize(
    ("status", "taken"),
    [
        ({"x": 3}, 3),
        ({"x": "2500m"}, 3),
        ({"x": "1k"}, 5),
        ({"x": "1E"}, 5),
        ({"x": -1}, 0),
        ({"capacity": {"x": 4}, "x": 1}, 4),
        ({"capacity": {"y": 4}, "x": 1}, 1),
        ({"capacity": {"x": 0}, "x": 4}, 0),
    ],
)
async def test_how_many_a_pool_takes(site, status, taken):
    site.add(pool("a", **status), *(machine(f"m{number}") for number in range(5)))
    assert list((await site.settle()).values()) == ["a"] * taken + [None] * (5 - taken)


@pytest.mark.parametrize(
    ("slots", "others", "taken"),
    [
        ({"x": 3, "y": 3}, "y", 2),
        ({"x": 6, "y": 3, "z": 2}, "yz", 1),
        ({"x": 7, "y": 3}, "y", 4),
        ({"x": 2, "y": 49}, "y", 1),
        ({"x": 4, "y": 1}, "yy", 0),
        ({"x": 4, "y": 0}, "y", 0),
        ({"x": 8, "y": 2, "none": 0}, ["withdrawn"], 4),
    ],
)
async def test_other_classes_take_their_share_of_the_host(site, slots, others, taken):
    site.add(pool("a", **slots), *(machine(f"o{n}", each, on="a") for n, each in enumerate(others)))
    site.add(*(machine(f"m{number}") for number in range(9)))
    assert list((await site.settle()).values()).count("a") == len(others) + taken


async def test_a_patch_in_doubt_keeps_the_host_from_other_classes(site):
    site.add(pool("a", x=1, y=4), machine("m1"), machine("m2", "y"))
    site.failures.append((UNREACHABLE, False))
    assert await site.settle() == {"m1": None, "m2": None}
    site.delete("m1")
    assert await site.settle() == {"m2": "a"}


async def test_small_machines_leave_whole_pools_to_large_ones_that_wait(site):
    site.add(*(pool(name, x=8, large=1) for name in "abc"))
    site.add(*(machine(f"m{n}") for n in range(3)), *(machine(f"l{n}", "large") for n in range(2)))
    assert list((await site.settle()).values()) == [*"aaabc"]


def created(raw, minute):
    return merged(raw, {"metadata": {"creationTimestamp": f"2026-01-01T00:{minute:02}:00Z"}})


def running(**counts):
    """So many small machines on each pool, named after it."""
    return [machine(f"{on}{n}", on=on) for on, count in counts.items() for n in range(count)]


@pytest.mark.parametrize("failover", [False, True])
async def test_smaller_machines_that_keep_coming_do_not_starve_a_large_one(site, failover):
    site.add(pool("a", x=4, large=1), pool("b", x=4, large=1), *running(a=4, b=4))
    site.add(created(machine("big", "large"), 1))
    for number in range(4):
        for name in "ab":
            assert (await site.settle())["big"] is None
            site.add(created(machine(f"new-{name}{number}"), 2 + number))
            site.delete(f"{name}{number}")
            if name == "a" and number == 3:
                break
        if failover:
            site.service.scheduler.stop()
            site.service.scheduler.start()
    pools = await site.settle()
    assert pools.pop("big") == "a"
    assert [on for name, on in pools.items() if name.startswith("new")].count("b") == 3


async def test_the_kept_pool_is_the_one_closest_to_fitting(site):
    site.add(*(pool(name, x=4, large=1) for name in "abc"), *running(a=3, b=1, c=3))
    site.add(created(machine("big", "large"), 1), created(machine("big2", "large"), 2))
    site.add(*(created(machine(f"m{n}"), 3) for n in range(3)))
    pools = await site.settle()
    assert [pools[f"m{n}"] for n in range(3)] == ["a", "c", None]
    assert site.notices[-1].message.endswith(
        "the room is kept for an older, larger machine: b (for default/big, of class large)"
    )
    site.delete("big")
    assert (await site.settle())["m2"] is None
    site.delete("big2")
    assert (await site.settle())["m2"] == "b"


@pytest.mark.parametrize(
    "big",
    [
        created(machine("big", "large"), 3),
        created(machine("big", "large", machinePoolSelector={"zone": "none"}), 1),
        created(machine("big", "too-large"), 1),
        created(machine("big", "unknown"), 1),
        merged(created(machine("big", "large"), 1), GONE),
    ],
    ids=["younger", "no pool suits it", "no pool could hold it", "unknown class", "being deleted"],
)
async def test_no_room_is_kept_for_a_machine_that_has_no_claim_to_it(site, big):
    site.add(pool("a", x=4, large=1, **{"too-large": 0}), *running(a=1))
    site.add(big, created(machine("m"), 2))
    assert (await site.settle())["m"] == "a"


async def test_a_machine_that_is_stuck_in_one_zone_does_not_cost_another_its_turn(site):
    site.add(*(pool(n, labels={"zone": n}, x=4, large=1) for n in "abc"), *running(a=1, b=2, c=3))
    site.add(created(machine("lost", "large", machinePoolSelector={"zone": "none"}), 0))
    site.add(created(machine("pinned", "large", machinePoolSelector={"zone": "a"}), 1))
    site.add(created(machine("anywhere", "large"), 2))
    site.add(created(machine("m1"), 3), created(machine("m2"), 3))
    pools = await site.settle()
    assert (pools["m1"], pools["m2"]) == ("c", None)


async def test_a_smaller_machine_may_take_what_the_older_one_leaves(site):
    site.add(pool("a", x=4, half=2), created(machine("big", "half"), 1))
    site.failures.append((500, False))
    await site.settle()
    site.add(*(created(machine(f"m{n}"), 2) for n in range(3)))
    assert await site.settle() == {"big": None, "m0": "a", "m1": "a", "m2": None}
    assert await site.settle(1) == {"big": "a", "m0": "a", "m1": "a", "m2": None}


async def test_a_machine_whose_patch_is_rejected_keeps_no_room(site):
    site.add(pool("a", x=4, large=1), *running(a=1))
    site.add(created(machine("big", "large"), 1), created(machine("m"), 2))
    assert (await site.settle())["m"] is None
    site.failures.append((403, False))
    site.delete("a0")
    assert await site.settle() == {"big": None, "m": "a"}


async def test_the_kept_room_moves_when_its_pool_no_longer_suits(site):
    site.add(pool("a", x=4, large=1), pool("b", x=4, large=1), *running(a=1, b=4))
    site.add(created(machine("big", "large"), 1), created(machine("m"), 2))
    assert (await site.settle())["m"] is None
    site.add(pool("a", x=4))
    assert (await site.settle())["m"] == "a"


@pytest.mark.parametrize(
    ("ready", "state", "used"),
    [
        (None, "Ready", True),
        (None, "Offline", False),
        (None, None, False),
        ("Unknown", "Ready", False),
        ("True", "Pending", True),
    ],
)
async def test_a_ready_condition_overrules_the_state(site, ready, state, used):
    site.add(pool("a", ready=ready, state=state, x=1), machine("m"))
    assert await site.settle() == {"m": "a" if used else None}


async def test_machines_of_every_namespace_count_even_while_their_pool_is_gone(site):
    elsewhere = merged(machine("theirs", on="a"), {"metadata": {"namespace": "other"}})
    site.add(pool("a", x=1), merged(elsewhere, GONE))
    site.delete("a")
    site.add(pool("a", x=1), machine("m"))
    assert (await site.settle())["m"] is None


async def test_ties_go_by_name_and_the_oldest_machine_goes_first(site):
    site.add(pool("b", x=1), pool("a", x=1))
    for name, day in [("m1", 3), ("m2", 1), ("m3", 2)]:
        site.add(merged(machine(name), {"metadata": {"creationTimestamp": f"2026-01-0{day}"}}))
    site.service.scheduler.stop()
    site.add(merged(machine("m4"), {"metadata": {"creationTimestamp": "2026-01-04"}}))
    assert not any((await site.settle()).values())
    site.service.scheduler.start()
    assert await site.settle() == {"m1": None, "m2": "a", "m3": "b", "m4": None}


async def test_the_event_names_each_pool_s_reason_and_is_posted_again(site):
    site.add(
        merged(pool("leaving", x=9), GONE),
        pool("garbled", x="lots"),
        pool("unlabelled", x=9),
        *(pool(f"down{number}", ready="Unknown", x=9) for number in range(7)),
        machine("m", machinePoolSelector={"zone": "north"}),
        merged(machine("deleted"), GONE),
    )
    assert await site.settle() == {"m": None, "deleted": None}
    assert [notice.message for notice in site.notices] == [
        "No machine pool can take it: cannot be read: garbled (status.allocatable.class/machine.x: "
        "'lots' is not a quantity such as 10Gi or 500M); being deleted: leaving; not Ready: down0, "
        "down1, down2, down3, down4 and 2 more; machinePoolSelector does not match: unlabelled "
        "(lacks zone=north)"
    ]
    assert site.metric("extender_refusals_total", rule="ready") == 1
    await site.settle(601)
    assert len(site.notices) == 2


async def test_a_machine_with_a_mistyped_field_stops_no_other_and_still_counts(site):
    site.add(pool("a", x=2), machine("bad", tolerations=7), machine("old", on="a", tolerations=7))
    site.add(machine("m1"), machine("m2"))
    assert await site.settle() == {"bad": None, "old": "a", "m1": "a", "m2": None}


async def test_a_slot_stays_taken_however_late_the_watch_is(site):
    site.add(pool("a", x=1), machine("m1"), machine("m2"))
    await site.settle()
    assert await site.settle(3600) == {"m1": "a", "m2": None}


async def test_a_machine_seen_on_another_pool_frees_the_first(site):
    site.add(pool("a", x=1), pool("b", x=0), machine("m1"), machine("m2"))
    await site.settle()
    site.add(machine("m1", on="b"))
    assert await site.settle() == {"m1": "b", "m2": "a"}


async def test_a_queued_machine_that_has_been_bound_is_left_alone(site):
    site.add(pool("a", x=2), machine("seen"), machine("unseen"), machine("seen", on="b"))
    site.write(machine("unseen", on="b"))
    await site.settle()
    assert await site.settle(60) == {"seen": "b", "unseen": "b"}
    assert (site.patches, site.notices) == ([("unseen", "a")], [])
    assert site.metric("extender_holds") == site.metric("extender_waiting_machines") == 0


async def test_a_refused_patch_frees_the_slot_and_is_retried_ever_later(site):
    site.add(pool("a", x=1), machine("m1"), machine("m2"))
    site.failures += [(500, False)]
    assert await site.settle() == {"m1": None, "m2": "a"}
    assert [notice.reason for notice in site.notices] == ["FailedBinding"]

    site.failures += [(403, False)]
    site.delete("m2")
    assert await site.settle(0.25) == await site.settle(0.25) == {"m1": None}
    assert await site.settle(0.25) == {"m1": "a"}
    assert site.metric("extender_bind_failures_total") == 2


async def test_a_throttled_patch_pauses_them_all(site):
    async def throttled(_path, _patch):
        del site.merge_patch
        raise ApiError(429, "too many requests", retry_after=5)

    site.merge_patch = throttled
    site.add(pool("a", x=2), machine("m1"))
    await site.settle()
    site.add(machine("m2"))
    assert await site.settle(4) == {"m1": None, "m2": None}
    assert await site.settle(2) == {"m1": "a", "m2": "a"}


@pytest.mark.parametrize("landed", [True, False])
@pytest.mark.parametrize("status", [UNREACHABLE, 504, 500])
async def test_a_patch_that_may_have_landed_keeps_its_slot(site, status, landed):
    site.add(pool("a", x=1), machine("m1"), machine("m2"))
    site.failures.append((status, landed))
    await site.settle()
    site.add(pool("b", x=1))
    pools = await site.settle(1)
    assert sorted(pools.values()) == ["a", "b"]
    assert pools["m1"] == "a" or (status, landed) == (500, False)
    assert site.metric("extender_holds") == 0


async def test_a_slot_in_doubt_is_given_up_at_the_time_limit(site):
    site.add(pool("a", x=1), machine("m"))
    site.failures.append((UNREACHABLE, False))
    await site.settle()
    site.add(pool("a", ready="False", x=1), pool("b", x=1))
    assert await site.settle(119) == {"m": None}
    assert await site.settle(2) == {"m": "b"}


async def test_only_so_many_patches_are_in_flight(site):
    site.add(pool("a", x=99), *(machine(f"m{number}") for number in range(40)))
    while not site.service.scheduler.step():
        pass
    await asyncio.sleep(0)
    assert len(site.patches) == 16
    assert set((await site.settle()).values()) == {"a"}
