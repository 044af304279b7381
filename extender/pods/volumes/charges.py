"""Follows each volume from its claim's selected node to its nodes' status, in the ledger."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from extender.engine.ledger import Amounts, Hold, HoldKind
from extender.engine.plugins import Assessment
from extender.kube.events import Notice
from extender.kube.quantity import format_bytes
from extender.kube.resources import CLAIMS
from extender.pods.claims import Claim
from extender.pods.plugin import Blocked, Lookup
from extender.pods.volumes.capacity import Capacity
from extender.pods.volumes.demand import Planner
from extender.pods.volumes.hold_limits import HoldLimits
from extender.pods.volumes.records import StorageClass
from extender.pods.volumes.stalls import Stall
from extender.pods.volumes.storage import Storage
from extender.pods.volumes.volume import NewVolume, PlacedVolume

WATCH_SKEW = 0.5
"""How long to wait for one watch to report what another implies."""
CHARGE_LIMIT = 3
"""In holdTimeouts: how long room is kept on a chosen node for a volume that does not come."""


@dataclass(slots=True)
class _Promise:
    """A volume that has its nodes, but that the driver has not placed yet."""

    volume: NewVolume | PlacedVolume
    amounts: Amounts
    nodes: tuple[str, ...]
    ends: float
    lapsed: bool = False
    counted: bool = False


class Charges:
    """The watches have no mutual order, so every step works whichever of them is ahead."""

    def __init__(self, storage: Storage, planner: Planner, limits: HoldLimits) -> None:
        self._context = context = storage.context
        self._storage = storage
        self._planner = planner
        self._limits = limits
        self._ledger = context.ledger
        self._limit = CHARGE_LIMIT * context.options.hold_timeout
        # By volume name: claims that have a selected node and are not yet bound.
        self._selected: dict[str, Claim] = {}
        # Those kept past binding or deletion, until their volume shows or this moment.
        self._lingering: dict[str, float] = {}
        self._promises: dict[str, _Promise] = {}
        self._promised_on: dict[str, dict[str, None]] = {}
        # What a withdrawn promise had left, so that naming a node again by hand renews nothing.
        self._time_left: dict[str, float] = {}
        # Those whose node someone else chose. They count only while its status has room.
        self._foreign: set[str] = set()
        self.inheriting = True
        """Any node may have been chosen by our predecessor."""
        self.last_selection = float("-inf")
        storage.claims.subscribe(self._on_claim)
        storage.classes.subscribe(self._on_class)
        storage.on_volume.append(self._on_volume)
        storage.on_report.append(self._on_node)

    def start(self) -> None:
        """A claim may have been listed before its source, which decides its pool."""
        self._foreign.clear()
        for name, claim in self._selected.items():
            with self._context.faults.guard(CLAIMS, claim.key, claim.uid):
                self._settle(name)

    def awaiting_volumes(self) -> list[NewVolume]:
        """What the claims that have a node, but no volume yet, would become."""
        promises = (each for name, each in self._promises.items() if name not in self._lingering)
        return [each.volume for each in promises if isinstance(each.volume, NewVolume)]

    def is_selected(self, name: str) -> bool:
        return name in self._selected

    def stalls(self) -> Iterator[Stall]:
        for name, promise in self._promises.items():
            if not promise.counted and (claim := self._selected.get(name)):
                node = promise.nodes[0]
                if not self._storage.could_make(promise.volume, node):
                    yield Stall(claim, f"{node} has no pool or disk for {format_bytes(claim.size)}")
                elif promise.lapsed:
                    limit = f"{CHARGE_LIMIT} holdTimeouts"
                    yield Stall(claim, f"no volume was made on {node} within {limit}")

    def tick(self) -> None:
        now = self._context.clock()
        for name in [name for name, until in self._lingering.items() if until <= now]:
            self._finish(name)
        for name, promise in self._promises.items():
            if promise.ends <= now and not promise.lapsed:
                promise.lapsed = True
                self._count(name, promise)

    def replica_hold_expired(self, name: str) -> None:
        if claim := self._selected.get(name):
            message = (
                f"The driver has not named the nodes for this claim's replicas. Room is now "
                f"kept only on {claim.selected_node}; check the driver's controller."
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
            first = old is not None and not old.selected_node and name not in self._time_left
            self._select(name, new)
            # Only such a write can be one that our predecessor's holds covered.
            if first and (promise := self._promises.get(name)) and promise.counted:
                self.last_selection = self._context.clock()
        if new.volume_name:
            self._wind_down(name, self._context.options.hold_timeout)

    def _select(self, name: str, claim: Claim) -> None:
        held = self._ledger.holds.get(name)
        if not claim.selected_node:
            self._selected.pop(name, None)
            self._recharge(name)
            # Provisioning failed. A hold that a pod owns is from its next attempt, and stays.
            if held and not held.owners:
                self._ledger.release(name)
            return
        self._selected[name] = claim
        if ours := bool(held and held.owners) or not self._context.acting:
            self._withdraw(name)
            self._time_left.pop(name, None)
            self._limits.forget(name)
        if ours or self.inheriting:
            self._foreign.discard(name)
        else:
            self._foreign.add(name)
        self._settle(name)

    def _on_volume(self, name: str, had_nodes: bool) -> None:
        has_nodes = self._storage.placed_volume(name) is not None
        if has_nodes and name in self._lingering:
            self._finish(name)
        elif had_nodes != has_nodes and (has_nodes or name in self._selected):
            self._settle(name)
        else:
            self._recharge(name)

    def _on_class(self, key: str, _old: StorageClass | None, _new: StorageClass | None) -> None:
        for name, claim in self._selected.items():
            if claim.storage_class == key:
                with self._context.faults.guard(CLAIMS, claim.key, claim.uid):
                    self._settle(name)

    def _on_node(self, node: str) -> None:
        for name in self._promised_on.get(node, ()):
            promise = self._promises[name]
            counted = promise.counted
            self._count(name, promise)
            if promise.counted and not counted:
                self._hold_for_replicas(name)
        # A node that becomes a candidate can still be picked for a replica.
        at = self._storage.index.add(node)
        for name, hold in list(self._ledger.holds.items()):
            if hold.kind is HoldKind.PEERS_CHOSEN and not (at < len(hold.nodes) and hold.nodes[at]):
                awaited = self._promises.get(name)
                if awaited and self._storage.has_room_for(name, awaited.volume, node):
                    nodes = self._storage.index.only([node])
                    nodes[: len(hold.nodes)] |= hold.nodes
                    self._ledger.hold(name, replace(hold, nodes=nodes))

    def _wind_down(self, name: str, limit: float) -> None:
        """The claim has nothing more to say, but its volume may still be on the way to us."""
        if name in self._selected and not self._storage.placed_volume(name):
            self._lingering[name] = self._context.clock() + limit
        else:
            self._finish(name)

    def _finish(self, name: str) -> None:
        self._selected.pop(name, None)
        self._lingering.pop(name, None)
        self._foreign.discard(name)
        self._recharge(name)
        self._time_left.pop(name, None)
        self._ledger.release(name)
        self._limits.forget(name)

    def _settle(self, name: str) -> None:
        """A node is known: charge it, and go on holding only for replicas not yet placed."""
        self._recharge(name)
        if not self._hold_for_replicas(name):
            self._ledger.release(name)
            self._limits.forget(name)

    def _hold_for_replicas(self, name: str) -> bool:
        promise = self._promises.get(name)
        if not promise or not promise.counted:
            return False
        planned = promise.volume
        expires = promise.ends - self._limit + self._context.options.hold_timeout
        if not isinstance(planned, NewVolume) or not self._storage.needs_peers(planned):
            return False
        if expires <= self._context.clock():
            return False
        held = self._ledger.holds.get(name)
        if held and held.kind is HoldKind.PEERS_CHOSEN:
            nodes = held.nodes
        else:
            nodes = Capacity([planned], 0, self._storage).by_status
        hold = Hold(planned.amounts, nodes, frozenset(), expires, HoldKind.PEERS_CHOSEN)
        self._ledger.hold(name, hold)
        return True

    def _recharge(self, name: str) -> None:
        placed, planned = self._storage.placed_volume(name), self._planned(name)
        if placed and not placed.deleted:
            amounts = planned.amounts if planned and planned.scratch else placed.amounts
            if placed.confirmed:
                self._withdraw(name)
                self._ledger.charge(name, amounts, placed.nodes)
            else:
                self._promise(name, placed, amounts, placed.nodes)
        elif planned:
            self._promise(name, planned, planned.amounts, (planned.claim.selected_node,))
        else:
            self._withdraw(name)
            self._ledger.discharge(name)

    def _promise(
        self,
        name: str,
        volume: NewVolume | PlacedVolume,
        amounts: Amounts,
        nodes: tuple[str, ...],
    ) -> None:
        now = self._context.clock()
        ends = earlier.ends if (earlier := self._withdraw(name)) else None
        left = self._time_left.pop(name, self._limit)
        ends = now + left if ends is None else ends
        promise = self._promises[name] = _Promise(volume, amounts, nodes, ends, lapsed=ends <= now)
        for node in nodes:
            self._promised_on.setdefault(node, {})[name] = None
        self._count(name, promise)

    def _withdraw(self, name: str) -> _Promise | None:
        if promise := self._promises.pop(name, None):
            if isinstance(promise.volume, NewVolume):
                self._time_left[name] = promise.ends - self._context.clock()
            for node in set(promise.nodes):
                del self._promised_on[node][name]
                if not self._promised_on[node]:
                    del self._promised_on[node]
        return promise

    def _count(self, name: str, promise: _Promise) -> None:
        """Only what can be made takes room from others."""
        storage, volume = self._storage, promise.volume
        nodes = [node for node in promise.nodes if storage.could_make(volume, node)]
        if name in self._foreign:
            nodes = [at for at in nodes if storage.has_room_for(name, volume, at)]
        promise.counted = bool(nodes) and not promise.lapsed
        if promise.counted:
            self._ledger.charge(name, promise.amounts, nodes)
        else:
            self._ledger.discharge(name)

    def _planned(self, name: str) -> NewVolume | None:
        claim = self._selected.get(name)
        storage_class = claim and self._storage.classes.get(claim.storage_class)
        if not claim or not storage_class:
            return None
        planned = None
        # With a bad class the driver makes nothing. With a bad source it keeps trying.
        with suppress(Blocked):
            if driver := self._planner.driver_for(storage_class.provisioner):
                planned = driver.plan(claim, storage_class)
                planned = driver.follow_source(planned, Lookup(Assessment()))
        return planned
