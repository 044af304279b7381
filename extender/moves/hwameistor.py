"""What HwameiStor can move, and what a move would change. It is the one driver that copies data."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from extender.engine.messages import some_of
from extender.pods.cluster.affinity import AffinityAndTolerations
from extender.pods.cluster.claims import Claim
from extender.pods.drivers.hwameistor import claim_annotations, pools
from extender.pods.drivers.hwameistor.driver import HwameiStor
from extender.pods.drivers.hwameistor.records import READY, LocalVolume
from extender.pods.volumes.plugin import VolumePlugin

EVICTOR_LABEL = "hwameistor.io/eviction"
EVICTOR_OFF = "disable"


class HwameiStorVolumes:
    def __init__(self, volumes: VolumePlugin) -> None:
        self._state = next(d.state for d in volumes.drivers if isinstance(d, HwameiStor))
        self._snapshots = self._thick_snapshots()

    def _thick_snapshots(self) -> dict[str, list[str]]:
        """By the handle of their volume. Each is named as the object that a user would delete."""
        storage, names = self._state.storage, {}
        for key, snapshot in storage.snapshots.items():
            content = storage.snapshot_contents.get(snapshot.content)
            names[(content and content.handle) or snapshot.content] = f"VolumeSnapshot {key}"
        found = defaultdict(list)
        for name, local in self._state.local_snapshots.items():
            if not local.thin:
                found[local.source_volume].append(names.get(name, f"LocalVolumeSnapshot {name}"))
        return found

    def sizes(self) -> Iterator[tuple[str, int]]:
        """By handle."""
        for store in (self._state.volumes, self._state.disk_volumes):
            yield from ((name, volume.size) for name, volume in store.items())

    def unreadable(self) -> list[str]:
        """The volumes whose objects do not show where they are."""
        return [*self._state.volumes.unreadable, *self._state.disk_volumes.unreadable]

    def batch_of(self, handle: str) -> str:
        """A migration takes the whole group. Empty for a volume that is not an LVM volume."""
        volume = self._state.volumes.get(handle)
        return (volume.group or handle) if volume else ""

    def wishes_of(self, claim: Claim) -> AffinityAndTolerations:
        """Those of the last pod that used the claim."""
        return claim_annotations.read(claim)

    def why_immovable(self, handle: str, node: str) -> str:
        state = self._state
        if handle in state.volumes.unreadable:
            return "its LocalVolume cannot be read"
        if state.disk_volumes.get(handle):
            return "it is a whole disk, which HwameiStor cannot migrate"
        if not (volume := state.volumes.get(handle)):
            return "its driver cannot copy a volume to another node"
        source, snapshots = state.nodes.get(node), sorted(self._snapshots.get(handle, ()))
        reasons = {
            "a migration did not finish, and another could delete the only complete replica; "
            "run doctor": volume.has_unfinished_copy,
            "it is already migrating, or a migration was aborted; run doctor": volume.migrating
            or bool(volume.group and state.migrating_by_group[volume.group]),
            "its LocalStorageNode is not Ready": not source or source.state != READY,
            "it is being deleted": volume.deleting,
            "it has not been made yet": bool(volume.not_provisioned),
            "it was attached as a raw block, and a migration copies only files": volume.raw_block
            and not volume.convertible,
            f"it is not thin and has snapshots, so first delete {some_of(snapshots)}": snapshots,
        }
        return next((reason for reason, holds in reasons.items() if holds), "")

    def never_moves(self, handle: str) -> bool:
        """Whether no waiting or mending would let a migration carry its data."""
        if handle in self._state.volumes.unreadable:
            return False
        volume = self._state.volumes.get(handle)
        return not volume or (volume.raw_block and not volume.convertible)

    def group_mates(self, handle: str, node: str) -> set[str]:
        """The volumes on the node that a migration of this one would take along."""
        volume, source = self._state.volumes.get(handle), self._state.nodes.get(node)
        listed = [name for pool in source.pools.values() for name in pool.volumes] if source else []
        if not volume or not volume.group:
            return set()
        return {name for name in listed if self.batch_of(name) == volume.group}

    def assume_synced(self, handle: str) -> list[str]:
        """Returns the nodes of the mirrors that are still syncing."""
        volume = self._state.volumes.get(handle)
        if not volume or not volume.convertible:
            return []
        replicas = self._state.replicas_by_volume[handle]
        lagging = {key: each for key, each in replicas.items() if not each.attachable}
        for key, replica in lagging.items():
            self._state.replicas.pretend(key, replace(replica, attachable=True))
        return sorted(each.node for each in lagging.values())

    def assume_detached(self, handle: str, node: str) -> None:
        volume = self._state.volumes.get(handle)
        if volume and volume.published_node == node:
            self._state.volumes.pretend(handle, replace(volume, published_node=""))

    def assume_migrated(self, handle: str, source: str, target: str) -> None:
        state = self._state
        volume = state.volumes.get(handle)
        assert volume
        nodes = (*(node for node in volume.replica_nodes if node != source), target)
        self._assume_reported(target, handle, volume, listed=True)
        state.volumes.pretend(handle, replace(volume, replica_nodes=nodes, accessible_nodes=nodes))
        self._assume_reported(source, handle, volume, listed=False)
        for key, replica in list(state.replicas_by_volume[handle].items()):
            if replica.node == source:
                state.replicas.pretend(key, replace(replica, node=target))

    def _assume_reported(self, name: str, handle: str, volume: LocalVolume, listed: bool) -> None:
        node = self._state.nodes.get(name)
        pool = node.pools.get(volume.pool) if node else None
        if not node or not pool or (handle in pool.volumes) == listed:
            return
        sign = 1 if listed else -1
        size = sign * pools.rounded(volume.size)
        pool = replace(pool, volumes=pool.volumes ^ {handle}, free_slots=pool.free_slots - sign)
        if not volume.thin:
            pool = replace(pool, free_bytes=pool.free_bytes - size)
        elif pool.thin_free is not None:
            thin_volumes = pool.thin_volumes ^ {handle}
            pool = replace(pool, thin_free=pool.thin_free - size, thin_volumes=thin_volumes)
        self._state.nodes.pretend(name, replace(node, pools={**node.pools, volume.pool: pool}))
