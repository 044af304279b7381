"""Puts a release's classes, volumes and claims into the simulation."""

from dataclasses import dataclass, replace

from msgspec import structs

from extender.advice.release.dry_run import DryRun
from extender.advice.simulation import Simulation
from extender.advice.unchecked_space import unchecked_space
from extender.kube.fields import FieldError, Fields
from extender.kube.quantity import format_bytes
from extender.pods.cluster.claims import Claim
from extender.pods.volumes.records import StorageClass

CLAIM = "PersistentVolumeClaim"


@dataclass(frozen=True, slots=True)
class ClaimProblem:
    claim: str
    reason: str


class ReleaseStorage:
    def __init__(self, simulation: Simulation, server: DryRun) -> None:
        self._simulation = simulation
        self._server = server
        self._storage = simulation.service.volumes.storage
        self._planner = simulation.service.volumes.planner
        self._installed_classes = dict(self._storage.classes.items())
        self.problems: list[ClaimProblem] = []
        self.own_class: dict[str, StorageClass] = {}
        """By claim, for those that are judged under another class of the same pools."""
        self.immediate: set[str] = set()
        """The new claims whose local volume is made at once, with no regard to their pod."""

    def put(self, kind: str, namespace: str, name: str, manifest: Fields) -> None:
        """Raises FieldError."""
        store, key = self._storage.context.cache.stores[kind], f"{namespace}/{name}".lstrip("/")
        metadata = manifest.child("metadata").data
        kept = {k: metadata[k] for k in ("labels", "annotations") if k in metadata}
        identity = {"name": name, "namespace": namespace, "uid": f"planned-{namespace}/{name}"}
        raw = manifest.data | {"metadata": kept | identity, "status": {}}
        if kind == "StorageClass" and name in self._installed_classes:
            raw["metadata"]["creationTimestamp"] = metadata.get("creationTimestamp")
        elif kind == "PersistentVolume":
            if store.get(key):
                return  # Applying the file would leave it bound as it is.
            spec = manifest.child("spec")
            capacity = {k: str(v) for k, v in spec.child("capacity").data.items()}
            raw |= {"spec": spec.data | {"capacity": capacity}, "status": {"phase": "Available"}}
        store.put(raw)
        if problem := store.unreadable.get(key):
            raise FieldError(f"{kind} {name}: {problem}")
        if kind == CLAIM and (claim := self._storage.claims.get(key)):
            self._simulation.claims.planned.add(key)
            self._find_pools(claim)

    def grow(self, claim: Claim, size: int) -> None:
        if size <= claim.size:
            return
        volumes = self._simulation.volumes
        if why := volumes.grow(claim, size):
            self.cannot_grow(claim, size, why)
        elif (nodes := volumes.nodes_of(claim)) and (copy := volumes.copy_of(claim, nodes[0])):
            for note in unchecked_space([copy[0].pool], nodes, self._storage):
                self._simulation.notes.append(f"Claim {claim.key} grows, but {note}.")

    def cannot_grow(self, claim: Claim, size: int, why: str) -> None:
        sizes = f"from {format_bytes(claim.size)} to {format_bytes(size)}"
        self.problems.append(ClaimProblem(claim.key, f"it cannot grow {sizes}: {why}"))

    def _find_pools(self, claim: Claim) -> None:
        """A driver publishes capacity only for the classes that exist and bind late."""
        name, classes = claim.storage_class, self._storage.classes
        own = classes.get(name)
        if (
            not own
            or claim.volume_name
            or not (driver := self._planner.driver_for(own.provisioner))
        ):
            return
        if not own.waits_for_pod and not driver.is_local(own):
            return
        if not own.waits_for_pod:
            self.immediate.add(claim.key)
        if not driver.generic or (name in self._installed_classes and own.waits_for_pod):
            return
        for other, installed in sorted(self._installed_classes.items()):
            alike = installed.provisioner == own.provisioner and installed.waits_for_pod
            if alike and driver.pool_of(installed) == driver.pool_of(own):
                self.own_class[claim.key] = own
                self._storage.claims.pretend(claim.key, structs.replace(claim, storage_class=other))
                return
        self._server.cannot_judge(
            f"the room for StorageClass {name}: {own.provisioner} publishes none for its pools"
        )
        # Under a class that no driver of ours serves, its claims need no room.
        self.immediate.discard(claim.key)
        classes.pretend(name, replace(own, provisioner=f"unpublished.{own.provisioner}"))
