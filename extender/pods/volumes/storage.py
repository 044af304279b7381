"""Kubernetes' storage objects, and what the drivers report: pools, and volumes that are placed."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from extender.engine.ledger import Supply, more_room
from extender.engine.nodes import Column, Mask, Positions, some
from extender.kube import resources
from extender.kube.indexes import Index
from extender.kube.resources import Resource
from extender.kube.selectors import Topology
from extender.kube.store import Store
from extender.pods.cluster.claims import Claim
from extender.pods.cluster.pod import Pod
from extender.pods.framework.context import Context
from extender.pods.framework.plugin import Lookup
from extender.pods.volumes import records
from extender.pods.volumes.claim_writer import ClaimWriter
from extender.pods.volumes.users import Users
from extender.pods.volumes.volume import FULL, READY, NewVolume, PlacedVolume, Pool, PoolKind

T = TypeVar("T")

NODE_STATES = ("storage nodes", "")
"""A node's storage came or went, or changed in anything but its usage."""
_NO_POOL = Pool(0, 0, state="")


class Storage:
    def __init__(self, context: Context) -> None:
        watch, index = context.cache.watch, context.index
        self.context = context
        self.index = index
        self.ledger = context.ledger

        self.claims = context.claims
        self.users = Users(context)
        self.waiting = Index(
            context.pods, "claim", lambda _, pod: [use.key for use in pod.claims if pod.waiting]
        )
        """The waiting pods, by the key of each claim that they use."""
        self.writer = ClaimWriter(context)
        self._helpers = Index(
            self.claims, "helped", lambda _, c: [c.helps] if c.helps else (), context.signals.emit
        )
        self.persistent_volumes = watch(
            resources.PERSISTENT_VOLUMES, records.read_persistent_volume
        )
        self.classes = watch(resources.STORAGE_CLASSES, records.read_storage_class)
        self.snapshots = watch(records.SNAPSHOTS, records.read_snapshot)
        self.snapshot_contents = watch(records.SNAPSHOT_CONTENTS, records.read_snapshot_content)

        self.largest_volume: dict[str, Column[np.int64]] = defaultdict(
            lambda: Column(index, np.int64)
        )
        """By a pool's resource; zero where a node lacks the pool."""
        self.ready: dict[str, Column[np.bool_]] = defaultdict(lambda: Column(index, np.bool_))
        self.headroom: dict[str, Column[np.int64]] = defaultdict(lambda: Column(index, np.int64))
        self.sizes: dict[str, Column[np.int64]] = defaultdict(lambda: Column(index, np.int64))
        """By a pool's resource: its `total`."""
        self.in_doubt: dict[str, Column[np.int64]] = {}
        self.unlimited: dict[str, Column[np.bool_]] = {}
        self.score_weights: dict[str, Column[np.float64]] = {}
        """These three have a pool's resource only once some node's pool has set that field."""
        self.non_csi_classes: set[str] = set()
        """The StorageClasses whose `hostPath` and `local` PersistentVolumes a driver counts."""
        self._pools: dict[str, dict[str, Mapping[PoolKind, Pool]]] = defaultdict(dict)
        """By reporter and node."""
        self._volumes: list[tuple[Store[Any], Callable[[Any], PlacedVolume | None]]] = []
        self.on_report: list[Callable[[Sequence[str]], None]] = []
        """They get the nodes."""
        self.on_volume: list[Callable[[str, bool], None]] = []
        """They get its name, and whether it existed before."""
        self.on_class: list[Callable[[str], None]] = []
        """They get its name when it changes, or when a driver takes it or lets it go."""
        self.classes.subscribe(lambda name, _old, _new: self.reconsider(name))
        self.counted: set[str] = set()
        """Volumes that their pool's report accounts for, by their claim's `future_volume`."""

    def report(
        self,
        reporter: str,
        node: str,
        pools: Mapping[PoolKind, Pool],
        counts: Mapping[str, Supply] | None = None,
    ) -> None:
        """Replaces what that reporter said of the node. `counts` has each `counted_in`."""
        supplies = dict(counts or {})
        for kind, pool in pools.items():
            free = max(pool.free_disks, default=0) if kind.whole_disks else pool.supply
            supplies[kind.resource] = Supply(free, pool.listed)
        self.ledger.report(node, supplies, reporter)
        at, earlier = self.index.add(node), self._pools[reporter].pop(node, {})
        if pools:
            self._pools[reporter][node] = pools
        for kind in {*earlier, *pools}:
            self._set_columns(np.array([at]), kind, pools.get(kind))
        for listener in self.on_report:
            listener([node])

    def report_pool(self, nodes: Sequence[str], kind: PoolKind, pool: Pool | None) -> None:
        """Instead of `report`, for one Ready pool that these nodes share, or for none."""
        positions, by_node = self.index.positions(nodes), self._pools[kind.resource]
        self.ledger.report_common(kind.resource, positions, pool.supply if pool else None)
        if pool:
            by_node.update(dict.fromkeys(nodes, {kind: pool}))  # noqa: RUF024
        else:
            for node in nodes:
                by_node.pop(node, None)
        self._set_columns(positions, kind, pool)
        for listener in self.on_report:
            listener(nodes)

    def _set_columns(self, positions: Positions, kind: PoolKind, pool: Pool | None) -> None:
        resource, emit = kind.resource, self.context.signals.emit

        def changes(column: Column[Any], value: object) -> bool:
            differs = some(column.values[positions] != value)
            column.values[positions] = value
            return differs

        def changes_optional(columns: dict[str, Column[Any]], value: float | None) -> bool:
            if value and resource not in columns:
                columns[resource] = Column(self.index, np.dtype(type(value)).type)
            return resource in columns and changes(columns[resource], value or 0)

        self.headroom[resource].values[positions] = self.headroom_of(kind, pool)
        pool = pool or _NO_POOL
        self.sizes[resource].values[positions] = pool.total
        changes_optional(self.unlimited, pool.unlimited)
        changes_optional(self.score_weights, pool.score_weight)
        if changes_optional(self.in_doubt, pool.in_doubt):
            emit(more_room(resource))  # A refusal may now be final.
        new_limit = changes(self.largest_volume[resource], pool.limit)
        if changes(self.ready[resource], pool.state == READY) or new_limit:
            emit(NODE_STATES)

    def headroom_of(self, kind: PoolKind, pool: Pool | None) -> int:
        """A volume that takes a whole disk cannot grow."""
        if not pool or pool.unlimited or kind.whole_disks:
            return 0
        return self.context.options.headroom.of(pool.total)

    def provisioner_of(self, volume: records.PersistentVolume) -> str:
        """Its CSI driver, or else the provisioner of its class, if a driver counts such volumes."""
        if volume.driver or volume.storage_class not in self.non_csi_classes:
            return volume.driver
        storage_class = self.classes.get(volume.storage_class)
        return storage_class.provisioner if storage_class else ""

    def claims_of(self, pod: Pod) -> list[Claim]:
        """Those that have been seen."""
        return [claim for use in pod.claims if (claim := self.claims.get(use.key))]

    def node_selected_for(self, volume: records.PersistentVolume) -> str:
        claim = self.claims.get(volume.claim_key)
        return claim.selected_node if claim and claim.uid == volume.claim_uid else ""

    def count(self, volume: str, *, counted: bool) -> None:
        """Instead of `follow`, for a driver whose reports account for each volume that is made."""
        was_counted = volume in self.counted
        (self.counted.add if counted else self.counted.discard)(volume)
        for listener in self.on_volume if counted != was_counted else ():
            listener(volume, was_counted)

    def reconsider(self, storage_class: str) -> None:
        self.context.signals.emit((self.classes.resource.kind, storage_class))
        for listener in self.on_class:
            listener(storage_class)

    def within(self, topology: Topology) -> Mask:
        return self.index.only(self.context.node_labels.within(topology))

    def within_reach(self, pod: Pod, nodes: Mask) -> Mask:
        """Those that kube-scheduler's volume filter allows by topology, whatever the driver."""
        for claim in self.claims_of(pod):
            bound = self.persistent_volumes.get(claim.volume_name)
            source = bound or self.classes.get(claim.storage_class)
            if not bound and claim.selected_node:
                nodes = nodes & self.index.only([claim.selected_node])
            elif source and source.topology:
                nodes = nodes & self.within(source.topology)
        return nodes

    def follow(self, volumes: Store[T], placed: Callable[[T], PlacedVolume | None]) -> None:
        """The store has a driver's volumes, by their volumeHandle."""
        self._volumes.append((volumes, placed))

        def changed(name: str, old: T | None, _new: T | None) -> None:
            was_placed = old is not None and placed(old) is not None
            for listener in self.on_volume:
                listener(name, was_placed)

        volumes.subscribe(changed)

    def pools(self) -> Iterator[tuple[str, PoolKind, Pool]]:
        """Each with its node."""
        for by_node in self._pools.values():
            for node, pools in by_node.items():
                yield from ((node, kind, pool) for kind, pool in pools.items())

    def pools_on(self, node: str) -> dict[PoolKind, Pool]:
        return {k: v for by_node in self._pools.values() for k, v in by_node.get(node, {}).items()}

    def exists(self, volume: str) -> bool:
        """Whether the driver has made it, or named its nodes."""
        return volume in self.counted or self.placed_volume(volume) is not None

    def placed_volume(self, name: str, lookup: Lookup | None = None) -> PlacedVolume | None:
        for store, placed in self._volumes:
            if (record := lookup.find(store, name) if lookup else store.get(name)) is not None:
                return placed(record)
        return None

    def replica_nodes(self, pod: Pod) -> set[str]:
        """The nodes that have a replica of each of the pod's local volumes."""
        claims = self.claims_of(pod)
        bound = filter(None, (self.persistent_volumes.get(claim.volume_name) for claim in claims))
        placed = filter(None, (self.placed_volume(each.handle) for each in bound))
        nodes = [set(each.nodes) for each in placed if each.pins_pod]
        return set.intersection(*nodes) if nodes else set()

    def resource_of(self, volume: str) -> Resource:
        return next(store.resource for store, _ in self._volumes if store.get(volume) is not None)

    def helper_of(self, claim: Claim, lookup: Lookup | None = None) -> Claim | None:
        """The claim whose volume a populator fills, and then hands over to this one."""
        if not claim.populated or not claim.selected_node:
            return None
        helpers = lookup.all(self._helpers, claim.uid) if lookup else self._helpers[claim.uid]
        for helper in helpers.values():
            alike = helper.storage_class == claim.storage_class and helper.size >= claim.size
            there = helper.volume_name or helper.selected_node == claim.selected_node
            if alike and there and not helper.populated:
                return helper
        return None

    def needs_peers(self, volume: NewVolume) -> bool:
        """Whether the driver has yet to name the nodes of all its replicas."""
        if volume.replicas == 1:
            return False
        placed = self.placed_volume(volume.name)
        return not placed or not (placed.confirmed or len(placed.nodes) >= volume.replicas)

    def could_make(self, volume: NewVolume | PlacedVolume, node: str) -> bool:
        """Whether it would fit there if the node had nothing else."""
        limit = self.largest_volume[volume.pool.resource].values[self.index.find(node)]
        return bool(limit) and volume.size <= int(limit)

    def has_room_for(self, name: str, volume: NewVolume | PlacedVolume, node: str) -> bool:
        """Whether the driver, which sees only the node's status, would make it there now."""
        at = self.index.find(node)
        if not self.could_make(volume, node):
            return False
        ready = self.ready[volume.pool.resource].values[at]
        usable = ready or ((pool := self.pools_on(node).get(volume.pool)) and pool.state == FULL)
        return bool(usable) and self.ledger.reported_fits(name, volume.amounts, at)
