"""The instances of a CloudNativePG `Cluster`, as the operator's documentation describes them."""

import itertools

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

_PASSED_ON = ("schedulerName", "priorityClassName", "topologySpreadConstraints")
_RESTART_PODS = (*_PASSED_ON, "resources", "affinity", "imageName", "imageCatalogRef", "env")
_RESTRICTED = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "runAsNonRoot": True,
    "seccompProfile": {"type": "RuntimeDefault"},
}


async def cluster(source: Source) -> Blueprint:
    """Instances join one after another, and are restarted one at a time."""
    spec, name = source.spec, source.name
    labels = {"cnpg.io/cluster": name, "cnpg.io/podRole": "instance"}
    own = [p for p in source.existing_pods(f"{name}-") if labels.items() <= p.labels.items()]
    volumes = {"pgdata": ("", _claim(spec.child("storage"), "storage"))}
    if spec.has("walStorage"):
        volumes["pg-wal"] = "-wal", _claim(spec.child("walStorage"), "walStorage")
    for each in spec.children("tablespaces"):
        volume = "tbs-" + each.required_text("name").lower().replace("_", "-").replace("$", "-")
        volumes[volume] = f"-{volume}", _claim(each.child("storage"), "a tablespace's storage")

    def member(pod: str) -> Member:
        claims = {key: (pod + suffix, raw) for key, (suffix, raw) in volumes.items()}
        return Member(pod, {"cnpg.io/instanceName": pod}, claims)

    # An instance keeps its serial for as long as it has its claim, and no serial is used twice.
    serials = {
        int(serial)
        for key in (*(p.key for p in own), *(c.key for c in source.simulation.context.claims))
        if (serial := key.removeprefix(source.key(f"{name}-"))).isdecimal()
    }
    latest = max([source.stored.live.child("status").integer("latestGeneratedNode"), *serials])
    numbers = itertools.chain(sorted(serials), itertools.count(latest + 1))
    members = [member(f"{name}-{next(numbers)}") for _ in range(source.count(spec, "instances"))]
    before = source.stored.live.child("spec")
    changed = any(before.data.get(key) != spec.data.get(key) for key in _RESTART_PODS)
    outdated = {each.key for each in own if changed}
    rollout, kept = of_named_members(source, members, own, outdated, ordered=True)
    if spec.children("plugins"):
        source.server.cannot_judge(f"the plugins of Cluster {name} may add containers to its pods")
    affinity = spec.child("affinity")
    container = {
        "name": "postgres",
        "image": spec.text("imageName") or "postgres",
        "resources": spec.child("resources").data,
        "securityContext": _RESTRICTED,
    }
    pod_spec = {key: spec.data.get(key) for key in _PASSED_ON} | {
        "containers": [container],
        "nodeSelector": affinity.child("nodeSelector").data,
        "tolerations": affinity.data.get("tolerations"),
        "affinity": _affinity(affinity, labels),
    }
    template = pod_template(spec.child("inheritedMetadata"), labels, pod_spec)
    sample = member(f"{name}-{latest + 1}")
    return Blueprint(template, members, sample, rollout, kept, grows_claims=True)


def _claim(storage: Fields, what: str) -> Fields:
    spec = {"accessModes": ["ReadWriteOnce"], **storage.child("pvcTemplate").data}
    if storage.has("storageClass"):
        spec["storageClassName"] = storage.text("storageClass")
    if storage.has("size"):
        spec["resources"] = {"requests": {"storage": storage.data["size"]}}
    if "resources" not in spec:
        raise FieldError(f"{what} has no size")
    return Fields({"spec": spec}, what)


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
