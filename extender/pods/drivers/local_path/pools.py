"""Each class's pool on each node: the annotated size, less the PersistentVolumes that are there."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from extender.engine.groups import Groups
from extender.pods.cluster.claims import volume_for
from extender.pods.cluster.nodes import Node
from extender.pods.drivers.local_path.sizes import parse_sizes
from extender.pods.volumes.provisioner import Provisioner
from extender.pods.volumes.records import PersistentVolume, StorageClass
from extender.pods.volumes.storage import NODE_STATES, Storage
from extender.pods.volumes.volume import LARGEST_FIGURE, Pool, PoolKind

KNOWN_PROVISIONERS = ("rancher.io/local-path", "openebs.io/local")
"""Their classes are taken even if no node names them."""
HELM_PROVISIONER = "cluster.local/", "local-path-provisioner"
"""local-path's chart names it after the release: this is how that name starts and ends."""
NO_PROVISIONER = "kubernetes.io/no-provisioner"


def pool_kind(storage_class: str) -> PoolKind:
    return PoolKind(f"annotated {storage_class}/bytes", storage_class)


def makes_folders(provisioner: str) -> bool:
    start, end = HELM_PROVISIONER
    from_chart = provisioner.startswith(start) and provisioner.endswith(end)
    return from_chart or provisioner in KNOWN_PROVISIONERS


class _Counted(NamedTuple):
    storage_class: str
    node: str
    size: int
    claim_uid: str


class LocalPools:
    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self._context = context = storage.context
        self.classes: dict[str, StorageClass] = {}
        """Those that this driver takes."""
        self.provisioners: set[str] = set()
        self.named_by: Groups[str, str, None] = Groups()
        """By class: the nodes whose annotation names it."""
        self.malformed: dict[str, str] = {}
        """By node: what is wrong with its annotation."""
        self.used: Counter[tuple[str, str]] = Counter()
        """By class and node."""
        self._counted: dict[str, _Counted] = {}
        self._without_node: set[str] = set()
        """The PersistentVolumes whose node has not been seen."""
        self._ahead: Sequence[Provisioner] | None = None
        """The drivers that get claims first. Set once the caches are filled."""
        storage.on_class.append(self._review)
        storage.persistent_volumes.subscribe(lambda name, _old, _new: self._recount(name))
        context.nodes.subscribe(self._on_node)

    def begin(self, ahead: Sequence[Provisioner]) -> None:
        self._ahead = ahead
        for name, _ in list(self.storage.classes.items()):
            self._review(name)

    def _is_ours(self, name: str, storage_class: StorageClass) -> bool:
        provisioner = storage_class.provisioner
        if self._ahead is None or any(each.owns(provisioner) for each in self._ahead):
            return False
        if provisioner == NO_PROVISIONER or provisioner in self._context.options.ignored_drivers:
            return False
        return storage_class.waits_for_pod and (name in self.named_by or makes_folders(provisioner))

    def _review(self, name: str) -> None:
        """Take the class or let it go."""
        found = self.storage.classes.get(name)
        ours = found if found and self._is_ours(name, found) else None
        if ours == self.classes.get(name):
            return
        if ours:
            self.classes[name] = ours
            self.storage.non_csi_classes.add(name)
        else:
            del self.classes[name]
            self.storage.non_csi_classes.discard(name)
        self.provisioners = {each.provisioner for each in self.classes.values()}
        for key, volume in self.storage.persistent_volumes.items():
            if volume.storage_class == name:
                self._recount(key)
        for node, _ in self._context.nodes.items():
            self._report(name, node)
        self.storage.reconsider(name)

    def _on_node(self, name: str, old: Node | None, new: Node | None) -> None:
        if old and new and (old.labels, old.class_sizes) == (new.labels, new.class_sizes):
            return
        before, after = (parse_sizes(each.class_sizes if each else "") for each in (old, new))
        if before.problem != after.problem:
            self.malformed.pop(name, None)
            self.malformed |= {name: after.problem} if after.problem else {}
            self._context.signals.emit(NODE_STATES)
        for storage_class in before.by_class.keys() ^ after.by_class.keys():
            if storage_class in after.by_class:
                self.named_by.put(storage_class, name, None)
            else:
                self.named_by.drop(storage_class, name)
            self._review(storage_class)
        for volume in list(self._without_node):
            self._recount(volume)
        for storage_class in self.classes:
            self._report(storage_class, name)

    def _recount(self, name: str) -> None:
        volume, new = self.storage.persistent_volumes.get(name), None
        self._without_node.discard(name)
        if volume and volume.storage_class in self.classes:
            if node := self._node_of(volume):
                size = min(volume.size, LARGEST_FIGURE)
                new = _Counted(volume.storage_class, node, size, volume.claim_uid)
            else:
                self._without_node.add(name)
        old = self._counted.pop(name, None)
        if new:
            self._counted[name] = new
        if new == old:
            return
        changes = [(each, sign) for each, sign in ((old, -1), (new, +1)) if each]
        for each, sign in changes:
            self.used[each.storage_class, each.node] += sign * each.size
        for each, sign in changes:
            self._report(each.storage_class, each.node)
            if each.claim_uid:  # Its claim's reservation ends, now that the pool shows it.
                self.storage.count(volume_for(each.claim_uid), counted=sign > 0)

    def _node_of(self, volume: PersistentVolume) -> str:
        """The one node that its affinity allows, or else its claim's selected node."""
        if volume.node_name:
            return volume.node_name
        nodes = self._context.node_labels.within(volume.topology or ())
        return nodes[0] if len(nodes) == 1 else self.storage.node_selected_for(volume)

    def _report(self, storage_class: str, name: str) -> None:
        node, pool = self._context.nodes.get(name), None
        if node and storage_class in self.classes:
            sizes = parse_sizes(node.class_sizes)
            used = min(self.used[storage_class, name], LARGEST_FIGURE)
            if sizes.problem or storage_class in sizes.by_class:
                size = sizes.by_class.get(storage_class, 0)
                # The provisioner checks no size, so a claim that has its node always takes room.
                pool = Pool(size, size - used, ceiling=LARGEST_FIGURE)
            else:
                pool = Pool(used, 0, unlimited=True, has_size=False)
        self.storage.index.add(name)
        self.storage.report_pool([name], pool_kind(storage_class), pool)
