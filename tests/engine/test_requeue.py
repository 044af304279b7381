import math

import pytest

from extender.engine.pacing import Backoff, TokenBucket
from extender.engine.requeue import Cause, RequeueMap
from tests.support.world import ManualClock

ROOM, SNAPSHOT = ("room", "hdd"), ("snapshot", "nightly")


class Bench:
    def __init__(self, tries=None, capacity=100):
        self.clock = ManualClock()
        self.gave_up = []
        self.map = RequeueMap(
            Backoff(1, 60, tries),
            capacity,
            self.clock,
            lambda entry: self.gave_up.append(entry.uid),
        )

    def refuse(self, uid, *topics, priority=0, timed=False):
        return self.map.record(uid, None, priority, set(topics), timed)

    def due(self):
        return [(entry.uid, cause) for entry, cause in iter(self.map.pop, None)]

    def next_timer(self):
        delay = self.map.next_alarm()
        self.clock.now += delay
        return delay, self.due()


@pytest.fixture
def bench():
    return Bench()


def test_a_change_makes_only_those_that_wait_for_it_due(bench):
    bench.refuse("roomy", ROOM)
    bench.refuse("restore", SNAPSHOT)
    assert bench.map.notify(ROOM)
    assert not bench.map.notify(("room", "ssd"))
    assert bench.due() == [("roomy", Cause.CHANGE)]
    assert bench.map.next_alarm() == math.inf


def test_higher_priority_goes_first_and_then_the_longest_waiting(bench):
    for uid, priority in [("z-old", 0), ("low", -5), ("a-new", 0), ("urgent", 9), ("z-old", 0)]:
        bench.refuse(uid, ROOM, priority=priority)
    bench.map.notify(ROOM)
    assert [uid for uid, _ in bench.due()] == ["urgent", "z-old", "a-new", "low"]


def test_many_causes_queue_an_entry_once(bench):
    bench.refuse("pod", ROOM, SNAPSHOT, timed=True)
    bench.clock.now += 1
    for topic in (ROOM, SNAPSHOT, ROOM):
        bench.map.notify(topic)
    assert bench.due() == [("pod", Cause.TIMER)]


def test_a_new_refusal_replaces_what_is_waited_for(bench):
    bench.refuse("pod", SNAPSHOT)
    bench.refuse("pod", ROOM)
    assert (bench.map.notify(SNAPSHOT), bench.map.notify(ROOM)) == (False, True)


def test_the_timer_doubles_up_to_its_maximum_and_never_overflows(bench):
    bench.refuse("pod", timed=True)
    rounds = [bench.next_timer() for _ in range(1100)]
    assert [delay for delay, _ in rounds] == [1, 2, 4, 8, 16, 32] + [60] * 1094
    assert all(due == [("pod", Cause.TIMER)] for _, due in rounds)


def test_repeated_refusals_are_not_retries():
    bench = Bench(tries=2)
    for _ in range(8):
        bench.refuse("pod", timed=True)
        bench.clock.now += 0.0625
    assert bench.next_timer() == (0.5, [("pod", Cause.TIMER)])
    assert bench.gave_up == []


@pytest.mark.parametrize("refused_again", [True, False])
def test_running_out_is_reported_once_and_changes_still_count(refused_again):
    bench = Bench(tries=2)
    bench.refuse("pod", ROOM, timed=True)
    assert [len(bench.next_timer()[1]) for _ in range(2)] == [1, 1]
    assert bench.gave_up == []
    if not refused_again:
        assert bench.next_timer() == (4, [])
    bench.refuse("pod", ROOM, timed=True)
    bench.refuse("pod", ROOM, timed=True)
    assert (bench.gave_up, bench.map.next_alarm()) == (["pod"], math.inf)
    bench.map.notify(ROOM)
    assert bench.due() == [("pod", Cause.CHANGE)]


def test_a_failed_wake_up_backs_off_even_from_new_changes(bench):
    bench.refuse("pod", ROOM)
    entry = bench.map.get("pod")
    for expected in (0.2, 0.4, 0.8):
        bench.map.failed(entry, Cause.CHANGE)
        bench.map.notify(ROOM)
        assert bench.due() == []
        assert bench.next_timer() == (pytest.approx(expected), [("pod", Cause.CHANGE)])


def test_a_forgotten_entry_leaves_nothing_behind(bench):
    bench.refuse("pod", ROOM, timed=True)
    entry = bench.map.get("pod")
    bench.map.make_due("pod", Cause.CHANGE)
    bench.map.forget("pod")
    bench.map.failed(entry, Cause.CHANGE)
    assert (len(bench.map), bench.map.notify(ROOM), bench.due()) == (0, False, [])
    assert bench.map.next_alarm() == math.inf


def test_a_full_map_leaves_out_the_newest_of_the_lowest_priority():
    bench = Bench(capacity=2)
    kept = [bench.refuse(uid, ROOM) for uid in ("one", "two", "three")]
    bench.refuse("urgent", ROOM, priority=1)
    assert kept == [True, True, False]
    assert [entry.uid for entry in bench.map] == ["one", "urgent"]


def test_the_bucket_gives_a_burst_then_the_rate_and_can_be_paused():
    clock = ManualClock()
    bucket = TokenBucket(rate=4, burst=3, clock=clock)

    def waits(count):
        delays = []
        for _ in range(count):
            delays.append(bucket.delay())
            clock.now += delays[-1]
            bucket.take()
        return delays

    assert waits(5) == [0, 0, 0, 0.25, 0.25]
    clock.now += 100
    assert waits(4) == [0, 0, 0, 0.25]
    bucket.pause(7)
    assert waits(2) == [7, 0.25]


def test_an_entry_that_was_forgotten_comes_back_at_the_end_of_the_queue(bench):
    for uid in ("first", "second", "first"):
        bench.map.forget(uid)
        bench.refuse(uid)
        bench.map.make_due(uid, Cause.CHANGE)
    assert [uid for uid, _ in bench.due()] == ["second", "first"]


def test_a_crowd_that_is_taken_in_vain_at_each_change_leaves_a_turn_for_the_rest(bench):
    for uid in ("high1", "high2", "high3"):
        bench.refuse(uid, ROOM, priority=10)
    bench.refuse("low", ROOM)
    taken = []
    for _ in range(8):
        bench.map.notify(ROOM)
        entry, _ = bench.map.pop()
        bench.map.yield_turn(entry)
        taken.append(entry.uid)
    assert taken == ["high1", "high2", "high3", "low"] * 2


def test_writes_that_keep_failing_go_behind_the_others(bench):
    bench.refuse("denied", ROOM, priority=10)
    bench.refuse("plain", ROOM)
    for _ in range(2):
        bench.map.failed(bench.map.get("denied"), Cause.CHANGE)
    bench.clock.now += 1
    bench.map.notify(ROOM)
    assert [uid for uid, _ in bench.due()] == ["plain", "denied"]
