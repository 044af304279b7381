"""Opens and closes the kept places, as pods stop, wait and are bound.

A standby follows along. A new process cannot know who stopped before it began, but finds the
successors that already wait.
"""

import asyncio
import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

from extender.engine.decision import Decision
from extender.engine.groups import Groups
from extender.engine.nodes import some
from extender.engine.rules import Blocked
from extender.pods.cluster.assumed import AssumedPod
from extender.pods.cluster.claims import Claim
from extender.pods.cluster.nodes import Node
from extender.pods.cluster.pod import Pod
from extender.pods.framework.plugin import PodPlugin
from extender.pods.scheduling.places.place import Place
from extender.pods.scheduling.places.successors import CONTROLLERS
from extender.pods.volumes.plugin import VolumePlugin
from extender.pods.volumes.reservations.destinations import MOST_PINNED_NODES
from extender.pods.volumes.ties import ties_of_claim

PLACES_CHANGED = ("kept places", "changed")
MOST_WAITING_PER_NODE = 8
"""Of the pods that wait for one node, only so many get a place: by priority, then the oldest."""


class Places:
    def __init__(self, volumes: VolumePlugin, plugins: Sequence[PodPlugin]) -> None:
        """`plugins` are those that judge whether a waiting pod could start."""
        self._context = context = volumes.storage.context
        self._volumes = volumes
        self._plugins = plugins
        self._serials = itertools.count()
        self.enabled = False
        """Off while the caches fill, and in the commands, where nothing would end a place."""
        self.opened = asyncio.Event()
        self.by_node: dict[str, list[Place]] = {}
        self._by_claim: dict[str, list[Place]] = {}
        self._bound_after: dict[str, int] = {}
        """By the UID of each running pod that was bound while places were open: a serial."""
        self.waiting_for: Groups[str, str, None] = Groups()
        """By node: the keys of the waiting pods that their volumes tie to it."""
        context.pods.subscribe(self._on_pod, real_only=True)
        context.claims.subscribe(self._on_claim, real_only=True)
        context.nodes.subscribe(self._on_node, real_only=True)
        context.assumed.listeners.append(self._on_assumed)

    def __iter__(self) -> Iterator[Place]:
        return itertools.chain.from_iterable(self.by_node.values())

    def __contains__(self, place: Place) -> bool:
        return place in self.by_node.get(place.node, ())

    def of(self, pod: Pod) -> list[Place]:
        """Those that it waits for, or would be the successor in."""
        places = (each for use in pod.claims for each in self._by_claim.get(use.key, ()))
        return [each for each in places if not each.waiting or each.waiting.uid == pod.uid]

    def open_for_waiting_pods(self) -> None:
        """Room may have been freed for them while no extender was looking."""
        for node in list(self.waiting_for):
            for pod in self._first_waiting(node):
                if pod.owner or pod.unschedulable:
                    with self._context.guard(pod):
                        self._offer(node, pod)

    def review(self, place: Place) -> None:
        """Close the place if it can no longer serve, and note whether its pod could start."""
        claim = self._context.claims.get(place.claim)
        if not claim or not self._ties(claim, place.node):
            self.close(place)
            return
        ever, now = self._could_start(place.waiting, place.node) if place.waiting else (True, False)
        if not ever and not place.previous:
            self.close(place)
        elif now != place.can_start:
            place.can_start = now
            self._context.signals.emit(PLACES_CHANGED)

    def expect_successor(self, place: Place) -> None:
        if not place.expected:
            place.expected = True
            self._context.signals.emit(PLACES_CHANGED)

    def close(self, place: Place) -> None:
        if place in self:
            for table, key in ((self.by_node, place.node), (self._by_claim, place.claim)):
                table[key].remove(place)
                if not table[key]:
                    del table[key]
            if not self.by_node:
                self._bound_after.clear()
            self._context.deadlines.cancel(place)
            self._context.signals.emit(PLACES_CHANGED)

    def _open(self, node: str, claim: str, previous: Pod | None, waiting: Pod | None) -> Place:
        place = Place(node, claim, next(self._serials), previous, waiting)
        self.by_node.setdefault(node, []).append(place)
        self._by_claim.setdefault(claim, []).append(place)
        self._start_timer(place)
        self.opened.set()
        return place

    def _start_timer(self, place: Place) -> None:
        seconds = self._context.options.keep_place_for
        self._context.deadlines.after(place, seconds, partial(self.close, place))

    def _on_pod(self, _key: str, old: Pod | None, new: Pod | None) -> None:
        if not self.enabled:
            return
        if old and old.node and not old.finished and (not new or new.finished):
            self._pod_left(old, new)
        if not self._by_claim:
            return
        if new and new.node and not new.finished and not (old and old.node):
            self._bound_after[new.uid] = next(self._serials)
        its_places = [each for each in self.of(old) if each.waiting] if old and old.waiting else []
        for place in its_places:
            self._waiting_pod_changed(place, new)
        if new and new.live and not its_places and not (old and old.node == new.node):
            self._take_over(new)

    def _pod_left(self, pod: Pod, finished: Pod | None) -> None:
        # An operator's pod that ends by itself is a task, such as a backup, and has no successor.
        is_a_task = finished and not finished.deleting and pod.owner_kind not in CONTROLLERS
        # Else a tenant could start and stop one pod after another, and keep the room of them all.
        bound_after, own = self._bound_after.pop(pod.uid, -1), None
        came_later = bound_after >= 0 and any(
            each.previous and each.previous.namespace == pod.namespace and each.serial < bound_after
            for each in self
        )
        restarts = pod.owner and not is_a_task and not came_later
        if restarts and (claim := self._tying_claim(pod, pod.node)):
            own = self._open(pod.node, claim, pod, None)
            own.freed.update(pod.spec.requests)
            for successor in list(self._volumes.storage.waiting[claim].values()):
                if not own.waiting:
                    self._succeed(own, successor)
        for waiting in self._first_waiting(pod.node):
            if not (own and own.waiting and own.waiting.uid == waiting.uid):
                self._offer(pod.node, waiting, pod, bound_after)

    def _offer(
        self, node: str, waiting: Pod, leaver: Pod | None = None, bound_after: int = -1
    ) -> None:
        """Something has changed on the node that may let the waiting pod run there."""
        place = next((each for each in self.of(waiting) if each.node == node), None)
        if not place and (claim := self._tying_claim(waiting, node)):
            place = self._open(node, claim, None, waiting)
        if place:
            if leaver and bound_after < place.serial:  # A later pod frees what was free anyway.
                place.freed.update(leaver.spec.requests)
            could_start = place.can_start
            self.review(place)
            if place.can_start and not could_start and place in self:
                self._start_timer(place)  # Or it could end between now and the pod's next attempt.

    def _take_over(self, pod: Pod) -> None:
        """A pod has appeared or been bound. It may be the successor that a place is kept for."""
        if place := next((each for each in self.of(pod) if not each.waiting), None):
            if pod.node:
                self.close(place)
            elif pod.waiting:
                self._succeed(place, pod)

    def _succeed(self, place: Place, pod: Pod) -> None:
        own = [each for each in self.of(pod) if each.waiting]
        if not any(each.previous for each in own):
            for earlier in (each for each in own if each.node == place.node):
                place.freed.update(earlier.freed)
                self.close(earlier)
            place.waiting = pod
            self.review(place)
            self._context.signals.emit(PLACES_CHANGED)

    def _waiting_pod_changed(self, place: Place, pod: Pod | None) -> None:
        if pod and pod.waiting:
            place.waiting = pod
        elif place.previous and not (pod and pod.node):  # Its controller may make yet another.
            place.waiting, place.can_start, place.expected = None, False, False
            self._context.signals.emit(PLACES_CHANGED)
        else:
            self.close(place)

    def _on_claim(self, key: str, _old: Claim | None, new: Claim | None) -> None:
        if not new or new.terminating:
            for place in list(self._by_claim.get(key, ())):
                self.close(place)

    def _on_node(self, name: str, _old: Node | None, new: Node | None) -> None:
        """As when it is uncordoned after a reboot."""
        if not new:
            for place in list(self.by_node.get(name, ())):
                self.close(place)
        elif self.enabled:
            for waiting in self._first_waiting(name):
                self._offer(name, waiting)

    def _on_assumed(self, old: AssumedPod | None, new: AssumedPod | None) -> None:
        before, after = old.pinned_to if old else (), new.pinned_to if new else ()
        if before != after and (entry := new or old):
            for node in before:
                self.waiting_for.drop(node, entry.pod.key)
            for node in after:
                self.waiting_for.put(node, entry.pod.key, None)

    def _first_waiting(self, node: str) -> list[Pod]:
        pods = filter(None, map(self._context.pods.get, self.waiting_for[node]))
        waiting = (pod for pod in pods if pod.waiting and not pod.spec.gates)
        return sorted(waiting, key=lambda pod: -pod.priority)[:MOST_WAITING_PER_NODE]

    def _tying_claim(self, pod: Pod, node: str) -> str:
        """An ephemeral claim goes with its pod, so it ties no successor."""
        lasting = (use for use in pod.claims if not (use.ephemeral and pod.node))
        claims = filter(None, (self._context.claims.get(use.key) for use in lasting))
        return next((claim.key for claim in claims if self._ties(claim, node)), "")

    def _ties(self, claim: Claim, node: str) -> bool:
        ties = ties_of_claim(claim, self._volumes) if claim.volume_name else ()
        return not claim.terminating and any(
            node in tie.nodes and len(tie.nodes) <= MOST_PINNED_NODES for tie in ties
        )

    def _could_start(self, pod: Pod, node: str) -> tuple[bool, bool]:
        """Whether it could once other pods have left the node, and whether it could now."""
        context, at = self._context, self._context.index.find(node)
        model, only = context.model, context.index.only([node])
        if any(
            model.nodes.allocatable(name)[at] < need for name, need in pod.spec.requests.items()
        ):
            return False, False
        if not some(Decision(only, [each.assess(pod, only) for each in self._plugins]).possible):
            return False, False
        with suppress(Blocked):
            work = context.work_for(pod)
            if not model.admitting(pod, work)[at]:
                return False, False
            return True, bool(model.feasible(pod, work)[at]) and not pod.spec.has_devices
        return True, False
