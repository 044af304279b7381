"""Builders of the objects that the demo and the tests create."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from extender.sandbox.api import API_VERSIONS, NAMESPACED, Json

MIB = 2**20
GIB = 2**30
EXTENT = 4 * MIB
LVM_DRIVER = "lvm.hwameistor.io"
DISK_DRIVER = "disk.hwameistor.io"
SELECTED_NODE = "volume.kubernetes.io/selected-node"
MIGRATE_STATE = "hwameistor.io/volume-migrate-state"
BIND_COMPLETED = {"pv.kubernetes.io/bind-completed": "yes"}


def rounded(size: int) -> int:
    """As LVM rounds it."""
    return -(-size // EXTENT) * EXTENT


def merged(base: Json, changes: Mapping[str, Any]) -> Json:
    """`base` with a JSON merge patch applied."""
    result = dict(base)
    for key, value in changes.items():
        if value is None:
            result.pop(key, None)
        elif isinstance(value, dict) and isinstance(base.get(key), dict):
            result[key] = merged(base[key], value)
        else:
            result[key] = value
    return result


def new(kind: str, name: str, **fields: Any) -> Json:
    metadata = {"name": name, **({"namespace": "default"} if kind in NAMESPACED else {})}
    return merged({"apiVersion": API_VERSIONS[kind], "kind": kind, "metadata": metadata}, fields)


def node(name: str, cpu: str = "64", labels: Mapping[str, str] | None = None) -> Json:
    room = {"cpu": cpu, "memory": "256Gi", "pods": "1100"}
    return new(
        "Node",
        name,
        metadata={"labels": {"kubernetes.io/hostname": name, **(labels or {})}},
        status={
            "capacity": room,
            "allocatable": room,
            "conditions": [{"type": "Ready", "status": "True"}],
        },
    )


def zoned_node(name: str, zone: str, region: str = "earth") -> Json:
    labels = {"topology.kubernetes.io/zone": zone, "topology.kubernetes.io/region": region}
    return node(name, labels=labels)


def pod(
    name: str,
    *claims: str,
    cpu: str = "10m",
    labels: Mapping[str, str] | None = None,
    annotations: Mapping[str, str] | None = None,
    **spec: Any,
) -> Json:
    """`annotations` are ours, without their prefix."""
    ours = {f"scheduling.extender/{key}": value for key, value in (annotations or {}).items()}
    volumes = [
        {"name": f"v{at}", "persistentVolumeClaim": {"claimName": claim}}
        for at, claim in enumerate(claims)
    ]
    defaults = {
        "schedulerName": "hwameistor-scheduler",
        "containers": [{"name": "main", "image": "pause", "resources": {"requests": {"cpu": cpu}}}],
        "volumes": volumes,
        "terminationGracePeriodSeconds": 0,  # No kubelet would confirm that it has stopped.
    }
    metadata = {"labels": dict(labels or {}), "annotations": ours}
    return new("Pod", name, metadata=metadata, spec=merged(defaults, spec))


def storage_class(
    name: str = "hdd", provisioner: str = LVM_DRIVER, **parameters: str | None
) -> Json:
    return new(
        "StorageClass",
        name,
        provisioner=provisioner,
        volumeBindingMode="WaitForFirstConsumer",
        parameters=merged({"poolClass": "HDD", "replicaNumber": "1"}, parameters),
    )


def disk_class(name: str = "raw", **parameters: str | None) -> Json:
    given = {"poolClass": None, "replicaNumber": None, "diskType": "HDD", **parameters}
    return storage_class(name, DISK_DRIVER, **given)


def claim(name: str, size: int | str, storage_class: str = "hdd", **spec: Any) -> Json:
    defaults = {
        "accessModes": ["ReadWriteOnce"],
        "storageClassName": storage_class,
        "resources": {"requests": {"storage": str(size)}},
    }
    return new("PersistentVolumeClaim", name, spec=merged(defaults, spec))


def bound_claim(name: str, size: int, volume: str, storage_class: str = "hdd") -> Json:
    bound = {"metadata": {"annotations": BIND_COMPLETED}, "status": {"phase": "Bound"}}
    return merged(claim(name, size, storage_class, volumeName=volume), bound)


def snapshot_source(name: str) -> Json:
    return {"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": name}


def clone_source(name: str) -> Json:
    return {"kind": "PersistentVolumeClaim", "name": name}


def persistent_volume(
    name: str, size: int, storage_class: str = "hdd", driver: str = LVM_DRIVER, handle: str = ""
) -> Json:
    spec = {
        "accessModes": ["ReadWriteOnce"],
        "capacity": {"storage": str(size)},
        "storageClassName": storage_class,
        "csi": {"driver": driver, "volumeHandle": handle or name},
    }
    return new("PersistentVolume", name, spec=spec)


def available_volume(name: str, size: int, storage_class: str = "hdd", **spec: Any) -> Json:
    changes = {"spec": spec, "status": {"phase": "Available"}}
    return merged(persistent_volume(name, size, storage_class), changes)


def replica_config(name: str, size: int, nodes: Iterable[str]) -> Json:
    replicas = [
        {"id": at + 1, "hostname": node, "ip": "127.0.0.1", "primary": at == 0}
        for at, node in enumerate(nodes)
    ]
    return {
        "volumeName": name,
        "requiredCapacityBytes": size,
        "replicas": replicas,
        "convertible": len(replicas) > 1,
        "initialized": True,
        "readyToInitialize": True,
        "resourceID": -1,
        "version": 1,
    }


def local_volume(
    name: str,
    size: int,
    nodes: Sequence[str],
    *,
    pool_class: str = "HDD",
    placed: bool = True,
    state: str = "Ready",
    published: str = "",
    migrating: bool = False,
    thin: bool = False,
    group: str = "",
) -> Json:
    spec = {
        "poolName": f"LocalStorage_Pool{pool_class}",
        "requiredCapacityBytes": size,
        "replicaNumber": len(nodes) or 1,
        "convertible": len(nodes) > 1,
        "thin": thin,
        "volumegroup": group,
        "accessibility": {"nodes": list(nodes)},
        **({"config": replica_config(name, size, nodes)} if placed else {}),
    }
    status = {"state": state, "publishedNode": published, "rawblock": False}
    made = {"allocatedCapacityBytes": rounded(size)} if placed and state != "Creating" else {}
    return new(
        "LocalVolume",
        name,
        metadata={"annotations": {MIGRATE_STATE: "migrateStarted"} if migrating else {}},
        spec=spec,
        status=status | made,
    )


def migration_target_added(name: str, size: int, source: str, target: str) -> Json:
    """A patch of a one-replica LocalVolume, as a migration makes it before it copies any file."""
    config = replica_config(name, size, [source, target]) | {"convertible": False}
    return {"spec": {"replicaNumber": 2, "convertible": False, "config": config}}


def dataset(name: str, size: int, nodes: Sequence[str] = ()) -> list[Json]:
    """A dataset cache's volume, which gains a replica wherever it is attached, and its claim."""
    marked = {"metadata": {"annotations": {"hwameistor.io/acceleration-dataset": "true"}}}
    return [
        merged(local_volume(name, size, nodes), marked),
        merged(persistent_volume(name, size, ""), marked),
        bound_claim(name, size, name, ""),
    ]


