"""The live model, plus the pods that are on their way to a known node."""

from msgspec.structs import replace

from extender.kube.store import Store
from extender.pods.cluster.assumed import NOMINEES, AssumedPod, AssumedPods, Basis
from extender.pods.cluster.model import LiveModel, Snapshot
from extender.pods.cluster.pod import Pod


class InFlight(Snapshot):
    """kube-scheduler counts a pod from the moment that it chooses its node, and so must we."""

    def __init__(self, live: LiveModel, pods: Store[Pod], assumed: AssumedPods) -> None:
        super().__init__(live)
        self._assumed = assumed
        assumed.listeners.append(self._on_assumed)
        pods.subscribe(self._on_pod, real_only=True)

    def _refresh_hidden(self) -> None:
        """The listeners below do it pod by pod."""

    def _on_assumed(self, old: AssumedPod | None, new: AssumedPod | None) -> None:
        if entry := new or old:
            self._place(entry.pod.key, new)

    def _on_pod(self, key: str, _old: Pod | None, new: Pod | None) -> None:
        entry = self._assumed.get(new.uid) if new else None
        if entry or key in self._moved:
            self._place(key, entry)

    def _place(self, key: str, entry: AssumedPod | None) -> None:
        known = entry and entry.on_its_way and entry.node and entry.basis is not Basis.CHOSEN
        live = self._live.placements.get(key)
        if not entry or not known or (entry.basis in NOMINEES and live and live.node == entry.node):
            self.restore(key)
        else:
            self._move(key, replace(entry.pod, node=entry.node, waiting=entry.basis in NOMINEES))
