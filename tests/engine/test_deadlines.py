import contextlib
import math

from extender.engine.deadlines import SPARE_ENTRIES, Deadlines
from tests.support.world import ManualClock


def test_deadlines_run_in_order_once_and_can_be_moved_or_cancelled():
    clock, ran = ManualClock(), []
    deadlines = Deadlines(clock)
    for key, seconds in [("late", 3), ("moved", 1), ("cancelled", 1), ("early", 2), ("moved", 9)]:
        deadlines.after(key, seconds, lambda key=key: ran.append(key))
    deadlines.cancel("cancelled")
    assert deadlines.seconds_to_next() == 2
    clock.now += 5
    deadlines.run_due()
    deadlines.run_due()
    assert (ran, "moved" in deadlines, deadlines.seconds_to_next()) == (["early", "late"], True, 4)
    deadlines.at("moved", math.inf, ran.clear)
    assert deadlines.seconds_to_next() == math.inf


def test_one_that_raises_stops_neither_the_others_nor_its_own_repeats():
    clock, ran = ManualClock(), []
    deadlines = Deadlines(clock, lambda _: contextlib.suppress(ZeroDivisionError))
    deadlines.every(1, lambda: ran.append("broken") or 1 / 0)
    deadlines.after("sound", 1, lambda: ran.append("sound"))
    for _ in range(2):
        clock.now += 1
        deadlines.run_due()
    assert ran == ["broken", "sound", "broken"]


def test_an_action_can_cancel_another_that_is_due():
    deadlines, ran = Deadlines(ManualClock()), []
    deadlines.after("first", 0, lambda: deadlines.cancel("second"))
    deadlines.after("second", 0, lambda: ran.append("second"))
    deadlines.run_due()
    assert ran == []


def test_moving_a_deadline_again_and_again_takes_no_more_memory():
    deadlines = Deadlines(ManualClock())
    for seconds in range(10 * SPARE_ENTRIES):
        deadlines.after("key", seconds, list)
    assert len(deadlines._heap) <= SPARE_ENTRIES + 2