def replica(volume: str, node: str, *, state: str = "Ready", synced: bool = True) -> Json:
    spec, status = {"volumeName": volume, "nodeName": node}, {"state": state, "synced": synced}
    return new("LocalVolumeReplica", f"{volume}-{node}", spec=spec, status=status)


def volume_group(name: str, claims: Iterable[str], nodes: Sequence[str]) -> Json:
    spec = {
        "namespace": "default",
        "volumes": [{"pvc": claim} for claim in claims],
        "accessibility": {"nodes": list(nodes)},
    }
    return new("LocalVolumeGroup", name, spec=spec)


def disk_volume(name: str, size: int, node: str, disk_class: str = "HDD") -> Json:
    spec = {
        "diskType": disk_class,
        "requiredCapacityBytes": size,
        "accessibility": {"nodes": [node]},
    }
    return new("LocalDiskVolume", name, spec=spec, status={"devPath": "/dev/stand-in"})


def snapshot_content(name: str, handle: str) -> Json:
    """One made by hand, for the VolumeSnapshot of that name."""
    spec = {
        "deletionPolicy": "Retain",
        "driver": LVM_DRIVER,
        "source": {"snapshotHandle": handle},
        "volumeSnapshotRef": {"name": name, "namespace": "default"},
    }
    return new("VolumeSnapshotContent", f"snapcontent-{name}", spec=spec)


