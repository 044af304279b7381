"""What doctor advises for a volume that an aborted migration left with a partly copied replica."""

import orjson

from extender.pods.drivers.hwameistor.records import MIGRATE_STATE, LocalVolume
from extender.pods.framework.findings import Finding, kubectl

_REPLICAS = "/spec/config/replicas"
_COLUMNS = "NODE:.spec.nodeName,CREATED:.metadata.creationTimestamp,DEVICE:.status.devPath"


def finding(name: str, volume: LocalVolume) -> Finding:
    """The fix drops a replica only if the objects show that it is the copy."""
    nodes, original = volume.replica_nodes, volume.original_node
    problem = f"volume {name} has replicas on {', '.join(nodes)}, since a migration did not finish"
    if original and volume.published_node in ("", original):
        message = (
            f"{problem}. Only the one on {original} is known to be complete. The fix keeps that "
            "one and deletes the rest, so if a pod has run on another since, save its files first"
        )
        return Finding(message, _keep_only(name, volume, original))
    if original:
        doubt = (
            f"It is attached on {volume.published_node}, whose replica may be incomplete, "
            f"while the one on {original} lacks what was written since"
        )
    else:
        doubt = "It has been migrated before, so its objects do not show which one is complete"
    choices = "; ".join(f"to keep {node}: {_keep_only(name, volume, node)}" for node in nodes)
    message = f"{problem}. {doubt}. Stop its pod and compare their files. Then, {choices}"
    columns = f"custom-columns=VOLUME:.spec.volumeName,{_COLUMNS}"
    return Finding(message, kubectl("get", "localvolumereplicas", "-o", columns))


def _keep_only(name: str, volume: LocalVolume, kept: str) -> str:
    """A command that makes the write with which HwameiStor itself prunes a replica.

    The API server refuses it if the volume's replicas have changed in the meantime.
    """
    numbered = list(enumerate(volume.replica_nodes))
    steps: list[object] = [
        {"op": "test", "path": "/spec/replicaNumber", "value": volume.replicas},
        *({"op": "test", "path": f"{_REPLICAS}/{at}/hostname", "value": n} for at, n in numbered),
        *({"op": "remove", "path": f"{_REPLICAS}/{at}"} for at, n in numbered[::-1] if n != kept),
        {"op": "replace", "path": "/spec/replicaNumber", "value": 1},
    ]
    if volume.migrating:
        annotation = MIGRATE_STATE.replace("/", "~1")
        steps.append({"op": "remove", "path": f"/metadata/annotations/{annotation}"})
    return kubectl("patch", "localvolume", name, "--type=json", "-p", orjson.dumps(steps).decode())
