"""The instances of a CloudNativePG `Cluster`, as the operator's documentation describes them."""

import itertools
import re
from collections.abc import Iterator, Sequence

from extender.advice.release.blueprint import (
    Blueprint,
    Member,
    Source,
    of_named_members,
    pod_template,
)
from extender.kube.fields import FieldError, Fields, Json
from extender.pods.cluster.affinity import PREFERRED, REQUIRED
from extender.pods.cluster.node_infos import HOSTNAME
from extender.pods.cluster.pod import Pod

_PASSED_ON = ("schedulerName", "priorityClassName", "topologySpreadConstraints")
_RESTART_PODS = (
    *("schedulerName", "topologySpreadConstraints", "resources", "affinity", "env", "envFrom"),
    *("imageName", "imageCatalogRef", "securityContext", "podSecurityContext"),
    "ephemeralVolumeSource",
)
"""A new priorityClassName is not among them: it reaches only the pods that are made later."""
_RESTRICTED = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "runAsNonRoot": True,
    "seccompProfile": {"type": "RuntimeDefault"},
}


async def cluster(source: Source) -> Blueprint:
    """Instances join one after another, and are restarted one at a time."""
    spec, name, before = source.spec, source.name, source.stored.live.child("spec")
    annotations = source.stored.fields.child("metadata").child("annotations")
    labels = {"cnpg.io/cluster": name, "cnpg.io/podRole": "instance"}
    own = [p for p in source.existing_pods(f"{name}-") if labels.items() <= p.labels.items()]
    volumes = _volumes(spec)

    def member(serial: int) -> Member:
        pod = f"{name}-{serial}"
        claims = {key: (pod + suffix, raw) for key, (suffix, raw) in volumes.items()}
        return Member(pod, {"cnpg.io/instanceName": pod}, claims)

    hibernates = annotations.text("cnpg.io/hibernation") == "on"
    count, serials = 0 if hibernates else source.count(spec, "instances"), _serials(source, own)
    members = [member(serial) for serial in sorted(itertools.islice(serials, count))]
    changed = any(before.data.get(key) != spec.data.get(key) for key in _RESTART_PODS)
    changed |= bool(before) and _volumes(before).keys() != volumes.keys()
    outdated = {each.key for each in own if changed}
    rollout, kept = of_named_members(source, members, own, outdated, ordered=True)
    if spec.children("plugins"):
        source.server.cannot_judge(f"the plugins of Cluster {name} may add containers to its pods")
    if annotations.has("cnpg.io/podPatch"):
        source.server.cannot_judge(f"what cnpg.io/podPatch does to the pods of Cluster {name}")
    if spec.child("bootstrap").child("recovery").has("volumeSnapshots") and not before:
        source.server.cannot_judge(f"where the snapshots of Cluster {name} can be restored")
    grows = spec.child("storage").data.get("resizeInUseVolumes") is not False
    template = _template(spec, name, labels)
    return Blueprint(template, members, member(next(serials)), rollout, kept, grows_claims=grows)


def _serials(source: Source, own: Sequence[Pod]) -> Iterator[int]:
    """The instances that exist, in the order in which a scale-down spares them, and then new ones.

    An instance exists for as long as it has its claim. An operator that reports its latest serial
    counts on from there, and a newer one fills the gaps.
    """
    status, prefix = source.stored.live.child("status"), f"{source.name}-"
    keys = (each.key for each in (*own, *source.simulation.context.claims))
    used = {int(n) for key in keys if (n := key.removeprefix(source.key(prefix))).isdecimal()}
    yield from sorted(used, key=lambda n: (f"{prefix}{n}" != status.text("currentPrimary"), n))
    yield from (
        n for n in itertools.count(status.integer("latestGeneratedNode") + 1) if n not in used
    )


def _template(spec: Fields, name: str, labels: dict[str, str]) -> Fields:
    affinity, scratch = spec.child("affinity"), spec.child("ephemeralVolumeSource")
    container = {
        "name": "postgres",
        "image": spec.text("imageName") or "postgres",
        "resources": spec.child("resources").data,
        "securityContext": _RESTRICTED | spec.child("securityContext").data,
    }
    pod_spec = {key: spec.data.get(key) for key in _PASSED_ON} | {
        "containers": [container],
        "securityContext": spec.child("podSecurityContext").data,
        "volumes": [{"name": "scratch-data", "ephemeral": scratch.data}] if scratch else [],
        "nodeSelector": affinity.child("nodeSelector").data,
        "tolerations": affinity.data.get("tolerations"),
        "affinity": _affinity(affinity, labels),
    }
    recommended = {
        "app.kubernetes.io/name": "postgresql",
        "app.kubernetes.io/instance": name,
        "app.kubernetes.io/component": "database",
        "app.kubernetes.io/managed-by": "cloudnative-pg",
    }
    inherited = spec.child("inheritedMetadata")
    return pod_template(inherited, recommended | inherited.text_map("labels") | labels, pod_spec)


def _volumes(spec: Fields) -> dict[str, tuple[str, Fields]]:
    """By volume: what its claim's name has after the instance's, and the claim."""
    inherited = spec.child("inheritedMetadata")
    volumes = {"pgdata": ("", _claim(spec.child("storage"), inherited, "storage"))}
    if spec.has("walStorage"):
        volumes["pg-wal"] = "-wal", _claim(spec.child("walStorage"), inherited, "walStorage")
    for each in spec.children("tablespaces"):
        name = re.sub("[_$]", "-", re.sub("^_", "1", each.required_text("name"))).lower()
        claim = _claim(each.child("storage"), inherited, "a tablespace's storage")
        volumes[f"tbs-{name}"] = f"-tbs-{name}", claim
    return volumes


def _claim(storage: Fields, metadata: Fields, what: str) -> Fields:
    spec = {"accessModes": ["ReadWriteOnce"], **storage.child("pvcTemplate").data}
    if storage.has("storageClass"):
        spec["storageClassName"] = storage.text("storageClass")
    if storage.data.get("size"):
        spec["resources"] = {"requests": {"storage": storage.data["size"]}}
    if not Fields(spec).child("resources").child("requests").has("storage"):
        raise FieldError(f"{what} has no size")
    return Fields({"metadata": metadata.data, "spec": spec}, what)


def _affinity(given: Fields, labels: dict[str, str]) -> Json:
    apart = dict(given.child("additionalPodAntiAffinity").data)
    if given.data.get("enablePodAntiAffinity") is not False:
        key = given.text("topologyKey") or HOSTNAME
        term: Json = {"labelSelector": {"matchLabels": labels}, "topologyKey": key}
        kind = REQUIRED if given.text("podAntiAffinityType") == "required" else PREFERRED
        entry = term if kind == REQUIRED else {"weight": 100, "podAffinityTerm": term}
        apart[kind] = [entry, *(each.data for each in Fields(apart).children(kind))]
    parts = {
        "nodeAffinity": given.child("nodeAffinity").data,
        "podAffinity": given.child("additionalPodAffinity").data,
        "podAntiAffinity": apart,
    }
    return {key: value for key, value in parts.items() if value}
