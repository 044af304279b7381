"""The nominations that we have made. Each ends, and nobody else's is touched."""

import asyncio
import math
from collections import defaultdict
from dataclasses import dataclass
from http import HTTPStatus

import structlog
from prometheus_client import Counter

from extender.engine.nodes import Mask
from extender.engine.signals import Topic
from extender.kube.client import ApiError
from extender.kube.fields import Json
from extender.kube.resources import PODS
from extender.pods.context import Context
from extender.pods.pod import Pod
from extender.pods.sampling.targets import Targets, eased
from extender.pods.wake_patches import NO_NODE, NOMINATION

log = structlog.get_logger()

LIFETIME = 30.0
"""Three times kube-scheduler's longest backoff."""
CYCLE_END = 5.0
"""A failed cycle clears the nomination itself, or has a preemption take it over, within this."""
LATE_CLEAR = 1.0
"""For so long, the failed cycle before a nomination may clear it. Before 1.34 that writes twice."""
PAUSE_IF_FORBIDDEN = 60.0
CLEARS_AT_ONCE = 8
_OVERTAKEN = (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT, HTTPStatus.UNPROCESSABLE_ENTITY)


def nomination_ended(pod: Pod) -> Topic:
    return ("nomination", pod.uid)


@dataclass(slots=True)
class Nomination:
    pod: Pod
    node: str
    made: int
    """By `Targets.now`."""
    ends: float
    tried: bool = False
    crowded: bool = False
    """Another pod was nominated there too, and kube-scheduler counts each against the other."""
    refused: bool = False
    """The API server did not take it, so one for the same node is somebody else's."""
    restorable_until: float = -math.inf


