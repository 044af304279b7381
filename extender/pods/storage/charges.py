"""Follows each volume from its claim's selected node to its nodes' status, in the ledger."""

from contextlib import suppress
from dataclasses import replace

from extender.engine.ledger import Hold, Until
from extender.engine.plugins import Assessment
from extender.kube.events import Notice
from extender.kube.resources import CLAIMS
from extender.pods.claims import Claim, StorageClass
from extender.pods.context import Context
from extender.pods.plugin import Blocked, Lookup
from extender.pods.storage.capacity import Capacity
from extender.pods.storage.hwameistor import (
    DISK_DRIVER,
    LVM_DRIVER,
    DiskVolume,
    LocalVolume,
    StorageNode,
)
from extender.pods.storage.pools import amounts_taken
from extender.pods.storage.sources import follow_source
from extender.pods.storage.state import StorageState
from extender.pods.storage.volumes import NewDisk, NewVolume, plan_disk, plan_volume

Made = LocalVolume | DiskVolume

WATCH_SKEW = 0.5
"""How long to wait for one watch to report what another implies."""


class Charges:
    """The watches have no mutual order, so every step works whichever of them is ahead."""

    def __init__(self, context: Context, state: StorageState) -> None:
        self._context = context
        self._state = state
        self._ledger = context.ledger
        # By volume name: claims that have a selected node and are not yet bound.
        self._selected: dict[str, Claim] = {}
        # Those kept past binding or deletion, until their LocalVolume shows or this moment.
        self._lingering: dict[str, float] = {}
        self.last_selection = float("-inf")
        state.claims.subscribe(self._on_claim)
        state.volumes.subscribe(self._on_volume)
        state.disk_volumes.subscribe(self._on_volume)
        state.classes.subscribe(self._on_class)
        state.nodes.subscribe(self._on_node)

    def start(self) -> None:
        """A claim may have been listed before its source, which decides its pool."""
        for name in self._selected:
            self._settle(name)

    def awaiting_volumes(self) -> list[NewVolume | NewDisk]:
        """What the claims that have a node, but no volume yet, would become."""
        names = (name for name in self._selected if name not in self._lingering)
        return [
            planned
            for name in names
            if not self._state.made(name) and (planned := self._planned(name))
        ]

    def is_selected(self, name: str) -> bool:
        return name in self._selected

    def tick(self) -> None:
        now = self._context.clock()
        for name in [name for name, until in self._lingering.items() if until <= now]:
            self._finish(name)
        for name, hold in self._ledger.expire().items():
            if hold.until is Until.PEERS_CHOSEN and (claim := self._selected.get(name)):
                message = (
                    f"No LocalVolume has named the nodes for this claim's replicas. Room is now "
                    f"kept only on {claim.selected_node}; check HwameiStor's storage controller."
                )
                notice = Notice(CLAIMS, claim.key, claim.uid, "ReplicaHoldExpired", message)
                self._context.events.warn(notice)

    def _on_claim(self, _key: str, old: Claim | None, new: Claim | None) -> None:
        if old and not (new and new.uid == old.uid):
            # The provisioner may be creating the volume all the same.
            self._wind_down(old.future_volume, WATCH_SKEW)
            old = None
        if not new or (old and old.volume_name):
            return
        name = new.future_volume
        provisioned_for_it = new.volume_name in ("", name)
        if new.volume_name and not (old and provisioned_for_it):
            self._finish(name)
            return
        if new.selected_node != (old.selected_node if old else ""):
            self._select(name, new)
        if new.volume_name:
            self._wind_down(name, self._context.options.hold_timeout)

    def _select(self, name: str, claim: Claim) -> None:
        if not claim.selected_node:
            self._selected.pop(name, None)
            self._recharge(name)
            # Provisioning failed. A hold that a pod owns is from its next attempt, and stays.
            if (held := self._ledger.holds.get(name)) and not held.owners:
                self._ledger.release(name)
            return
        self._selected[name] = claim
        if self._planned(name):
            self.last_selection = self._context.clock()
        self._settle(name)

    def _on_volume(self, name: str, old: Made | None, new: Made | None) -> None:
        had_nodes, has_nodes = bool(old and old.nodes), bool(new and new.nodes)
        if has_nodes and name in self._lingering:
            self._finish(name)
        elif had_nodes != has_nodes and (has_nodes or name in self._selected):
            self._settle(name)
        else:
            self._recharge(name)

    def _on_class(self, key: str, _old: StorageClass | None, _new: StorageClass | None) -> None:
        for name, claim in self._selected.items():
            if claim.storage_class == key:
                self._settle(name)

    def _on_node(self, _name: str, _old: StorageNode | None, _new: StorageNode | None) -> None:
        """A node that becomes a candidate can still be picked for a replica."""
        for name, hold in list(self._ledger.holds.items()):
            if hold.until is Until.PEERS_CHOSEN and isinstance(
                planned := self._planned(name), NewVolume
            ):
                nodes = Capacity([planned], 0, self._state).candidates
                nodes[: len(hold.nodes)] |= hold.nodes
                if nodes.sum() > hold.nodes.sum():
                    self._ledger.hold(name, replace(hold, nodes=nodes))

    def _wind_down(self, name: str, limit: float) -> None:
        """The claim has nothing more to say, but its LocalVolume may still be on the way to us."""
        if name in self._selected and not self._state.made(name):
            self._lingering[name] = self._context.clock() + limit
        else:
            self._finish(name)

    def _finish(self, name: str) -> None:
        self._selected.pop(name, None)
        self._lingering.pop(name, None)
        self._recharge(name)
        self._ledger.release(name)

    def _settle(self, name: str) -> None:
        """A node is known: charge it, and go on holding only for replicas not yet placed."""
        self._recharge(name)
        planned = self._planned(name)
        if isinstance(planned, NewVolume) and self._state.needs_peers(planned):
            held = self._ledger.holds.get(name)
            if held and held.until is Until.PEERS_CHOSEN:
                nodes = held.nodes
            else:
                nodes = Capacity([planned], 0, self._state).candidates
            expires = self._context.clock() + self._context.options.hold_timeout
            hold = Hold(planned.amounts, nodes, frozenset(), expires, Until.PEERS_CHOSEN)
            self._ledger.hold(name, hold)
        else:
            self._ledger.release(name)

    def _recharge(self, name: str) -> None:
        volume, planned = self._state.made(name), self._planned(name)
        if volume and not (isinstance(volume, LocalVolume) and volume.state == "Deleted"):
            cloning = isinstance(planned, NewVolume) and planned.scratch
            amounts = planned.amounts if planned and cloning else amounts_taken(volume)
            self._ledger.charge(name, amounts, volume.nodes)
        elif planned:
            self._ledger.charge(name, planned.amounts, [planned.claim.selected_node])
        else:
            self._ledger.discharge(name)

    def _planned(self, name: str) -> NewVolume | NewDisk | None:
        claim = self._selected.get(name)
        storage_class = claim and self._state.classes.get(claim.storage_class)
        if not claim or not storage_class:
            return None
        planned: NewVolume | NewDisk | None = None
        # With a bad class the driver makes nothing. With a bad source it keeps trying.
        with suppress(Blocked):
            if storage_class.provisioner == DISK_DRIVER:
                planned = plan_disk(claim, storage_class)
            elif storage_class.provisioner == LVM_DRIVER:
                planned = plan_volume(claim, storage_class)
                planned = follow_source(planned, self._state, Lookup(Assessment()))
        return planned
