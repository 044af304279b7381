"""A World with a CSI driver that publishes its capacity: a pool of 100Gi on each of three nodes."""

from datetime import UTC, datetime

from extender.advice.capacity import usages
from extender.sandbox import csi, objects
from extender.sandbox.objects import GIB, merged
from tests.support.world import NODES, World, volume_of

EPOCH = 1.8e9


class CsiWorld(World):
    def __init__(self, driver=csi.DRIVER, parameters=None, **settings):
        super().__init__(**settings)
        self.driver = driver
        self.add(csi.csi_driver(driver), csi.csi_class("lvm", driver, **parameters or {}))
        for node in NODES:
            self.add(objects.node(node, labels={csi.NODE_KEY: node, "zone": "x"}))
            self.publish(node, 100)

    def _boot(self):
        super()._boot()
        self.context.unix_time = lambda: EPOCH + self.clock.now

    def timestamp(self):
        return datetime.fromtimestamp(self.context.unix_time(), UTC).isoformat()

    def publish(self, node, gib, storage_class="lvm", labels=None, **fields):
        labels = {csi.NODE_KEY: node} if labels is None else labels
        raw = csi.figure(f"{storage_class}-{node}", storage_class, labels, int(gib * GIB))
        written = {"metadata": {"managedFields": [{"time": self.timestamp()}]}}
        self.add(merged(raw, written | fields))

    def claim(self, name, gib, storage_class="lvm", **spec):
        super().claim(name, gib, storage_class, **spec)

    def make(self, claim, node, gib, storage_class="lvm", **spec):
        """The claim's PersistentVolume appears."""
        labels = {csi.NODE_KEY: node}
        raw = csi.local_persistent_volume(
            volume_of(claim), gib * GIB, storage_class, labels, self.driver
        )
        reference = {"namespace": "default", "name": claim, "uid": f"uid-{claim}"}
        created = {"creationTimestamp": self.timestamp()}
        self.add(merged(raw, {"metadata": created, "spec": {"claimRef": reference, **spec}}))

    def bind(self, claim):
        bound = {"spec": {"volumeName": volume_of(claim)}, "status": {"phase": "Bound"}}
        self.patch("PersistentVolumeClaim", claim, **bound)

    def provision(self, claim, node, gib, storage_class="lvm", **spec):
        self.claim(claim, gib, storage_class)
        self.select(claim, node)
        self.make(claim, node, gib, storage_class, **spec)
        self.bind(claim)

    def free(self, node="a"):
        (usage,) = [each for each in usages(self.storage) if each.node == node]
        return usage.free / GIB
