"""A pool of 100Gi under creates, deletions, figures and restarts in a seeded random order."""

import heapq
import itertools
import math
from random import Random

import pytest

from extender.sandbox.objects import GIB
from tests.support.csi import CsiWorld
from tests.support.world import volume_of

TOTAL, LAG = 100, 150
POLL, WRITE_DELAY = 40, 9
"""Seconds: a figure is measured at least this often, and written at most this much later."""


class Churn:
    def __init__(self, seed):
        self.random, self.world = Random(seed), CsiWorld()
        self.now, self.queue, self.serials = 0, [], itertools.count()
        self.on_disk, self.to_make, self.bound = {}, {}, {}
        self.figure, self.written_at, self.objects = TOTAL, 0, ["a"]
        self.deleted_at = self.forgot_deletion_at = self.short_life_ends = -math.inf

    def later(self, seconds, action, *arguments):
        heapq.heappush(self.queue, (self.now + seconds, next(self.serials), action, arguments))

    @property
    def free(self):
        return TOTAL - sum(self.on_disk.values()) - sum(self.to_make.values())

    def create(self):
        """The figure may show the volume before its PersistentVolume does, or long after."""
        name, size = f"c{next(self.serials)}", self.random.choice([10, 20, 20, 30])
        self.world.claim(name, size)
        if not self.world.judge(name, nodes=["a"], hold=True).passed:
            return
        self.world.select(name, "a")
        self.to_make[name] = size
        made = self.random.choice([0, 2, 15])
        self.later(made, lambda: self.change(name, self.to_make.pop(name)))
        self.later(made + self.random.choice([0, 2, 15]), self.bind, name, size)

    def bind(self, name, size):
        self.world.make(name, "a", size)
        self.world.bind(name)
        self.bound[name] = self.now

    def delete(self):
        """Its space is freed before or after its PersistentVolume goes."""
        if self.bound:
            name = self.random.choice(sorted(self.bound))
            freed, gone = self.random.choices([0, 3, 20], k=2)
            if self.bound.pop(name) > self.now - POLL - WRITE_DELAY:
                self.short_life_ends = self.now + 20 + POLL + WRITE_DELAY
            self.deleted_at = self.now + 20
            self.world.delete("PersistentVolumeClaim", name)
            self.later(freed, self.change, name, 0)
            self.later(gone, self.world.delete, "PersistentVolume", volume_of(name))

    def change(self, name, size):
        self.on_disk[name] = size
        if self.random.random() < 0.6:
            self.measure()

    def measure(self):
        self.written_at = max(self.written_at, self.now + self.random.randint(0, WRITE_DELAY))
        self.later(self.written_at - self.now, self.write, TOTAL - sum(self.on_disk.values()))

    def write(self, figure):
        """An unchanged figure is mostly not written."""
        self.objects = self.objects or [f"anew{next(self.serials)}"]
        repeats, self.figure = figure == self.figure, figure
        if not repeats or self.random.random() < 0.2:
            for name in self.objects:
                self.world.publish(name, figure, labels={"kubernetes.io/hostname": "a"})

    def duplicate(self):
        self.objects.append(f"copy{next(self.serials)}")
        self.figure = None
        self.measure()

    def lose_figures(self):
        for key, _ in list(self.world.context.cache.stores["CSIStorageCapacity"].items()):
            self.world.delete("CSIStorageCapacity", key.partition("/")[2])
        self.objects, self.figure = [], None

    def restart(self):
        # A volume that came and went before any figure showed it leaves no trace to restart from.
        if self.now > self.short_life_ends:
            self.forgot_deletion_at = self.deleted_at
            self.world.restart(self.random.choice([list, reversed]))

    def step(self, *, busy):
        actions = self.create, self.delete, self.duplicate, self.lose_figures, self.restart
        if busy and self.random.random() < 0.4:
            self.random.choices(actions, [12, 5, 0.5, 1, 2])[0]()
        if self.now % POLL == 0:
            self.measure()
        while self.queue and self.queue[0][0] <= self.now:
            *_, action, arguments = heapq.heappop(self.queue)
            action(*arguments)
            self.check()
        self.now += 2
        self.world.advance(2)
        if self.now % 10 == 0:
            self.check()

    def verdict(self, gib):
        self.world.claim("probe", gib)
        result = self.world.judge("probe", nodes=["a"])
        return "passes" if result.passed else "waits" if result.parked else "refused"

    def check(self):
        assert self.verdict(self.free + 1) != "passes"
        # What fits, and kube-scheduler would allow, is never refused for good.
        volumes = self.world.storage.persistent_volumes
        freed_unseen = (each for each in volumes if not self.on_disk[each.claim_key.split("/")[1]])
        allowed = min(self.free - sum(each.size for each in freed_unseen) // GIB, self.figure or 0)
        if allowed > 0 and self.now > self.forgot_deletion_at + LAG:
            assert self.verdict(allowed) != "refused"


@pytest.mark.parametrize("seed", [*range(16), 25, 40])
def test_no_overfill_no_refusal_on_a_guess_and_all_room_is_back_within_the_lag(seed):
    churn = Churn(seed)
    churn.lose_figures()
    while churn.now < 400:
        churn.step(busy=True)
    while churn.now < 400 + 30 + LAG:
        churn.step(busy=False)
    assert churn.world.free() == churn.free
    assert churn.verdict(churn.free + 1) == "refused"
