"""A stand-in for the kubelets and the attacher: bound pods become Ready, and their volumes attach.

Nothing happens on a node that is not Ready, so a volume stays attached there until someone deletes
its VolumeAttachment.
"""

import asyncio
import contextlib

from extender.sandbox import objects, volume_requests
from extender.sandbox.api import Api, Json, Rejected
from extender.sandbox.background import StandIn, unless_gone


def is_ready(pod_or_node: Json) -> bool:
    conditions = pod_or_node.get("status", {}).get("conditions", [])
    return any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)


class Kubelets(StandIn):
    def __init__(self, api: Api, start_delay: float = 0.2) -> None:
        super().__init__(api)
        self.start_delay = start_delay
        self._dead: set[str] = set()
        self._attached: dict[str, list[str]] = {}
        """By the UID of each pod that has been started: its VolumeAttachments."""
        self._turn = asyncio.Lock()
        self._listeners |= {
            "Node": self._on_node,
            "Pod": self._on_pod,
            "VolumeAttachment": self._on_attachment,
        }

    def _on_node(self, change: str, node: Json) -> None:
        alive = change != "DELETED" and is_ready(node)
        (self._dead.discard if alive else self._dead.add)(node["metadata"]["name"])

    def _on_pod(self, change: str, pod: Json) -> None:
        uid, node = pod["metadata"]["uid"], pod["spec"].get("nodeName")
        if not node or node in self._dead:
            return
        if change == "DELETED":
            self._spawn(self._stop(uid))
        elif uid not in self._attached:
            self._attached[uid] = []
            self._spawn(self._start(pod))

    def _on_attachment(self, change: str, attachment: Json) -> None:
        if change == "DELETED" and attachment["spec"]["nodeName"] in self._dead:
            self._spawn(self._publish(attachment["spec"]["source"]["persistentVolumeName"], ""))

    async def _start(self, pod: Json) -> None:
        metadata, node = pod["metadata"], pod["spec"]["nodeName"]
        async with self._turn:
            for name in volume_requests.claims_of(pod):
                with contextlib.suppress(Rejected):  # It has gone, or another pod has attached it.
                    claim = await self._api.get(
                        "PersistentVolumeClaim", name, metadata["namespace"]
                    )
                    volume = claim["spec"].get("volumeName", "")
                    self._attached[metadata["uid"]].append(f"{volume}-{node}")
                    await self._api.create(_attachment(volume, node))
                    await self._publish(volume, node)
        await asyncio.sleep(self.start_delay)
        status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
        patch = {"metadata": {"uid": metadata["uid"]}, "status": status}
        with contextlib.suppress(Rejected):  # It has gone, or been replaced.
            await self._api.patch("Pod", f"{metadata['name']}/status", patch, metadata["namespace"])

    async def _stop(self, uid: str) -> None:
        async with self._turn:
            for name in self._attached.pop(uid, []):
                if not any(name in others for others in self._attached.values()):
                    with unless_gone():
                        spec = (await self._api.get("VolumeAttachment", name))["spec"]
                        await self._api.delete("VolumeAttachment", name)
                        await self._publish(spec["source"]["persistentVolumeName"], "")

    async def _publish(self, volume: str, node: str) -> None:
        with unless_gone():
            patch = {"status": {"publishedNode": node}}
            await self._api.patch("LocalVolume", f"{volume}/status", patch)


def _attachment(volume: str, node: str) -> Json:
    source = {"persistentVolumeName": volume}
    spec = {"attacher": objects.LVM_DRIVER, "nodeName": node, "source": source}
    return objects.new("VolumeAttachment", f"{volume}-{node}", spec=spec)
