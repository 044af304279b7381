"""Works out what a pod's claims ask of the storage drivers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from extender.engine.ledger import Amounts
from extender.engine.messages import some_of
from extender.pods.claims import Claim
from extender.pods.plugin import Blocked, Lookup
from extender.pods.pod import ClaimUse, Pod
from extender.pods.rereads import UNSEEN
from extender.pods.rules import Rule
from extender.pods.volumes.driver import Driver
from extender.pods.volumes.reasons import blocked, not_yet
from extender.pods.volumes.storage import Storage
from extender.pods.volumes.volume import ExistingVolume, NewVolume

CLAIM: Rule[Any] = Rule(
    "claim",
    requires="The claim is Pending or Bound, and its PersistentVolume has a volumeHandle",
    waits_for="the claim to be usable",
    remedy="restore its PersistentVolume, or create the claim anew",
)
CLASS: Rule[Any] = Rule(
    "class",
    requires="The driver accepts the StorageClass's parameters",
    waits_for="a valid StorageClass",
    remedy="replace the class with the parameter corrected",
)


@dataclass(slots=True)
class Demand:
    existing: list[ExistingVolume] = field(default_factory=list)
    new: list[NewVolume] = field(default_factory=list)
    drivers: set[Driver[Any]] = field(default_factory=set)

    @property
    def needs(self) -> dict[str, Amounts]:
        return {each.name: each.amounts for each in self.new}


class Planner:
    def __init__(self, storage: Storage, drivers: Sequence[Driver[Any]]) -> None:
        self._storage = storage
        self.drivers = drivers

    def driver_for(self, provisioner: str) -> Driver[Any] | None:
        return next((each for each in self.drivers if each.owns(provisioner)), None)

    def demand(self, pod: Pod, lookup: Lookup) -> Demand:
        """Raises Blocked."""
        demand = Demand()
        for claim in self._find_claims(pod, lookup):
            if claim.volume_name:
                provisioner, handle = self._bound_volume(claim, lookup)
                if driver := self._driver_of(claim, provisioner):
                    if not handle:
                        why = f"PersistentVolume {claim.volume_name} has no volumeHandle"
                        raise blocked(CLAIM, claim, why)
                    demand.existing.append(ExistingVolume(claim, handle, provisioner))
                    demand.drivers.add(driver)
            elif claim.storage_class:
                storage_class = lookup.expect(self._storage.classes, claim.storage_class)
                if storage_class and (driver := self._driver_of(claim, storage_class.provisioner)):
                    if claim.phase != "Pending":
                        raise blocked(CLAIM, claim, f"it is {claim.phase} but names no volume")
                    demand.new.append(
                        driver.follow_source(driver.plan(claim, storage_class), lookup)
                    )
                    demand.drivers.add(driver)
        return demand

    def _find_claims(self, pod: Pod, lookup: Lookup) -> list[Claim]:
        # All are looked up before any miss is raised, so that one round of reads fetches them all.
        found = {use.key: self._current_claim(pod, use, lookup) for use in pod.claims}
        if missing := [key for key, claim in found.items() if not claim]:
            reason = f"node(s) cannot take the pod yet: claim {some_of(missing)} has not been seen"
            raise Blocked(UNSEEN.refusal(reason), provisional=True)
        return [claim for claim in found.values() if claim]

    def _current_claim(self, pod: Pod, use: ClaimUse, lookup: Lookup) -> Claim | None:
        claim = lookup.expect(self._storage.claims, use.key)
        if not claim:
            return None
        # kube-scheduler refuses both of these itself, so we are probably seeing a predecessor.
        foreign = use.ephemeral and claim.owner_uid not in ("", pod.uid)
        if foreign or claim.terminating:
            lookup.mark_for_refresh(self._storage.claims, use.key)
        return None if foreign else claim

    def _bound_volume(self, claim: Claim, lookup: Lookup) -> tuple[str, str]:
        """The provisioner and handle of a claim's volume."""
        if volume := lookup.expect(self._storage.persistent_volumes, claim.volume_name):
            return volume.driver, volume.handle
        storage_class = lookup.find(self._storage.classes, claim.storage_class)
        if storage_class and not self.driver_for(storage_class.provisioner):
            return storage_class.provisioner, ""
        why = f"its PersistentVolume {claim.volume_name} has not been seen"
        raise Blocked(not_yet(UNSEEN, claim, why), provisional=True)

    def _driver_of(self, claim: Claim, provisioner: str) -> Driver[Any] | None:
        driver = self.driver_for(provisioner)
        if driver and claim.phase not in ("Pending", "Bound"):
            raise blocked(CLAIM, claim, f"it is {claim.phase}")
        return driver