class Nominations:
    def __init__(self, context: Context, targets: Targets) -> None:
        self._context = context
        self._targets = targets
        self._by_pod: dict[str, Nomination] = {}
        self._untried: dict[str, dict[str, Nomination]] = defaultdict(dict)
        """By node and UID."""
        self._forbidden_until = -math.inf
        self.writes: dict[str, asyncio.Task[None]] = {}
        """By UID: those that clear or restore a nomination."""
        self._made = Counter(
            "extender_nominations", "Nominations, by cause.", ["cause"], registry=context.metrics
        )
        for cause in ("ahead", "sample"):
            self._made.labels(cause)
        context.pods.subscribe(self._on_pod)

    @property
    def allowed(self) -> bool:
        return self._context.clock() >= self._forbidden_until

    def of(self, pod: Pod) -> Nomination | None:
        return self._by_pod.get(pod.uid)

    def is_ours(self, pod: Pod) -> bool:
        ours = self.of(pod)
        return ours is not None and ours.node == pod.nominated_node

    def is_foreign(self, pod: Pod) -> bool:
        """A pod that never preempts can only have one from an earlier process of ours."""
        return pod.nominated_node not in ("", NO_NODE) and pod.preempts and not self.is_ours(pod)

    def is_awaited(self, node: str) -> bool:
        return node in self._untried

    def awaited(self) -> Mask:
        """The nodes of the nominations that have yet to be tried."""
        return self._context.index.only(self._untried)

    def begin(self, pod: Pod, node: str) -> Nomination:
        self.disown(pod)
        ours = Nomination(pod, node, self._targets.now(), self._context.clock() + LIFETIME)
        self._by_pod[pod.uid] = self._untried[node][pod.uid] = ours
        if len(self._untried[node]) > 1:
            for each in self._untried[node].values():
                each.crowded = True
        return ours

    def begin_after_failure(self, pod: Pod, node: str) -> Nomination:
        ours = self.begin(pod, node)
        ours.restorable_until = self._context.clock() + LATE_CLEAR
        return ours

    async def write(self, ours: Nomination, cause: str) -> None:
        """Unless the pod has changed since `ours.pod`. Raises ApiError."""
        if await self._write(ours):
            self._made.labels(cause).inc()

    async def _write(self, ours: Nomination) -> bool:
        step = {"op": "add", "path": NOMINATION, "value": ours.node}
        written = False
        try:
            written = await self._patch(ours.pod, ours.pod.nominated_node, "", step)
            ours.refused = not written and ours.pod.nominated_node != ours.node
        finally:
            if not written and self.of(ours.pod) is ours:
                # After an error it may have got through all the same, so it stays to be cleared.
                self.tried(ours.pod, 0)
        return written

    def tried(self, pod: Pod, lasts: float = CYCLE_END) -> None:
        if ours := self.of(pod):
            ours.ends = self._context.clock() + lasts
            self._leave_node(ours)

    def outrun(self, pod: Pod) -> None:
        """filter has passed it without our nomination, which may still have been on its way."""
        if (ours := self.of(pod)) and not ours.tried:
            self.tried(pod, LIFETIME)

    def disown(self, pod: Pod) -> None:
        if ours := self._by_pod.pop(pod.uid, None):
            self._leave_node(ours)
            self._context.signals.emit(nomination_ended(pod))

    def start(self) -> None:
        """Takes over those that no failed cycle would clear."""
        for pod in self._context.pods:
            lasting = pod.waiting and pod.nominated_node and not pod.preempts
            if lasting and pod.scheduler in self._context.options.scheduler_names:
                self.begin(pod, pod.nominated_node)

    def tick(self) -> None:
        now = self._context.clock()
        for uid, ours in self._by_pod.items() if self._context.acting else ():
            if ours.ends <= now and uid not in self.writes and len(self.writes) < CLEARS_AT_ONCE:
                self.writes[uid] = asyncio.create_task(self._clear(ours))

    async def _clear(self, ours: Nomination) -> None:
        pod = ours.pod
        bound_to = cached.node if (cached := self._context.pods.get(pod.key)) else ""
        try:
            if not ours.refused:
                await self._patch(pod, ours.node, bound_to, {"op": "remove", "path": NOMINATION})
        except ApiError as error:
            log.warning("cannot clear a nomination; will try again", pod=pod.key, error=str(error))
            ours.ends = self._context.clock() + CYCLE_END
        else:
            if self.of(pod) is ours:
                self.disown(pod)
        finally:
            del self.writes[pod.uid]

    def _was_cleared_late(self, ours: Nomination, pod: Pod) -> bool:
        unused = not (ours.tried or pod.nominated_node or pod.uid in self.writes)
        return unused and self._context.acting and self._context.clock() < ours.restorable_until

    def _begin_restoring(self, ours: Nomination, pod: Pod) -> None:
        """Once and briefly, since a new cycle that never reached us would look the same."""
        ours.pod, ours.restorable_until = pod, -math.inf
        ours.ends = self._context.clock() + CYCLE_END
        self.writes[pod.uid] = asyncio.create_task(self._restore(ours))

    async def _restore(self, ours: Nomination) -> None:
        try:
            await self._write(ours)
        except ApiError as error:
            log.info("cannot restore a nomination", pod=ours.pod.key, error=str(error))
        finally:
            del self.writes[ours.pod.uid]

    async def _patch(self, pod: Pod, nominated: str, bound_to: str, step: Json) -> bool:
        """False if the pod is no longer like that, or we lack the permission."""
        expected = {"/metadata/uid": pod.uid, "/spec/nodeName": bound_to, NOMINATION: nominated}
        tests = [{"op": "test", "path": k, "value": v or None} for k, v in expected.items()]
        path = f"{PODS.path(pod.key)}/status"
        try:
            patched = await self._context.client.json_patch(path, [*tests, step])
        except ApiError as error:
            # An admission webhook's refusal is a 403 too, but it speaks for one pod.
            if error.status == HTTPStatus.FORBIDDEN:
                if 'cannot patch resource "pods/status"' in str(error):
                    self._forbidden_until = self._context.clock() + PAUSE_IF_FORBIDDEN
                log.warning("cannot nominate", pod=pod.key, error=str(error))
            elif error.status not in _OVERTAKEN:
                raise
            return False
        # The room that it keeps must count before the next pod is judged.
        self._context.cache.accept(PODS.kind, patched)
        return True

    def _leave_node(self, ours: Nomination) -> None:
        if not ours.tried:
            ours.tried = True
            del self._untried[ours.node][ours.pod.uid]
            if not self._untried[ours.node]:
                del self._untried[ours.node]
                self._context.signals.emit(eased(ours.node))

    def _on_pod(self, _key: str, old: Pod | None, new: Pod | None) -> None:
        if not old or not (old.nominated_node or old.uid in self._by_pod):
            return
        ours, new = self.of(old), new if new and new.uid == old.uid else None
        if new and new.node and ours and new.nominated_node == ours.node != new.node:
            self.tried(new, 0)
        elif not new or new.node:
            self.disown(old)
        elif new.nominated_node == old.nominated_node or not old.nominated_node:
            return
        elif ours and ours.node == old.nominated_node:
            if self._was_cleared_late(ours, new):
                self._begin_restoring(ours, new)
            else:
                self.disown(old)
            return  # Else two pods that both fail there would have each other tried for ever.
        elif ours or old.nominated_node == NO_NODE:
            return
        if old.nominated_node and not old.node and not (new and new.node == old.nominated_node):
            self._targets.ease(old.nominated_node)
            self._context.signals.emit(nomination_ended(old))