def snapshot(name: str, source_claim: str, size: int = 0, *, ready: bool = True) -> Json:
    status = {"readyToUse": ready, "boundVolumeSnapshotContentName": f"snapcontent-{name}"}
    return new(
        "VolumeSnapshot",
        name,
        spec={"source": {"persistentVolumeClaimName": source_claim}},
        status=status | ({"restoreSize": str(rounded(size))} if size else {}),
    )


def local_snapshot(
    name: str, source_volume: str, size: int, nodes: Sequence[str], *, thin: bool = False
) -> Json:
    """The LocalVolumeSnapshot behind the VolumeSnapshot of that name."""
    spec = {
        "sourceVolume": source_volume,
        "thin": thin,
        "requiredCapacityBytes": size,
        "accessibility": {"nodes": list(nodes)},
    }
    status = {"state": "Ready", "allocatedCapacityBytes": rounded(size)}
    return new("LocalVolumeSnapshot", f"snapcontent-{name}", spec=spec, status=status)


def policy(name: str, *rules: tuple[str, str, str]) -> Json:
    """Each rule is its name, request and limit."""
    listed = [dict(zip(("name", "request", "limit"), rule, strict=True)) for rule in rules]
    return new("ConstraintPolicy", name, spec={"rules": listed})


def target(kind: str = "Pod", **labels: str) -> Json:
    return {"kind": kind, "labelSelector": {"matchLabels": labels}}


def offer(name: str, policies: Sequence[str], *targets: Json) -> Json:
    spec = {
        "targets": [{"name": f"t{at}", **each} for at, each in enumerate(targets)],
        "policies": list(policies),
        "period": "5s",
        "grace": "1m",
        "violationPolicy": "Ignore",
    }
    return new("ConstraintPolicyOffer", name, spec=spec)


def stateful_set(name: str, replicas: int, claims: Sequence[Json] = (), **options: Any) -> Json:
    """`claims` are its templates, and `options` those of `pod`."""
    template = pod(name, labels={"app": name}, **options)
    mounts = [
        {"name": each["metadata"]["name"], "mountPath": f"/{each['metadata']['name']}"}
        for each in claims
    ]
    template["spec"]["containers"][0]["volumeMounts"] = mounts
    metadata = {key: template["metadata"][key] for key in ("labels", "annotations")}
    spec = {
        "replicas": replicas,
        "serviceName": name,
        "podManagementPolicy": "Parallel",
        "selector": {"matchLabels": {"app": name}},
        "template": {"metadata": metadata, "spec": template["spec"]},
        "volumeClaimTemplates": [
            {"metadata": {"name": each["metadata"]["name"]}, "spec": each["spec"]}
            for each in claims
        ],
    }
    return new("StatefulSet", name, spec=spec)


def budget(app: str, **spec: Any) -> Json:
    selector = {"matchLabels": {"app": app}}
    return new("PodDisruptionBudget", app, spec={"selector": selector, **spec})
