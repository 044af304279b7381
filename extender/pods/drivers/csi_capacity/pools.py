"""The pools behind one StorageClass, or behind several that share them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from extender.engine.ledger import less_in_doubt
from extender.engine.nodes import Column
from extender.engine.signals import Topic
from extender.kube.indexes import Index
from extender.kube.selectors import Requirement, Selector
from extender.pods.cluster.claims import Claim, volume_for
from extender.pods.cluster.nodes import Node
from extender.pods.drivers.csi_capacity import volume_groups
from extender.pods.drivers.csi_capacity.backing_pool import LVM_NODE, BackingPool
from extender.pods.drivers.csi_capacity.estimate import FreeSpaceEstimate, Reserved
from extender.pods.drivers.csi_capacity.quirks import Meaning, quirks_of
from extender.pods.drivers.csi_capacity.records import LvmNode, StorageCapacity
from extender.pods.volumes.records import PersistentVolume, StorageClass
from extender.pods.volumes.storage import Storage
from extender.pods.volumes.volume import LARGEST_FIGURE, PoolKind

TRIAL_SHARE_OF_LAG = 0.1
"""The provisioner asks for a figure straight after a create, so a thick pool shows it by then."""


def limits_changed(storage_class: str) -> Topic:
    return ("largest volumes", storage_class)


@dataclass(slots=True)
class _Volume:
    size: int
    changed: float
    """When it was made or last grew, on our clock."""
    ledger_key: str
    """That of its claim's reservation."""


class _Deletion(NamedTuple):
    moment: float
    node: str
    volume: _Volume
    retained: bool


