"""How HwameiStor's LVM driver and external-provisioner read a claim, with their faults."""

from dataclasses import dataclass
from http import HTTPStatus

from extender.sandbox.api import Api, Json, Rejected
from extender.sandbox.background import bytes_in, request_of
from extender.sandbox.objects import LVM_DRIVER


class Refused(Exception):
    """Any error but ResourceExhausted. The claim keeps its node, and is tried again."""


@dataclass(frozen=True)
class Request:
    claim: Json
    pool_class: str
    replicas: int
    thin: bool

    @classmethod
    def of(cls, claim: Json, storage_class: Json) -> "Request":
        parameters = storage_class["parameters"]
        thin = parameters.get("thin", "").lower() == "true"
        return cls(claim, parameters["poolClass"], int(parameters["replicaNumber"]), thin)

    @property
    def name(self) -> str:
        return f"pvc-{self.claim['metadata']['uid']}"

    @property
    def size(self) -> int:
        return request_of(self.claim)


def claims_of(pod: Json) -> list[str]:
    """The driver overlooks ephemeral volumes."""
    uses = (each.get("persistentVolumeClaim") for each in pod["spec"].get("volumes", ()))
    return [use["claimName"] for use in uses if use]


async def fetch(api: Api, kind: str, name: str, namespace: str = "default") -> Json:
    """Raises Refused."""
    try:
        if name:
            return await api.get(kind, name, namespace)
    except Rejected as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
    raise Refused(f"there is no {kind} {name!r}")


async def of_the_pod(api: Api, own: Request, names: list[str]) -> list[Request]:
    """It looks up the class of every claim that names one, even `""`. Raises Refused."""
    metadata, found = own.claim["metadata"], []
    for name in names:
        if name == metadata["name"]:
            found += [own] if "storageClassName" in own.claim["spec"] else []
            continue
        claim = await fetch(api, "PersistentVolumeClaim", name, metadata["namespace"])
        if "storageClassName" in claim["spec"]:
            storage_class = await fetch(api, "StorageClass", claim["spec"]["storageClassName"])
            if storage_class["provisioner"] == LVM_DRIVER:
                found.append(Request.of(claim, storage_class))
    return found


async def source_nodes(api: Api, own: Request) -> list[str]:
    """Those of a copy's source; none for any other claim. Raises Refused."""
    if not (source := own.claim["spec"].get("dataSource")):
        return []
    raw = await fetch(api, source["kind"], source["name"], own.claim["metadata"]["namespace"])
    if "deletionTimestamp" in raw["metadata"]:
        raise Refused("the source is being deleted")
    least = 0
    if source["kind"] == "VolumeSnapshot":
        least = bytes_in(raw["status"].get("restoreSize", "0"))
        content = raw["status"]["boundVolumeSnapshotContentName"]
        name = (await fetch(api, "LocalVolumeSnapshot", content))["spec"]["sourceVolume"]
    else:
        name = raw["spec"]["volumeName"]
    volume = await fetch(api, "LocalVolume", name)
    exact = volume["spec"]["requiredCapacityBytes"]
    if own.size < max(least, volume["status"]["allocatedCapacityBytes"] if own.thin else exact):
        raise Refused("the copy is smaller than its source")
    return list(volume["spec"]["accessibility"]["nodes"])
