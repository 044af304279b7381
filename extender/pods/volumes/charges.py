"""Follows each volume from its claim's selected node to its nodes' status, in the ledger."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec.structs import replace

from extender.engine.ledger import Hold, HoldKind
from extender.engine.plugins import Assessment
from extender.kube.events import Notice
from extender.kube.quantity import format_bytes
from extender.kube.resources import CLAIMS
from extender.pods.claims import Claim, volume_for
from extender.pods.plugin import Blocked, Lookup
from extender.pods.volumes.capacity import Capacity
from extender.pods.volumes.demand import Planner
from extender.pods.volumes.hold_limits import HoldLimits
from extender.pods.volumes.promises import CHARGE_LIMIT, Promise, Promises
from extender.pods.volumes.stalls import late_replicas, stalled_claim, stalled_volume
from extender.pods.volumes.storage import Storage
from extender.pods.volumes.volume import NewVolume, PlacedVolume

WATCH_SKEW = 0.5
"""How long to wait for one watch to report what another implies."""


class Charges:
    """The watches have no mutual order, so every step works whichever of them is ahead."""

    def __init__(self, storage: Storage, planner: Planner, limits: HoldLimits) -> None:
        self._context = context = storage.context
        self._storage = storage
        self._planner = planner
        self._limits = limits
        self._ledger = context.ledger
        self._promises = Promises(storage)
        # By volume name: claims that have a selected node and are not yet bound.
        self._selected: dict[str, Claim] = {}
        # Those kept past binding or deletion, until their volume shows or this moment.
        self._lingering: dict[str, float] = {}
        # The nodes of those that are charged for scratch space, which a report can take over.
        self._with_scratch: dict[str, str] = {}
        self.inheriting = True
        """Any node may have been chosen by our predecessor."""
        self.last_selection = float("-inf")
        storage.claims.subscribe(self._on_claim)
        storage.claims.subscribe(self._on_helper)
        storage.on_class.append(self._on_class)
        storage.on_volume.append(self._on_volume)
        storage.on_report.append(self._on_report)

    def start(self) -> None:
        """A claim may have been listed before its source, which decides its pool."""
        self._promises.foreign.clear()
        for name, claim in self._selected.items():
            with self._context.faults.guard(CLAIMS, claim.key, claim.uid):
                self._settle(name)

    def awaiting_volumes(self) -> list[NewVolume]:
        """What the claims that have a node, but no volume yet, would become."""
        promises = (each for name, each in self._promises if name not in self._lingering)
        return [each.volume for each in promises if isinstance(each.volume, NewVolume)]

    def is_selected(self, name: str) -> bool:
        return name in self._selected

    def stalls(self) -> Iterator[Notice]:
        for name, promise in self._promises:
            if promise.counted:
                continue
            volume = promise.volume
            if claim := self._selected.get(name):
                node, size = promise.nodes[0], format_bytes(claim.size)
                if not self._storage.could_make(volume, node):
                    yield stalled_claim(claim, f"{node} has no pool or disk for {size}")
                elif promise.lapsed:
                    limit = f"{CHARGE_LIMIT} holdTimeouts"
                    yield stalled_claim(claim, f"no volume was made on {node} within {limit}")
            elif promise.lapsed and isinstance(volume, PlacedVolume) and volume.unmade:
                yield stalled_volume(self._storage.resource_of(name), name, volume.unmade.uid)

    def late_replicas(self) -> Iterator[Notice]:
        """Of those whose nodes we chose. The others are told when their wide hold ends."""
        now = self._context.clock()
        for _, promise in self._promises:
            volume, late = promise.volume, promise.counted and self._peers_due(promise) <= now
            if late and isinstance(volume, NewVolume) and volume.targets:
                yield late_replicas(volume.claim, promise.nodes)

    def tick(self) -> None:
        now = self._context.clock()
        for name in [name for name, until in self._lingering.items() if until <= now]:
            self._finish(name)
        self._promises.tick()

    def replica_hold_expired(self, name: str) -> None:
        if claim := self._selected.get(name):
            self._context.events.warn(late_replicas(claim, [claim.selected_node]))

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
            first = old and not old.selected_node and name not in self._promises.time_left
            self._select(name, new)
            # Only such a write can be one that our predecessor's holds covered.
            if first and (promise := self._promises.get(name)) and promise.counted:
                self.last_selection = self._context.clock()
        elif old and name in self._selected and new.annotations != old.annotations:
            self._selected[name] = new
            self._settle(name)
        if new.volume_name:
            self._wind_down(name, self._context.options.hold_timeout)

    def _on_helper(self, _key: str, old: Claim | None, new: Claim | None) -> None:
        for name in {volume_for(each.helps) for each in (old, new) if each and each.helps}:
            if name in self._selected and self._selected[name].populated:
                self._settle(name)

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
            self._promises.withdraw(name)
            self._promises.time_left.pop(name, None)
            self._limits.forget(name)
        if ours or self.inheriting:
            self._promises.foreign.discard(name)
        else:
            self._promises.foreign.add(name)
        self._settle(name)

    def _on_volume(self, name: str, had_nodes: bool) -> None:
        has_nodes = self._exists(name)
        # One that is still held for its peers may have named the rest of its nodes.
        held = name in self._ledger.holds and name in self._selected
        if has_nodes and name in self._lingering:
            self._finish(name)
        elif held or (had_nodes != has_nodes and (has_nodes or name in self._selected)):
            self._settle(name)
        else:
            self._recharge(name)

    def _on_class(self, key: str) -> None:
        for name, claim in self._selected.items():
            if claim.storage_class == key:
                with self._context.faults.guard(CLAIMS, claim.key, claim.uid):
                    self._settle(name)

    def _on_report(self, nodes: Sequence[str]) -> None:
        for name in self._promises.recount(nodes):
            self._hold_for_replicas(name)
        for name in [name for name, at in self._with_scratch.items() if at in nodes]:
            self._recharge(name)
        for name, hold in list(self._ledger.holds.items()):
            if hold.kind is HoldKind.PEERS_CHOSEN and (awaited := self._promises.get(name)):
                self._widen(name, hold, awaited.volume, nodes[0])

    def _widen(self, name: str, hold: Hold, volume: NewVolume | PlacedVolume, node: str) -> None:
        """A node that becomes a candidate can still be picked for a replica."""
        at = self._storage.index.add(node)
        if not hold.nodes[at : at + 1].any() and self._storage.has_room_for(name, volume, node):
            nodes = self._storage.index.only([node])
            nodes[: len(hold.nodes)] |= hold.nodes
            self._ledger.hold(name, replace(hold, nodes=nodes))

    def _wind_down(self, name: str, limit: float) -> None:
        """The claim has nothing more to say, but its volume may still be on the way to us."""
        if name in self._selected and not self._exists(name):
            self._lingering[name] = self._context.clock() + limit
        else:
            self._finish(name)

    def _finish(self, name: str) -> None:
        self._selected.pop(name, None)
        self._lingering.pop(name, None)
        self._promises.foreign.discard(name)
        self._recharge(name)
        self._promises.time_left.pop(name, None)
        self._ledger.release(name)
        self._limits.forget(name)

    def _settle(self, name: str) -> None:
        """A node is known: charge it, and go on holding only for replicas not yet placed."""
        planned = self._planned(name)
        has_peers = planned is not None and planned.replicas > 1
        if not has_peers:  # First, or the charge would have its hold counted anew.
            self._ledger.release(name)
        self._charge(name, planned)
        if not (has_peers and self._hold_for_replicas(name)):
            self._ledger.release(name)
            self._limits.forget(name)

    def _hold_for_replicas(self, name: str) -> bool:
        promise = self._promises.get(name)
        if not promise or not promise.counted:
            return False
        planned, expires = self._planned(name), self._peers_due(promise)
        if not planned or planned.targets or not self._storage.needs_peers(planned):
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

    def _exists(self, name: str) -> bool:
        return name in self._storage.counted or self._storage.placed_volume(name) is not None

    def _peers_due(self, promise: Promise) -> float:
        return promise.ends - self._promises.limit + self._context.options.hold_timeout

    def _recharge(self, name: str) -> None:
        self._charge(name, self._planned(name))

    def _charge(self, name: str, planned: NewVolume | None) -> None:
        placed = self._storage.placed_volume(name)
        if planned and planned.scratch:
            self._with_scratch[name] = planned.claim.selected_node
        else:
            self._with_scratch.pop(name, None)
        if placed and not placed.deleted:
            self._charge_placed(name, placed, planned)
        elif planned:
            nodes = dict.fromkeys((planned.claim.selected_node, *planned.targets))
            self._promises.make(name, planned, planned.amounts, tuple(nodes))
        else:
            self._promises.withdraw(name)
            self._ledger.discharge(name)

    def _charge_placed(self, name: str, placed: PlacedVolume, planned: NewVolume | None) -> None:
        amounts = planned.amounts if planned and planned.scratch else placed.amounts
        if placed.unmade and name not in self._selected:
            # No claim awaits it, and our restarts must not renew its time.
            age = self._context.unix_time() - placed.unmade.created
            self._promises.make(name, placed, amounts, placed.nodes, age)
        elif placed.confirmed:
            self._promises.withdraw(name)
            self._ledger.charge(name, amounts, placed.nodes)
        else:
            to_come = planned.targets if planned and self._storage.needs_peers(planned) else ()
            nodes = dict.fromkeys((*placed.nodes, *to_come))
            self._promises.make(name, placed, amounts, tuple(nodes))

    def _planned(self, name: str) -> NewVolume | None:
        claim = self._selected.get(name)
        storage_class = claim and self._storage.classes.get(claim.storage_class)
        if (
            not claim
            or not storage_class
            or name in self._storage.counted
            or self._storage.helper_of(claim)
        ):
            return None
        planned = None
        # With a bad class the driver makes nothing. With a bad source it keeps trying.
        with suppress(Blocked):
            if driver := self._planner.driver_of_class(claim.storage_class, storage_class):
                planned = driver.plan(claim, storage_class)
                planned = driver.follow_source(planned, Lookup(Assessment()))
        return planned
