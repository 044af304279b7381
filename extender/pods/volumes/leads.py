"""Pods for which we have selected a node, and that kube-scheduler has not yet put there.

Until it has, it does not count them, and would offer their CPU or their zone to the next pod too.
A volume cannot move once it is made, so such pods go one at a time.
"""

from dataclasses import dataclass

from extender.engine.nodes import Mask
from extender.pods.context import Context
from extender.pods.pod import Pod

LEAD_ENDED = ("leads", "")


@dataclass(frozen=True, slots=True)
class _Led:
    pod: Pod
    node: str
    ends: float


class Leads:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._led: dict[str, _Led] = {}
        context.pods.subscribe(self._on_pod)

    def open_to(self, pod: Pod) -> Mask:
        others = [led for uid, led in self._led.items() if uid != pod.uid]
        rivals = (
            led for led in others if led.pod.keeps_apart and led.pod.namespace == pod.namespace
        )
        if pod.keeps_apart and any(rivals):
            return self._context.index.nowhere()
        return ~self._context.index.only(led.node for led in others)

    def begin(self, pod: Pod, node: str) -> None:
        ends = self._context.clock() + self._context.options.hold_timeout
        self._led[pod.uid] = _Led(pod, node, ends)

    def end(self, uid: str) -> None:
        if self._led.pop(uid, None):
            self._context.signals.emit(LEAD_ENDED)

    def tick(self) -> None:
        now = self._context.clock()
        for uid in [uid for uid, led in self._led.items() if led.ends <= now]:
            self.end(uid)

    def _on_pod(self, _key: str, old: Pod | None, new: Pod | None) -> None:
        if old and not (new and new.uid == old.uid and new.waiting):
            self.end(old.uid)