class ClassPools:
    """Turns the CSIStorageCapacity objects and volumes of these classes into reports of room."""

    def __init__(
        self,
        storage: Storage,
        classes: Mapping[str, StorageClass],
        lvm_node: Callable[[str], LvmNode | None],
        claims_by_node: Index[Claim],
    ) -> None:
        self.classes = classes
        self.quirks = {name: quirks_of(each) for name, each in classes.items()}
        self._first, label = self.quirks[min(classes)], "+".join(sorted(classes))
        # Named after the pool where that is known, so that reservations outlast a new class.
        self.kind = PoolKind(f"class {self._first.pool or label}/bytes", label)
        column = partial(Column, storage.index, np.int64, keeps_nodes=False)
        self.largest_volume = {name: column() for name in classes}
        """By class."""
        self.on_trial = False
        """They may be thin or thick, and no volume has shown which."""
        self.trial_figure, self.trial_room = column(), column()
        """On each such pool's nodes: its figure, and how much is surely free if it is thick."""
        patterns = {each.group_pattern for each in self.quirks.values()}
        self.group_pattern = patterns.pop() if len(patterns) == 1 else ""
        """For OpenEBS LVM: the volume groups that these classes draw on."""
        self._storage = storage
        self._context = storage.context
        self._lvm_node = lvm_node
        self._claims_by_node = claims_by_node
        self._figure_age = self._first.figure_age or self._context.options.capacity_lag / 2
        self._is_thick: bool | None = None
        """What the last volume that could tell has shown."""
        self._capacities: dict[str, tuple[StorageCapacity, BackingPool]] = {}
        self._pools: dict[Selector, BackingPool] = {}
        self._covering: dict[str, list[BackingPool]] = defaultdict(list)
        """By node: every pool whose selector matches it. It draws on one of them."""
        self._pool_of: dict[str, BackingPool] = {}
        self._volumes_on: dict[str, dict[str, _Volume]] = defaultdict(dict)
        self._node_of: dict[str, str] = {}
        self._deletions: list[_Deletion] = []
        """The recent ones, for the estimate of an object that is made anew."""
        self._unsettled: set[BackingPool] = set()
        """Those whose estimates can change by time alone."""
        self._lag = self._context.options.capacity_lag
        self._filled = False

    @property
    def backlog(self) -> int:
        """The figures that the driver may have yet to write."""
        return sum(
            each.awaits_figure for pool in self._unsettled for each in pool.estimates.values()
        )

    def fill(
        self,
        capacities: Mapping[str, StorageCapacity],
        volumes: Iterable[tuple[str, PersistentVolume]],
        lag: float,
    ) -> None:
        self._lag = lag
        for key, capacity in capacities.items():
            self.capacity_changed(key, capacity)
        for name, volume in volumes:
            self._add(name, volume, self._moment_of(volume.created), watched=False)
        self._filled = True
        for pool in self._pools.values():
            written = {key: each.written for key, each in pool.capacities.items()}
            if lvm_node := self._lvm_node_of(pool):
                written[LVM_NODE] = lvm_node.written
            for key, estimate in pool.estimates.items():
                estimate.written(self._moment_of(written[key]), self._figure_age)
            self._report(pool, limits=True)

    def close(self) -> None:
        for pool in self._pools.values():
            self._withdraw(list(pool.nodes))
        for volumes in self._volumes_on.values():
            for volume in volumes.values():
                self._storage.count(volume.ledger_key, counted=False)

    def capacity_changed(self, key: str, new: StorageCapacity | None) -> None:
        selector = self._nodes_sharing(new.nodes) if new and new.nodes else None
        _, before = self._capacities.pop(key, (None, None))
        if before and before.selector != selector:
            del before.capacities[key], before.estimates[key]
            if before.capacities:
                self._report(before, limits=True)
            else:
                del self._pools[before.selector]
                self._unsettled.discard(before)
                self._cover(before, covers=False)
        if not new or not selector:
            return
        if not (pool := self._pools.get(selector)):
            pool = self._pools[selector] = BackingPool(selector)
            self._cover(pool, covers=True)
        self._capacities[key], pool.capacities[key] = (new, pool), new
        free = new.free * self.quirks[new.storage_class].figure_scale
        self._published(pool, key, min(free, LARGEST_FIGURE), new.written)
        self._report(pool, limits=True)

    def lvm_node_changed(self, node: str) -> None:
        if pool := self._pool_of.get(node):
            self._read_lvm_node(pool)
            self._report(pool)

    def node_changed(self, name: str, node: Node | None) -> None:
        if self._first.shared_by is not None:  # The node's labels say which pool its figures show.
            for key, (capacity, pool) in list(self._capacities.items()):
                own = capacity.nodes
                covers = own and node and own.matches(node.labels)
                if own and covers and self._nodes_sharing(own) != pool.selector:
                    self.capacity_changed(key, capacity)
        pools = self._pools.values()
        self._covering[name] = [p for p in pools if node and p.selector.matches(node.labels)]
        self._assign([name])

    def volume_changed(
        self, name: str, old: PersistentVolume | None, new: PersistentVolume | None
    ) -> None:
        now, node = self._context.clock(), self._node_of.get(name, "")
        pool = self._pool_of.get(node)
        estimates = pool.estimates.values() if pool else ()
        if new and not node:
            # One that is made by hand describes space that was taken before.
            made_now = not old and bool(new.claim_uid)
            pool = self._add(name, new, now if made_now else -math.inf, watched=made_now)
        elif new and (growth := self._size_of(new) - self._volumes_on[node][name].size) > 0:
            volume = self._volumes_on[node][name]
            volume.size, volume.changed = volume.size + growth, now
            for each in estimates:
                each.made(name, now, growth)
            if pool:
                pool.used += growth
        elif old and node and not new:
            volume = self._volumes_on[node].pop(name)
            del self._node_of[name]
            self._storage.count(volume.ledger_key, counted=False)
            self._deletions.append(_Deletion(now, node, volume, old.retained))
            for each in estimates:
                each.deleted(now, volume.size, retained=old.retained)
            if pool:
                pool.used -= volume.size
        else:
            return
        if pool:
            self._report(pool)

    def settle(self, lag: float) -> None:
        self._lag, now = lag, self._context.clock()
        self._deletions = [each for each in self._deletions if each.moment > now - lag]
        for pool in list(self._unsettled):
            estimates = pool.estimates.values()
            needed = any(each.depends_on_reservations for each in estimates)
            reserved = self._reserved(pool) if needed else {}
            before = [(each.room, each.at_best) for each in estimates]
            patience = lag * TRIAL_SHARE_OF_LAG if self.on_trial else lag
            if any(each.has_ignored_a_volume(now - patience) for each in estimates):
                self._learn(is_thick=False)
            for each in estimates:
                each.settle(now, lag, reserved)
            if before != [(each.room, each.at_best) for each in estimates]:
                self._report(pool)
            if all(each.at_rest for each in estimates):
                self._unsettled.discard(pool)

    def unshown_on(self, node: str) -> list[int]:
        """The sizes of the volumes that the node's LVMNode may not show yet, oldest first."""
        estimate = pool.estimates.get(LVM_NODE) if (pool := self._pool_of.get(node)) else None
        return list(estimate.unshown())[::-1] if estimate else []

    def _nodes_sharing(self, own: Selector) -> Selector:
        """All the nodes that draw on the pool which a figure for these nodes shows."""
        if (keys := self._first.shared_by) is None:
            return own
        first = next(iter(self._context.node_labels.within((own,))), "")
        labels = node.labels if (node := self._context.nodes.get(first)) else {}
        if not all(key in labels for key in keys):
            return own
        return Selector(frozenset(Requirement(key, "In", frozenset([labels[key]])) for key in keys))

    def _moment_of(self, unix_time: float) -> float:
        return self._context.clock() - max(self._context.unix_time() - unix_time, 0)

    def _size_of(self, volume: PersistentVolume) -> int:
        quirks = self.quirks[volume.storage_class]
        return quirks.taken(quirks.rounds(min(volume.size, LARGEST_FIGURE), True))

    def _locate(self, volume: PersistentVolume) -> str:
        """A node of its pool. A copy can be made on another than the selected one."""
        selected = self._storage.node_selected_for(volume)
        if not volume.topology:
            only_pool = len(self._pools) == 1
            return selected or (next(iter(self._pool_of), "") if only_pool else "")
        node = self._context.nodes.get(selected)
        if node and any(each.matches(node.labels) for each in volume.topology):
            return selected
        return next(iter(self._context.node_labels.within(volume.topology)), "")

    def _add(
        self, name: str, volume: PersistentVolume, moment: float, *, watched: bool
    ) -> BackingPool | None:
        """`watched` says that we saw it appear, and so saw the figure from before it."""
        if not (node := self._locate(volume)):
            return None
        record = _Volume(self._size_of(volume), moment, volume_for(volume.claim_uid))
        self._node_of[name], self._volumes_on[node][name] = node, record
        if pool := self._pool_of.get(node):
            pool.used += record.size
            for each in pool.estimates.values():
                if watched:
                    each.made(record.ledger_key, moment, record.size)
                else:
                    self._add_recent(each, [record])
        if volume.claim_uid:
            self._storage.count(record.ledger_key, counted=True)
        return pool

    def _add_recent(self, estimate: FreeSpaceEstimate, volumes: Iterable[_Volume]) -> None:
        oldest = self._context.clock() - self._lag
        for each in volumes:
            if each.changed > oldest:
                estimate.found(each.changed, each.size)

    def _cover(self, pool: BackingPool, *, covers: bool) -> None:
        nodes = self._context.node_labels.within((pool.selector,))
        for node in nodes:
            others = [each for each in self._covering[node] if each is not pool]
            self._covering[node] = [*others, pool] if covers else others
        self._assign(nodes)

    def _assign(self, nodes: Iterable[str]) -> None:
        """A node under several figures draws on the most specific, and of those the oldest."""
        touched, poolless = set(), []
        for node in nodes:
            self._storage.index.add(node)
            new = max(self._covering[node], key=lambda pool: pool.selector.size, default=None)
            if new is (old := self._pool_of.get(node)):
                continue
            volumes = self._volumes_on.get(node, {}).values()
            if old:
                del old.nodes[node], self._pool_of[node]
                old.used -= sum(each.size for each in volumes)
                touched.add(old)
            if new:
                new.nodes[node], self._pool_of[node] = None, new
                new.used += sum(each.size for each in volumes)
                for estimate in new.estimates.values():
                    self._add_recent(estimate, volumes)
                touched.add(new)
            else:
                poolless.append(node)
        self._withdraw(poolless)
        for pool in touched:
            self._read_lvm_node(pool)
            self._report(pool, limits=True)

    def _lvm_node_of(self, pool: BackingPool) -> LvmNode | None:
        alone = self.group_pattern and len(pool.nodes) == 1
        return self._lvm_node(next(iter(pool.nodes))) if alone else None

    def _read_lvm_node(self, pool: BackingPool) -> None:
        """It has all the matching volume groups, where a figure has only the largest."""
        found = self._lvm_node_of(pool)
        if found and (names := volume_groups.matching(self.group_pattern, found.groups)):
            free = min(sum(found.groups[name] for name in names), LARGEST_FIGURE)
            self._published(pool, LVM_NODE, free, found.written)
        else:
            pool.estimates.pop(LVM_NODE, None)

    def _reserved(self, pool: BackingPool) -> Reserved:
        node = next(iter(pool.nodes), None)
        return self._storage.ledger.assumed_on(node, self.kind.resource) if node else {}

    def _published(self, pool: BackingPool, key: str, free: int, written: float) -> None:
        if estimate := pool.estimates.get(key):
            known = self._reserved(pool)
            shows_a_volume = estimate.would_show_a_volume(free, known)
            estimate.published(self._context.clock(), free, known)
            estimate.written(self._moment_of(written), self._figure_age)
            if shows_a_volume:
                self._learn(is_thick=True)
            return
        # The ledger reserves nothing on a node that has no pool, so ask the claims too.
        reserved = dict(self._reserved(pool))
        for claim in (each for node in pool.nodes for each in self._claims_by_node[node].values()):
            quirks = self.quirks.get(claim.storage_class)
            if quirks and not self._storage.persistent_volumes.get(claim.future_volume):
                reserved[claim.future_volume] = quirks.taken(quirks.size_for(claim))
        estimate = pool.estimates[key] = FreeSpaceEstimate(self._context.clock(), free, reserved)
        for node in pool.nodes:
            self._add_recent(estimate, self._volumes_on.get(node, {}).values())
        for each in self._deletions:
            if each.node in pool.nodes:
                self._add_recent(estimate, [each.volume])
                estimate.deleted(each.moment, each.volume.size, retained=each.retained)

    def _learn(self, *, is_thick: bool) -> None:
        if is_thick != self._is_thick:
            self._is_thick, self.on_trial = is_thick, False
            self._context.signals.emit(less_in_doubt(self.kind.resource))
            for pool in self._pools.values():
                self._report(pool)

    def _report(self, pool: BackingPool, *, limits: bool = False) -> None:
        if not pool.nodes or not pool.capacities or not self._filled:
            return
        self._unsettled.add(pool)
        nodes, meaning = list(pool.nodes), pool.meaning(self._first)
        maybe_thin = meaning is Meaning.MAYBE_THIN
        self.on_trial |= maybe_thin and self._is_thick is None
        if self.on_trial:
            positions = self._storage.index.positions(nodes)
            self.trial_figure.values[positions] = pool.figure if maybe_thin else 0
            self.trial_room.values[positions] = pool.room
            self._context.signals.emit(less_in_doubt(self.kind.resource))
        if limits:
            self._report_limits(pool)
        bounded = bool(self._is_thick) if maybe_thin else meaning is Meaning.FREE_SPACE
        self._storage.report_pool(nodes, self.kind, pool.report(bounded=bounded))

    def _report_limits(self, pool: BackingPool) -> None:
        """As kube-scheduler has them: a node may use the best of the figures that select it."""
        index = self._storage.index
        positions = index.positions(list(pool.nodes))
        for name, column in self.largest_volume.items():
            limits = np.zeros(len(index), np.int64)
            capacities = (each for each in pool.capacities.values() if each.storage_class == name)
            for each in sorted(capacities, key=lambda each: each.largest_volume):
                own = self._context.node_labels.within((each.nodes,)) if each.nodes else ()
                limits[index.positions([n for n in own if n in pool.nodes])] = each.largest_volume
            if (column.values[positions] < limits[positions]).any():
                self._context.signals.emit(limits_changed(name))
            column.values[positions] = limits[positions]

    def _withdraw(self, nodes: list[str]) -> None:
        for node in nodes:
            self._storage.report_pool([node], self.kind, None)
