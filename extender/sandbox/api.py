"""The sandbox's own API client. It shares no code with the extender that it is used to check."""

import asyncio
import ssl
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, Self

import aiohttp
import orjson

from extender.sandbox.process import POLL_INTERVAL, SandboxError

Json = dict[str, Any]

_HWAMEISTOR = "hwameistor.io/v1alpha1"
_SNAPSHOTS = "snapshot.storage.k8s.io/v1"
_TURNBUCKLE = "constraint.ciena.com/v1alpha1"
_IRONCORE = "compute.ironcore.dev/v1alpha1"
API_VERSIONS = {
    "Pod": "v1",
    "Node": "v1",
    "Event": "v1",
    "Service": "v1",
    "Endpoints": "v1",
    "Namespace": "v1",
    "PersistentVolume": "v1",
    "PersistentVolumeClaim": "v1",
    "StorageClass": "storage.k8s.io/v1",
    "CSIDriver": "storage.k8s.io/v1",
    "CSIStorageCapacity": "storage.k8s.io/v1",
    "ResourceQuota": "v1",
    "LimitRange": "v1",
    **dict.fromkeys(("StatefulSet", "Deployment", "ReplicaSet", "DaemonSet"), "apps/v1"),
    "ControllerRevision": "apps/v1",
    **dict.fromkeys(("Job", "CronJob"), "batch/v1"),
    "VolumeAttachment": "storage.k8s.io/v1",
    "PodDisruptionBudget": "policy/v1",
    "Lease": "coordination.k8s.io/v1",
    "PriorityClass": "scheduling.k8s.io/v1",
    "CustomResourceDefinition": "apiextensions.k8s.io/v1",
    "LocalStorageNode": _HWAMEISTOR,
    "LocalVolume": _HWAMEISTOR,
    "LocalVolumeSnapshot": _HWAMEISTOR,
    "LocalVolumeReplica": _HWAMEISTOR,
    "LocalVolumeGroup": _HWAMEISTOR,
    "LocalVolumeMigrate": _HWAMEISTOR,
    "LocalDiskNode": _HWAMEISTOR,
    "LocalDiskVolume": _HWAMEISTOR,
    "VolumeSnapshotContent": _SNAPSHOTS,
    "VolumeSnapshot": _SNAPSHOTS,
    "ConstraintPolicy": _TURNBUCKLE,
    "ConstraintPolicyOffer": _TURNBUCKLE,
    "LVMNode": "local.openebs.io/v1alpha1",
    "Machine": _IRONCORE,
    "MachinePool": _IRONCORE,
}
NAMESPACED = {
    "Pod",
    "Event",
    "Service",
    "Endpoints",
    "PersistentVolumeClaim",
    "VolumeSnapshot",
    "ConstraintPolicy",
    "ConstraintPolicyOffer",
    *("StatefulSet", "Deployment", "ReplicaSet", "DaemonSet", "ControllerRevision"),
    *("Job", "CronJob", "ResourceQuota", "LimitRange"),
    "PodDisruptionBudget",
    "CSIStorageCapacity",
    "Lease",
    "LVMNode",
    "Machine",
}
STATUS_AT_CREATION = {"Node", "LocalDiskVolume"}
LONGEST_EVENT = 2**26
# A misspelt field is an error, not silently dropped.
_STRICT = {"fieldValidation": "Strict"}


class Rejected(SandboxError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def plural(kind: str) -> str:
    if kind.endswith("y"):
        return f"{kind.lower()[:-1]}ies"
    return kind.lower() + {"Endpoints": ""}.get(kind, "es" if kind.endswith("s") else "s")


def path_of(kind: str, name: str = "", namespace: str = "default") -> str:
    """An empty namespace means all of them."""
    version = API_VERSIONS[kind]
    parts = ["/api/v1" if version == "v1" else f"/apis/{version}"]
    if kind in NAMESPACED and namespace:
        parts += ["namespaces", namespace]
    return "/".join(filter(None, [*parts, plural(kind), name]))


class Api:
    def __init__(self, url: str, token: str, certificate: Path) -> None:
        self.patient = False
        """Set it to repeat calls through a restart of the API server."""
        self._session = aiohttp.ClientSession(
            url,
            headers={"Authorization": f"Bearer {token}"},
            connector=aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=certificate)),
            timeout=aiohttp.ClientTimeout(),
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def call(self, method: str, path: str, body: Json | None = None, **query: str) -> Any:
        repeated = False
        while True:
            try:
                return await self._call(method, path, body, query)
            except (aiohttp.ClientError, Rejected) as error:
                status = error.status if isinstance(error, Rejected) else 503
                if repeated and method == "POST" and status == 409:  # The first try got through.
                    return body
                if not self.patient or (status < 500 and status != 429):
                    raise
            repeated = True
            await asyncio.sleep(POLL_INTERVAL)

    async def _call(self, method: str, path: str, body: Json | None, query: dict[str, str]) -> Any:
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        async with self._session.request(
            method,
            path,
            params=query,
            data=None if body is None else orjson.dumps(body),
            headers={"Content-Type": content_type},
        ) as response:
            text = await response.text()
            if not response.ok:
                raise Rejected(response.status, f"{method} {path}: {response.status} {text}")
            return orjson.loads(text) if response.content_type == "application/json" else text

    async def create(self, *objects: Json) -> Json:
        """Creates them in order, each with its status. Returns the last."""
        created: Json = {}
        for each in objects:
            kind, metadata = each["kind"], each["metadata"]
            namespace = metadata.get("namespace", "default")
            created = await self.call("POST", path_of(kind, "", namespace), each, **_STRICT)
            if "status" in each and kind not in STATUS_AT_CREATION:
                status = {"status": each["status"]}
                created = await self.patch(kind, f"{metadata['name']}/status", status, namespace)
        return created

    async def get(self, kind: str, name: str, namespace: str = "default") -> Json:
        found: Json = await self.call("GET", path_of(kind, name, namespace))
        return found

    async def items(self, kind: str, namespace: str = "") -> list[Json]:
        items: list[Json] = (await self.get(kind, "", namespace))["items"]
        return items

    async def patch(self, kind: str, name: str, patch: Json, namespace: str = "default") -> Json:
        patched: Json = await self.call("PATCH", path_of(kind, name, namespace), patch, **_STRICT)
        return patched

    async def delete(self, kind: str, name: str = "", namespace: str = "default") -> None:
        """Without a name, all of the kind."""
        await self.call("DELETE", path_of(kind, name, namespace), gracePeriodSeconds="0")

    async def watch(self, kind: str, **selectors: str) -> AsyncIterator[tuple[str, Json]]:
        """Every object that exists as ADDED, then each change, until the watch fails."""
        listing = await self.call("GET", path_of(kind, "", ""), None, **selectors)
        for item in listing["items"]:
            yield "ADDED", item
        version = listing["metadata"]["resourceVersion"]
        query = {**selectors, "watch": "true", "resourceVersion": version}
        while True:  # The server ends the watch of a reader that falls behind in a burst.
            async with self._session.get(path_of(kind, "", ""), params=query) as response:
                if not response.ok:
                    return
                while line := await response.content.readline(max_line_length=LONGEST_EVENT):
                    try:
                        event = orjson.loads(line)
                    except orjson.JSONDecodeError:  # Some tests store such objects on purpose.
                        continue
                    if event["type"] == "ERROR":
                        return
                    query["resourceVersion"] = event["object"]["metadata"]["resourceVersion"]
                    yield event["type"], event["object"]
