"""On which nodes the live pods of each claim are."""

import operator
from collections import Counter

from extender.engine.signals import Topic
from extender.pods.cluster.pod import Pod
from extender.pods.framework.context import Context

_COUNTED = operator.attrgetter("node", "live", "claims")


def users_changed(claim_key: str) -> Topic:
    return ("users of a claim", claim_key)


class Users:
    def __init__(self, context: Context) -> None:
        self._signals = context.signals
        self._by_claim: Counter[tuple[str, str]] = Counter()
        context.pods.subscribe(self._on_pod)

    def runs_on(self, claim_key: str, node: str) -> bool:
        return (claim_key, node) in self._by_claim

    def is_awaited(self, claim_key: str) -> bool:
        """Whether one of its pods has no node."""
        return self.runs_on(claim_key, "")

    def _on_pod(self, _key: str, old: Pod | None, new: Pod | None) -> None:
        if old and new and _COUNTED(old) == _COUNTED(new):
            return
        for pod, change in ((old, -1), (new, +1)):
            if pod and pod.live:
                self._count(pod, change)

    def _count(self, pod: Pod, change: int) -> None:
        for use in pod.claims:
            key = use.key, pod.node
            self._by_claim[key] += change
            if not self._by_claim[key]:
                del self._by_claim[key]
            if pod.node:
                self._signals.emit(users_changed(use.key))
