"""A stand-in for local-path-provisioner: it makes a hostPath volume, and checks no size."""

from extender.pods.cluster.nodes import CAPACITY_ANNOTATION
from extender.sandbox import csi, objects
from extender.sandbox.background import StandIn, request_of, selected_node
from extender.sandbox.objects import merged

PROVISIONER = "rancher.io/local-path"


def sized_node(name, sizes):
    return merged(objects.node(name), {"metadata": {"annotations": {CAPACITY_ANNOTATION: sizes}}})


def folder_volume(name, size, node, storage_class="local-path"):
    volume = csi.local_persistent_volume(
        name, size, storage_class, {"kubernetes.io/hostname": node}
    )
    return merged(volume, {"spec": {"csi": None, "hostPath": {"path": f"/opt/{name}"}}})


class LocalPathProvisioner(StandIn):
    def __init__(self, api):
        super().__init__(api)
        self._seen = set()
        self._listeners["PersistentVolumeClaim"] = self._on_claim

    def _on_claim(self, change, claim):
        name, node = f"pvc-{claim['metadata']['uid']}", selected_node(claim)
        if change == "DELETED" and name in self._seen:
            self._spawn(self._api.delete("PersistentVolume", name))
        elif node and name not in self._seen:
            self._seen.add(name)
            self._spawn(self._bind(claim, folder_volume(name, request_of(claim), node)))
