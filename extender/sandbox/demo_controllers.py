"""Stand-ins for the two Kubernetes controllers that a drain of the demo's nodes needs."""

from extender.sandbox import objects
from extender.sandbox.api import Api, Json
from extender.sandbox.background import StandIn
from extender.sandbox.provisioner import Provisioner


class StatefulPods(StandIn):
    """Makes each of its pods again when it is deleted, as a StatefulSet would."""

    def __init__(self, api: Api) -> None:
        super().__init__(api)
        self._pods: dict[str, Json] = {}
        """By the UID of their owner."""
        self._listeners["Pod"] = self._on_pod

    async def add(self, pod: Json) -> None:
        name = pod["metadata"]["name"]
        owner = {"apiVersion": "apps/v1", "kind": "StatefulSet", "name": name, "controller": True}
        uid = f"stand-in-{name}"
        owned = {"metadata": {"ownerReferences": [{**owner, "uid": uid}]}}
        self._pods[uid] = objects.merged(pod, owned)
        await self._api.create(self._pods[uid])

    def _on_pod(self, change: str, pod: Json) -> None:
        for owner in pod["metadata"].get("ownerReferences", ()):
            if change == "DELETED" and owner["uid"] in self._pods:
                self._spawn(self._make_again(self._pods[owner["uid"]]))

    async def _make_again(self, pod: Json) -> None:
        await self._api.create(pod)


class SnapshotController(StandIn):
    """Has the driver delete a snapshot when its VolumeSnapshot is deleted."""

    def __init__(self, api: Api, storage: Provisioner) -> None:
        super().__init__(api)
        self._storage = storage
        self._listeners["VolumeSnapshot"] = self._on_snapshot

    def _on_snapshot(self, change: str, snapshot: Json) -> None:
        content = snapshot.get("status", {}).get("boundVolumeSnapshotContentName")
        if change == "DELETED" and content:
            self._spawn(self._storage.remove_snapshot(content))
