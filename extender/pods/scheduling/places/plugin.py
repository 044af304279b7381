"""Keeps other pods out of the kept places, and checks that each place is still wanted."""

import asyncio
import math
from collections.abc import Sequence
from typing import Any

import structlog

from extender.engine.nodes import Mask
from extender.engine.plugins import PluginResult
from extender.engine.rules import Rule
from extender.engine.signals import pause_until
from extender.kube.client import ApiError
from extender.pods.cluster.pod import Pod
from extender.pods.framework.kept_room import leave_room
from extender.pods.framework.plugin import PodPlugin
from extender.pods.scheduling.places.cache_lag import CacheLag
from extender.pods.scheduling.places.place import Place
from extender.pods.scheduling.places.successors import successor_is_coming
from extender.pods.scheduling.places.table import PLACES_CHANGED, Places
from extender.pods.volumes.plugin import VolumePlugin

log = structlog.get_logger()

REVIEW_INTERVAL = 1.0
"""Seconds between two looks at a place. Controllers are not watched, so this finds a scale-down."""
REVIEW_GAP = 0.02
"""Seconds between two places, which bounds our reads when a whole cluster restarts."""

PLACE: Rule[Any] = Rule(
    "place",
    requires="The pod leaves the CPU, memory, ports and anti-affinity that are kept for a pod of "
    "at least its priority, which is restarting or waiting on the node that has its data",
    waits_for="a pod to get back to its data",
    remedy="nothing: a place is kept for at most `keepPlaceFor`",
)
WHOSE = "a pod whose data is there"
_KEPT = PLACE.refusal(f"node(s) refused: their room is kept for {WHOSE}")
_MAYBE_KEPT = PLACE.refusal(f"node(s) cannot take the pod yet: their room may be needed by {WHOSE}")


class KeptPlaces(PodPlugin):
    rules = (PLACE,)

    def __init__(self, volumes: VolumePlugin, plugins: Sequence[PodPlugin]) -> None:
        self._context = context = volumes.storage.context
        self.places = Places(volumes, plugins)
        self._cache_lag = CacheLag(context, self.places, _MAYBE_KEPT)

    def start(self) -> None:
        self.places.enabled = self._context.options.keep_place_for > 0
        if self.places.enabled:
            self.places.open_for_waiting_pods()

    async def run(self) -> None:
        self.places.enabled = self._context.options.keep_place_for > 0
        while True:
            self.places.opened.clear()
            if await self.review_next():
                await asyncio.sleep(REVIEW_GAP)
            else:
                pause = REVIEW_INTERVAL / 4 if self.places.by_node else math.inf
                await pause_until(self.places.opened, pause)

    async def review_next(self) -> bool:
        """Whether a place was due."""
        now = self._context.clock()
        place = min(self.places, key=lambda each: each.reviewed_at, default=None)
        if not (place and self._context.acting and place.reviewed_at + REVIEW_INTERVAL <= now):
            return False
        place.reviewed_at = now
        with self._context.guard(place.owner):
            self.places.review(place)
            if place in self.places and place.previous and not place.waiting:
                await self._ask_controller(place, place.previous)
        return True

    def assess_offer(self, pod: Pod, offered: Mask) -> PluginResult | None:
        return self._cache_lag.check(pod, offered) if self.places.enabled else None

    def assess(self, pod: Pod, offered: Mask) -> PluginResult | None:
        if not self.places.by_node or not (ahead := self._ahead_of(pod)):
            return None
        context, among = self._context, offered.copy()
        if (assumed := context.assumed.get(pod.uid)) and assumed.pinned_to:
            among &= context.index.only(assumed.pinned_to)
        # kube-scheduler already keeps a preemptor's room, so refusing it would free nothing.
        among[context.index.find(pod.nominated_node)] = False
        kept = [each.room for each in ahead]
        if result := leave_room(context, pod, among, kept, _KEPT, _MAYBE_KEPT):
            result.depends_on.add(PLACES_CHANGED)
        return result

    def _ahead_of(self, pod: Pod) -> list[Place]:
        """The places that the pod must leave alone."""
        ahead = [each for each in self.places if each.owner.priority >= pod.priority]
        if own := self.places.of(pod):
            rank = min(each.rank for each in own)
            return [each for each in ahead if each not in own and each.rank < rank]
        return ahead

    async def _ask_controller(self, place: Place, stopped: Pod) -> None:
        running = sum(
            each.live and any(use.key == place.claim for use in each.claims)
            for each in self._context.model.pods_on(place.node)
        )
        try:
            coming = await successor_is_coming(self._context.client, stopped, running)
        except (ApiError, ValueError) as error:
            log.warning("cannot read a pod's controller", pod=stopped.key, error=str(error))
            return
        if coming:
            self.places.expect_successor(place)
        elif not place.waiting:
            self.places.close(place)
