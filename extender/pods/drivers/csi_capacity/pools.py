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
from extender.pods.drivers.csi_capacity import quirks, volume_groups
from extender.pods.drivers.csi_capacity.estimate import FreeSpaceEstimate, Promised
from extender.pods.drivers.csi_capacity.records import LvmNode, StorageCapacity
from extender.pods.drivers.csi_capacity.site import LVM_NODE, Site
from extender.pods.volumes.records import PersistentVolume, StorageClass
from extender.pods.volumes.storage import Storage
from extender.pods.volumes.volume import LARGEST_FIGURE, Pool, PoolKind

TRIAL_SHARE_OF_LAG = 0.1
"""The provisioner asks for a figure straight after a create, so a thick pool shows it by then."""


def limits_changed(storage_class: str) -> Topic:
    return ("largest volumes", storage_class)


@dataclass(slots=True)
class _Volume:
    size: int
    changed: float
    """When it was made or last grew, on our clock."""
    promised_as: str


class _Deletion(NamedTuple):
    moment: float
    node: str
    volume: _Volume
    retained: bool


class Pools:
    def __init__(
        self,
        storage: Storage,
        classes: Mapping[str, StorageClass],
        lvm_node: Callable[[str], LvmNode | None],
        claims_by_node: Index[Claim],
    ) -> None:
        self.classes = classes
        first, label = classes[min(classes)], "+".join(sorted(classes))
        # Named after the pool where that is known, so that holds outlast a class that joins it.
        self.kind = PoolKind(f"class {quirks.pool_of(first) or label}/bytes", label)
        column = partial(Column, storage.index, np.int64, keeps_nodes=False)
        self.largest_volume = {name: column() for name in classes}
        """By class."""
        self.on_trial = False
        """They may be thin or thick, and no volume has shown which."""
        self.trial_figure, self.trial_room = column(), column()
        """On each such pool's nodes: its figure, and how much is surely free if it is thick."""
        patterns = {quirks.group_pattern(each) for each in classes.values()}
        self.group_pattern = patterns.pop() if len(patterns) == 1 else ""
        """For OpenEBS LVM: the volume groups that these classes draw on."""
        self._storage = storage
        self._context = storage.context
        self._lvm_node = lvm_node
        self._claims_by_node = claims_by_node
        self._quirks = quirks.quirks_of(first.provisioner)
        self._figure_age = self._quirks.figure_age or self._context.options.capacity_lag / 2
        self._meaning = quirks.meaning_of_figure(first)
        self._shared_by = quirks.shared_by(first)
        self._is_thick: bool | None = None
        """What the last volume that could tell has shown."""
        self._figures: dict[str, tuple[StorageCapacity, Site]] = {}
        self._sites: dict[Selector, Site] = {}
        self._covering: dict[str, list[Site]] = defaultdict(list)
        self._site_of: dict[str, Site] = {}
        self._volumes_on: dict[str, dict[str, _Volume]] = defaultdict(dict)
        self._node_of: dict[str, str] = {}
        self._deletions: list[_Deletion] = []
        """The recent ones, for the estimate of an object that is made anew."""
        self._moving: set[Site] = set()
        self._horizon = self._context.options.capacity_lag
        self._filled = False

    @property
    def backlog(self) -> int:
        """The figures that the driver may have yet to write."""
        return sum(each.awaits_figure for site in self._moving for each in site.estimates.values())

    def fill(
        self,
        figures: Mapping[str, StorageCapacity],
        volumes: Iterable[tuple[str, PersistentVolume]],
        lag: float,
    ) -> None:
        self._horizon = lag
        for key, figure in figures.items():
            self.figure_changed(key, figure)
        for name, volume in volumes:
            self._add(name, volume, self._moment_of(volume.created), watched=False)
        self._filled = True
        for site in self._sites.values():
            written = {key: each.written for key, each in site.figures.items()}
            if lvm_node := self._lvm_node_of(site):
                written[LVM_NODE] = lvm_node.written
            for key, estimate in site.estimates.items():
                estimate.written(self._moment_of(written[key]), self._figure_age)
            self._report(site, limits=True)

    def close(self) -> None:
        for site in self._sites.values():
            self._withdraw(list(site.nodes))
        for volumes in self._volumes_on.values():
            for volume in volumes.values():
                self._storage.count(volume.promised_as, counted=False)

    def figure_changed(self, key: str, new: StorageCapacity | None) -> None:
        selector = self._nodes_sharing(new.nodes) if new and new.nodes else None
        _, before = self._figures.pop(key, (None, None))
        if before and before.selector != selector:
            del before.figures[key], before.estimates[key]
            if before.figures:
                self._report(before, limits=True)
            else:
                del self._sites[before.selector]
                self._moving.discard(before)
                self._cover(before, covers=False)
        if not new or not selector:
            return
        if not (site := self._sites.get(selector)):
            site = self._sites[selector] = Site(selector)
            self._cover(site, covers=True)
        self._figures[key], site.figures[key] = (new, site), new
        free = new.free * quirks.figure_scale(self.classes[new.storage_class])
        self._published(site, key, min(free, LARGEST_FIGURE), new.written)
        self._report(site, limits=True)

    def lvm_node_changed(self, node: str) -> None:
        if site := self._site_of.get(node):
            self._read_lvm_node(site)
            self._report(site)

    def node_changed(self, name: str, node: Node | None) -> None:
        if self._shared_by is not None:  # The node's labels say which pool its figures show.
            for key, (figure, site) in list(self._figures.items()):
                own = node and figure.nodes and figure.nodes.matches(node.labels)
                if own and figure.nodes and self._nodes_sharing(figure.nodes) != site.selector:
                    self.figure_changed(key, figure)
        sites = self._sites.values()
        self._covering[name] = [s for s in sites if node and s.selector.matches(node.labels)]
        self._assign([name])

    def volume_changed(
        self, name: str, old: PersistentVolume | None, new: PersistentVolume | None
    ) -> None:
        now, node = self._context.clock(), self._node_of.get(name, "")
        site = self._site_of.get(node)
        estimates = site.estimates.values() if site else ()
        if new and not node:
            # One that is made by hand describes space that was taken before.
            made_now = not old and bool(new.claim_uid)
            site = self._add(name, new, now if made_now else -math.inf, watched=made_now)
        elif new and (growth := self._size_of(new) - self._volumes_on[node][name].size) > 0:
            volume = self._volumes_on[node][name]
            volume.size, volume.changed = volume.size + growth, now
            for each in estimates:
                each.made(name, now, growth)
            if site:
                site.used += growth
        elif old and node and not new:
            volume = self._volumes_on[node].pop(name)
            del self._node_of[name]
            self._storage.count(volume.promised_as, counted=False)
            self._deletions.append(_Deletion(now, node, volume, old.retained))
            for each in estimates:
                each.deleted(now, volume.size, retained=old.retained)
            if site:
                site.used -= volume.size
        else:
            return
        if site:
            self._report(site)

    def settle(self, lag: float) -> None:
        self._horizon, now = lag, self._context.clock()
        self._deletions = [each for each in self._deletions if each.moment > now - lag]
        for site in list(self._moving):
            estimates = site.estimates.values()
            needed = any(each.depends_on_promises for each in estimates)
            promised = self._promised(site) if needed else {}
            before = [(each.room, each.at_best) for each in estimates]
            patience = lag * TRIAL_SHARE_OF_LAG if self.on_trial else lag
            if any(each.has_ignored_a_volume(now - patience) for each in estimates):
                self._learn(is_thick=False)
            for each in estimates:
                each.settle(now, lag, promised)
            if before != [(each.room, each.at_best) for each in estimates]:
                self._report(site)
            if all(each.at_rest for each in estimates):
                self._moving.discard(site)

    def unshown_on(self, node: str) -> list[int]:
        """The sizes of the volumes that the node's LVMNode may not show yet, oldest first."""
        estimate = site.estimates.get(LVM_NODE) if (site := self._site_of.get(node)) else None
        return list(estimate.unshown())[::-1] if estimate else []

    def _nodes_sharing(self, own: Selector) -> Selector:
        """All the nodes that draw on the pool which a figure for these nodes shows."""
        if self._shared_by is None:
            return own
        first = next(iter(self._context.node_labels.within((own,))), "")
        labels = node.labels if (node := self._context.nodes.get(first)) else {}
        if not all(key in labels for key in self._shared_by):
            return own
        return Selector(
            frozenset(Requirement(key, "In", frozenset([labels[key]])) for key in self._shared_by)
        )

    def _moment_of(self, unix_time: float) -> float:
        return self._context.clock() - max(self._context.unix_time() - unix_time, 0)

    def _size_of(self, volume: PersistentVolume) -> int:
        storage_class = self.classes[volume.storage_class]
        size = quirks.rounded(min(volume.size, LARGEST_FIGURE), storage_class, block=True)
        return quirks.taken(size, storage_class)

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

    def _add(
        self, name: str, volume: PersistentVolume, moment: float, *, watched: bool
    ) -> Site | None:
        """`watched` says that we saw it appear, and so saw the figure from before it."""
        if not (node := self._locate(volume)):
            return None
        record = _Volume(self._size_of(volume), moment, volume_for(volume.claim_uid))
        self._node_of[name], self._volumes_on[node][name] = node, record
        if site := self._site_of.get(node):
            site.used += record.size
            for each in site.estimates.values():
                if watched:
                    each.made(record.promised_as, moment, record.size)
                else:
                    self._tell_of(each, [record])
        if volume.claim_uid:
            self._storage.count(record.promised_as, counted=True)
        return site

    def _tell_of(self, estimate: FreeSpaceEstimate, volumes: Iterable[_Volume]) -> None:
        oldest = self._context.clock() - self._horizon
        for each in volumes:
            if each.changed > oldest:
                estimate.found(each.changed, each.size)

    def _cover(self, site: Site, *, covers: bool) -> None:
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
            volumes = self._volumes_on.get(node, {}).values()
            if old:
                del old.nodes[node], self._site_of[node]
                old.used -= sum(each.size for each in volumes)
                touched.add(old)
            if new:
                new.nodes[node], self._site_of[node] = None, new
                new.used += sum(each.size for each in volumes)
                for estimate in new.estimates.values():
                    self._tell_of(estimate, volumes)
                touched.add(new)
            else:
                poolless.append(node)
        self._withdraw(poolless)
        for site in touched:
            self._read_lvm_node(site)
            self._report(site, limits=True)

    def _lvm_node_of(self, site: Site) -> LvmNode | None:
        alone = self.group_pattern and len(site.nodes) == 1
        return self._lvm_node(next(iter(site.nodes))) if alone else None

    def _read_lvm_node(self, site: Site) -> None:
        """It has all the matching volume groups, where a figure has only the largest."""
        found = self._lvm_node_of(site)
        if found and (names := volume_groups.matching(self.group_pattern, found.groups)):
            free = min(sum(found.groups[name] for name in names), LARGEST_FIGURE)
            self._published(site, LVM_NODE, free, found.written)
        else:
            site.estimates.pop(LVM_NODE, None)

    def _promised(self, site: Site) -> Promised:
        node = next(iter(site.nodes), None)
        return self._storage.ledger.assumed_on(node, self.kind.resource) if node else {}

    def _published(self, site: Site, key: str, free: int, written: float) -> None:
        if estimate := site.estimates.get(key):
            known = self._promised(site)
            shows_a_volume = estimate.would_show_a_volume(free, known)
            estimate.published(self._context.clock(), free, known)
            estimate.written(self._moment_of(written), self._figure_age)
            if shows_a_volume:
                self._learn(is_thick=True)
            return
        # The ledger reserves nothing on a node that has no pool, so ask the claims too.
        promised = dict(self._promised(site))
        for claim in (each for node in site.nodes for each in self._claims_by_node[node].values()):
            storage_class = self.classes.get(claim.storage_class)
            if storage_class and not self._storage.persistent_volumes.get(claim.future_volume):
                size = quirks.size_for(claim, storage_class)
                promised[claim.future_volume] = quirks.taken(size, storage_class)
        estimate = site.estimates[key] = FreeSpaceEstimate(self._context.clock(), free, promised)
        for node in site.nodes:
            self._tell_of(estimate, self._volumes_on.get(node, {}).values())
        for each in self._deletions:
            if each.node in site.nodes:
                self._tell_of(estimate, [each.volume])
                estimate.deleted(each.moment, each.volume.size, retained=each.retained)

    def _learn(self, *, is_thick: bool) -> None:
        if is_thick != self._is_thick:
            self._is_thick, self.on_trial = is_thick, False
            self._context.signals.emit(less_in_doubt(self.kind.resource))
            for site in self._sites.values():
                self._report(site)

    def _shows_only_the_largest(self, site: Site) -> bool:
        return self._meaning is quirks.Meaning.LARGEST_OF_SEVERAL and LVM_NODE not in site.estimates

    def _may_be_thin(self, site: Site) -> bool:
        if LVM_NODE in site.estimates or self._meaning is quirks.Meaning.LARGEST_OF_SEVERAL:
            return False
        figures = (site.figures[key] for key in site.newest().values())
        overcommits = any(each.largest_volume > each.free for each in figures)
        maybe_thin = self._meaning is quirks.Meaning.MAYBE_THIN
        return maybe_thin or (overcommits and not self._quirks.fixed_maximum)

    def _report(self, site: Site, *, limits: bool = False) -> None:
        if not site.nodes or not site.figures or not self._filled:
            return
        self._moving.add(site)
        estimates, nodes = site.current(), list(site.nodes)
        figure = min(each.figure for each in estimates)
        room, at_best = min(each.room for each in estimates), min(e.at_best for e in estimates)
        maybe_thin = self._may_be_thin(site)
        if maybe_thin and self._is_thick is None:
            self._report_trial(nodes, figure, room)
        elif self.on_trial:
            self._report_trial(nodes, 0, 0)
        # Whether claims that add up to more than the figure are sure to fail.
        bounded = bool(self._is_thick) if maybe_thin else not self._shows_only_the_largest(site)
        if not bounded:
            room = at_best = figure
        likely = min(each.likely for each in estimates) if bounded else figure
        total = min(likely + site.used, LARGEST_FIGURE)
        site.ceiling = max(site.ceiling, total, figure)
        pool = Pool(
            total,
            room,
            largest_volume=max(each.largest_volume for each in site.figures.values()),
            ceiling=site.ceiling,
            nodes=len(nodes),
            in_doubt=at_best - room,
            counted_twice=likely - room,
            unlimited=not bounded,
        )
        if limits:
            self._report_limits(site)
        self._storage.report_pool(nodes, self.kind, pool)

    def _report_trial(self, nodes: list[str], figure: int, room: int) -> None:
        positions = self._storage.index.positions(nodes)
        self.trial_figure.values[positions], self.trial_room.values[positions] = figure, room
        self.on_trial = True
        self._context.signals.emit(less_in_doubt(self.kind.resource))

    def _report_limits(self, site: Site) -> None:
        """As kube-scheduler has them: a node may use the best of the figures that select it."""
        index = self._storage.index
        positions = index.positions(list(site.nodes))
        for name, column in self.largest_volume.items():
            limits = np.zeros(len(index), np.int64)
            figures = (each for each in site.figures.values() if each.storage_class == name)
            for each in sorted(figures, key=lambda each: each.largest_volume):
                own = self._context.node_labels.within((each.nodes,)) if each.nodes else ()
                limits[index.positions([n for n in own if n in site.nodes])] = each.largest_volume
            if (column.values[positions] < limits[positions]).any():
                self._context.signals.emit(limits_changed(name))
            column.values[positions] = limits[positions]

    def _withdraw(self, nodes: list[str]) -> None:
        for node in nodes:
            self._storage.report_pool([node], self.kind, None)
