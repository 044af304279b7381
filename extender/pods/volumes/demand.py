"""Works out what a pod's claims ask of the storage drivers."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from msgspec import Struct, field

from extender.engine.ledger import Amounts
from extender.engine.messages import some_of
from extender.engine.nodes import Mask
from extender.engine.plugins import PluginResult
from extender.engine.rules import Blocked, Rule
from extender.pods.cluster.claims import Claim
from extender.pods.cluster.deferred import WorkLimit
from extender.pods.cluster.pod import ClaimUse, Pod
from extender.pods.framework.plugin import UNSEEN, Lookup
from extender.pods.volumes.available import AVAILABLE, Available
from extender.pods.volumes.provisioner import Provisioner
from extender.pods.volumes.reasons import blocked, not_yet
from extender.pods.volumes.records import PersistentVolume, StorageClass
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


class Demand(Struct):
    claims: list[Claim] = field(default_factory=list)
    """All of the pod's, whoever provisions them."""
    matched: dict[str, Claim] = field(default_factory=dict)
    """By the name of the Available volume that each is to get. These count as existing."""
    existing: list[ExistingVolume] = field(default_factory=list)
    new: list[NewVolume] = field(default_factory=list)
    drivers: set[Provisioner] = field(default_factory=set)

    @property
    def needs(self) -> dict[str, Amounts]:
        return {each.name: each.amounts for each in self.new}

    @property
    def own(self) -> list[NewVolume]:
        """The new volumes, without that of a populator's helper, which has its own reservation."""
        keys = {claim.key for claim in self.claims}
        return [volume for volume in self.new if volume.claim.key in keys]


class Planner:
    def __init__(self, storage: Storage, drivers: Sequence[Provisioner]) -> None:
        self._storage = storage
        self._drivers = drivers
        self.available = Available(storage)

    def driver_for(self, provisioner: str) -> Provisioner | None:
        for driver in self._drivers:
            if driver.owns(provisioner):
                return driver
        return None

    def driver_of_class(self, name: str) -> Provisioner | None:
        storage_class = self._storage.classes.get(name)
        driver = self.driver_for(storage_class.provisioner) if storage_class else None
        return driver if driver and driver.takes(name) else None

    def planned_volume(self, claim: Claim, *, from_source: bool = True) -> NewVolume | None:
        """What its driver would make. None if we do not serve its class, or it would refuse."""
        storage_class = self._storage.classes.get(claim.storage_class)
        with suppress(Blocked):
            if storage_class and (driver := self.driver_of_class(claim.storage_class)):
                planned = driver.plan(claim, storage_class)
                shaped = from_source and not claim.volume_name
                return driver.follow_source(planned, Lookup(PluginResult())) if shaped else planned
        return None

    def plan(self, claim: Claim) -> tuple[NewVolume | None, bool]:
        """The volume that a claim with a node would become, and whether it can be made as it is."""
        storage, planned = self._storage, None
        storage_class = storage.classes.get(claim.storage_class)
        if not storage_class or claim.future_volume in storage.counted or storage.helper_of(claim):
            return None, False
        try:
            if driver := self.driver_of_class(claim.storage_class):
                planned = driver.plan(claim, storage_class)
                planned = driver.follow_source(planned, Lookup(PluginResult()))
        except Blocked:  # With a bad class the driver makes nothing. With a bad source it retries.
            return planned, False
        return planned, not (claim.populated or claim.selector)

    def demand(self, pod: Pod, result: PluginResult, offered: Mask | None = None) -> Demand:
        """Claims are matched to Available volumes only if nodes are offered. Raises Blocked."""
        lookup = Lookup(result)
        demand = Demand(self._find_claims(pod, lookup))
        pending: list[tuple[Claim, StorageClass, Provisioner]] = []
        for own in demand.claims:
            claim = own if own.volume_name else self._storage.helper_of(own, lookup) or own
            if claim.volume_name:
                self._add_existing(demand, own, claim.volume_name, lookup)
            elif claim.storage_class and claim.future_volume not in self._storage.counted:
                storage_class = lookup.expect(self._storage.classes, claim.storage_class)
                if storage_class and (driver := self.driver_of_class(claim.storage_class)):
                    _check_phase(claim)
                    if claim.phase != "Pending":
                        raise blocked(CLAIM, claim, f"it is {claim.phase} but names no volume")
                    pending.append((claim, storage_class, driver))
        if pending and offered is not None:
            work = self._storage.context.work_for(pod, result)
            static = self._match([each for each, _, _ in pending], demand, offered, lookup, work)
            pending = [each for each in pending if each[0].key not in static]
        for claim, storage_class, driver in pending:
            demand.new.append(driver.follow_source(driver.plan(claim, storage_class), lookup))
            demand.drivers.add(driver)
        return demand

    def _match(
        self, claims: list[Claim], demand: Demand, offered: Mask, lookup: Lookup, work: WorkLimit
    ) -> set[str]:
        """Returns the keys of those that will not be provisioned."""
        static = set()
        for claim in sorted(claims, key=lambda each: each.size):
            if claim.selected_node:
                continue
            matches = self.available.matches(claim, lookup, work)
            if claim.selector and not matches:
                why = "no Available volume matches, and a claim with a selector is not provisioned"
                raise blocked(AVAILABLE, claim, why)
            if name := self.available.pick(claim, matches, offered, demand.matched, lookup):
                demand.matched[name] = claim
                self._add_existing(demand, claim, name, lookup)
            if name or claim.selector:
                static.add(claim.key)
        return static

    def _add_existing(self, demand: Demand, claim: Claim, volume: str, lookup: Lookup) -> None:
        found = self._bound_volume(claim, volume, lookup)
        provisioner = self._storage.provisioner_of(found) if found else ""
        if found and (driver := self.driver_for(provisioner)):
            _check_phase(claim)
            if found.driver and not found.handle:
                raise blocked(CLAIM, claim, f"PersistentVolume {volume} has no volumeHandle")
            name, topology = found.handle or volume, found.topology if driver.generic else None
            demand.existing.append(ExistingVolume(claim, name, provisioner, topology))
            demand.drivers.add(driver)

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

    def _bound_volume(self, claim: Claim, name: str, lookup: Lookup) -> PersistentVolume | None:
        """None if it has not been seen, and is no concern of ours."""
        if volume := lookup.expect(self._storage.persistent_volumes, name):
            return volume
        storage_class = lookup.find(self._storage.classes, claim.storage_class)
        if storage_class and not self.driver_for(storage_class.provisioner):
            return None
        why = f"its PersistentVolume {name} has not been seen"
        raise Blocked(not_yet(UNSEEN, claim, why), provisional=True)


def _check_phase(claim: Claim) -> None:
    if claim.phase not in ("Pending", "Bound"):
        raise blocked(CLAIM, claim, f"it is {claim.phase}")
