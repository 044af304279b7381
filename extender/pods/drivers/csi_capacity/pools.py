"""The pools behind one StorageClass, or behind several that share them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from extender.engine.nodes import Column
from extender.engine.signals import Topic
from extender.kube.selectors import Selector
from extender.pods.cluster.claims import volume_for
from extender.pods.cluster.nodes import Node
from extender.pods.drivers.csi_capacity import quirks
from extender.pods.drivers.csi_capacity.estimate import FreeSpaceEstimate
from extender.pods.drivers.csi_capacity.records import StorageCapacity
from extender.pods.volumes.records import PersistentVolume, StorageClass
from extender.pods.volumes.storage import Storage
from extender.pods.volumes.volume import LARGEST_FIGURE, Pool, PoolKind


def limits_changed(storage_class: str) -> Topic:
    return ("largest volumes", storage_class)


@dataclass(slots=True, eq=False)
class _Site:
    """One pool: the figures that have the same topology."""

    selector: Selector
    estimate: FreeSpaceEstimate
    figures: dict[str, StorageCapacity] = field(default_factory=dict)
    nodes: dict[str, None] = field(default_factory=dict)
    used: int = 0
    ceiling: int = 1

    def by_class(self) -> dict[str, StorageCapacity]:
        """Of duplicates, the newest."""
        in_order = sorted(self.figures.values(), key=lambda each: (each.written, -each.free))
        return {each.storage_class: each for each in in_order}


@dataclass(slots=True)
class _Volume:
    size: int
    changed: float
    """When it was made or last grew, on our clock."""
    promised_as: str


class Pools:
    def __init__(self, storage: Storage, classes: Mapping[str, StorageClass]) -> None:
        self.classes = classes
        label = "+".join(sorted(classes))
        self.kind = PoolKind(f"class {label}/bytes", label)
        self.largest_volume = {name: Column(storage.index, np.int64) for name in classes}
        """By class."""
        self._storage = storage
        self._context = storage.context
        self._sites: dict[Selector, _Site] = {}
        self._covering: dict[str, list[_Site]] = defaultdict(list)
        self._site_of: dict[str, _Site] = {}
        self._volumes_on: dict[str, dict[str, _Volume]] = defaultdict(dict)
        self._node_of: dict[str, str] = {}
        self._moving: set[_Site] = set()
        self._horizon = self._context.options.capacity_lag

    @property
    def backlog(self) -> int:
        """The figures that the driver has yet to write."""
        return sum(len(site.figures) for site in self._moving if site.estimate.awaits_figure)

    def fill(
        self,
        figures: Mapping[str, StorageCapacity],
        volumes: Iterable[tuple[str, PersistentVolume]],
        *,
        trusting: bool,
    ) -> None:
        """`trusting` takes a figure to include what is older than it, which is only likely."""
        for key, figure in figures.items():
            self.figure_changed(key, None, figure)
        # Until the first tick, assume that every figure is queued.
        self._horizon += len(figures)
        now, unix_now = self._context.clock(), self._context.unix_time()
        touched = set()
        for name, volume in volumes:
            moment = now - max(unix_now - volume.created, 0)
            if (node := self._locate(volume)) and (site := self._site_of.get(node)):
                touched.add(site)
                written = min(each.written for each in site.figures.values())
                # Timestamps are in whole seconds, and the figure can be written first.
                moment = -np.inf if trusting and volume.created <= written + 1 else moment
            self._add(name, volume, node, moment)
        for site in touched:
            self._report(site)

    def close(self) -> None:
        for site in self._sites.values():
            self._withdraw(list(site.nodes))
        for volumes in self._volumes_on.values():
            for volume in volumes.values():
                self._storage.count(volume.promised_as, counted=False)

    def figure_changed(
        self, key: str, old: StorageCapacity | None, new: StorageCapacity | None
    ) -> None:
        before = self._sites.get(old.nodes) if old and old.nodes else None
        if before:
            before.figures.pop(key, None)
        if new and new.nodes:
            site = self._sites.get(new.nodes) or _Site(new.nodes, FreeSpaceEstimate(new.free))
            site.figures[key] = new
            if new.nodes not in self._sites:
                self._sites[new.nodes] = site
                self._cover(site, covers=True)
            self._published(site)
        if before and not before.figures:
            del self._sites[before.selector]
            self._moving.discard(before)
            self._cover(before, covers=False)
        elif before and not (new and new.nodes == before.selector):
            self._published(before)

    def node_changed(self, name: str, node: Node | None) -> None:
        sites = self._sites.values()
        self._covering[name] = [s for s in sites if node and s.selector.matches(node.labels)]
        self._assign([name])

    def volume_changed(
        self, name: str, old: PersistentVolume | None, new: PersistentVolume | None
    ) -> None:
        now, node = self._context.clock(), self._node_of.get(name, "")
        site = self._site_of.get(node)
        if new and not node:
            # One that is made by hand describes space that was taken before.
            made_now = not old and new.claim_uid
            self._add(name, new, node := self._locate(new), now if made_now else -np.inf)
            site = self._site_of.get(node)
        elif new and (growth := self._size_of(new) - self._volumes_on[node][name].size) > 0:
            volume = self._volumes_on[node][name]
            volume.size, volume.changed = volume.size + growth, now
            if site:
                site.used += growth
                site.estimate.made(name, now, growth)
        elif old and node and not new:
            volume = self._volumes_on[node].pop(name)
            del self._node_of[name]
            self._storage.count(volume.promised_as, counted=False)
            if site:
                site.used -= volume.size
                if not old.retained:
                    site.estimate.deleted(name, now, volume.size)
        else:
            return
        if site:
            self._report(site)

    def settle(self, lag: float) -> None:
        self._horizon, now = lag, self._context.clock()
        for site in list(self._moving):
            room = site.estimate.room
            site.estimate.settle(now, lag)
            if site.estimate.room != room:
                self._report(site)
            if site.estimate.at_rest:
                self._moving.discard(site)

    def _size_of(self, volume: PersistentVolume) -> int:
        storage_class = self.classes[volume.storage_class]
        size = quirks.rounded(min(volume.size, LARGEST_FIGURE), storage_class, block=True)
        return 0 if quirks.is_thin(storage_class) else size

    def _locate(self, volume: PersistentVolume) -> str:
        """A node of its pool. A copy can be made on another than the selected one."""
        claim = self._storage.claims.get(volume.claim_key)
        selected = claim.selected_node if claim and claim.uid == volume.claim_uid else ""
        if not volume.topology:
            only_pool = len(self._sites) == 1
            return selected or (next(iter(self._site_of), "") if only_pool else "")
        node = self._context.nodes.get(selected)
        if node and any(each.matches(node.labels) for each in volume.topology):
            return selected
        return next(iter(self._context.node_labels.within(volume.topology)), "")

    def _add(self, name: str, volume: PersistentVolume, node: str, moment: float) -> None:
        if not node:
            return
        record = _Volume(self._size_of(volume), moment, volume_for(volume.claim_uid))
        self._node_of[name], self._volumes_on[node][name] = node, record
        if site := self._site_of.get(node):
            self._enter(site, name, record)
        if volume.claim_uid:
            self._storage.count(record.promised_as, counted=True)

    def _enter(self, site: _Site, name: str, volume: _Volume) -> None:
        site.used += volume.size
        if volume.changed > self._context.clock() - self._horizon:
            site.estimate.made(name, volume.changed, volume.size)

    def _cover(self, site: _Site, *, covers: bool) -> None:
        nodes = self._context.node_labels.within((site.selector,))
        for node in nodes:
            others = [each for each in self._covering[node] if each is not site]
            self._covering[node] = [*others, site] if covers else others
        self._assign(nodes)

    def _assign(self, nodes: Iterable[str]) -> None:
        """A node under several figures draws on the most specific, and of those the oldest."""
        touched, poolless = set(), []
        for node in nodes:
            self._storage.index.add(node)
            new = max(self._covering[node], key=lambda site: site.selector.size, default=None)
            if new is (old := self._site_of.get(node)):
                continue
            volumes = self._volumes_on.get(node, {})
            if old:
                del old.nodes[node], self._site_of[node]
                old.used -= sum(each.size for each in volumes.values())
                touched.add(old)
            if new:
                new.nodes[node], self._site_of[node] = None, new
                for name, volume in volumes.items():
                    self._enter(new, name, volume)
                touched.add(new)
            else:
                poolless.append(node)
        self._withdraw(poolless)
        for site in touched:
            self._report(site)
            self._report_limits(site)

    def _published(self, site: _Site) -> None:
        """The figures of classes that share a pool differ only in their age."""
        free = min(each.free for each in site.by_class().values())
        node = next(iter(site.nodes), None)
        promised = self._storage.ledger.assumed_on(node, self.kind.resource) if node else {}
        site.estimate.published(self._context.clock(), free, sum(promised.values()))
        self._report(site)
        self._report_limits(site)

    def _report(self, site: _Site) -> None:
        if not site.nodes:
            return
        self._moving.add(site)
        room, nodes = site.estimate.room, list(site.nodes)
        total = min(room + site.used, LARGEST_FIGURE)
        site.ceiling = max(site.ceiling, total, site.estimate.figure)
        largest = max((each.largest_volume for each in site.figures.values()), default=0)
        pool = Pool(total, room, largest_volume=largest, ceiling=site.ceiling, nodes=len(nodes))
        self._storage.report_pool(nodes, self.kind, pool)

    def _report_limits(self, site: _Site) -> None:
        figures, positions = site.by_class(), self._storage.index.positions(list(site.nodes))
        for name, column in self.largest_volume.items():
            limit = figures[name].largest_volume if name in figures else 0
            if (column.values[positions] < limit).any():
                self._context.signals.emit(limits_changed(name))
            column.values[positions] = limit

    def _withdraw(self, nodes: list[str]) -> None:
        for node in nodes:
            self._storage.report_pool([node], self.kind, None)
