"""ResourceQuotas. A dry run charges nothing, so a release's objects are added up here."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from extender.kube.fields import Fields, Json
from extender.kube.quantity import format_bytes, parse_quantity
from extender.pods.cluster.affinity import PREFERRED, REQUIRED
from extender.pods.cluster.claims import CLASS_ANNOTATION
from extender.pods.cluster.node_filters import format_cpu
from extender.pods.cluster.resources import Amounts, read_amounts, read_requests

_CONTAINERS = ("initContainers", "containers")
_MUST_BE_SET = {
    f"{prefix}{name}": (side, name)
    for prefix, side in (("", "requests"), ("requests.", "requests"), ("limits.", "limits"))
    for name in ("cpu", "memory")
}
"""A quota on one of these refuses a pod with a container that does not set it."""


@dataclass(frozen=True, slots=True)
class Usage:
    """What one object counts for, by the names that quotas use."""

    amounts: Amounts = field(default_factory=dict)
    scopes: Mapping[str, str] = field(default_factory=dict)
    """The quota scopes that it is in, each with its value if the scope has values."""
    unset: frozenset[str] = frozenset()


@dataclass(frozen=True, slots=True)
class Quota:
    name: str
    hard: Amounts
    used: Counter[str]
    scopes: list[Fields]

    def covers(self, usage: Usage) -> bool:
        def matches(scope: Fields) -> bool:
            value, operator = usage.scopes.get(scope.text("scopeName")), scope.text("operator")
            if operator in ("In", "NotIn"):
                return (value in scope.texts("values")) == (operator == "In")
            return (value is None) == (operator == "DoesNotExist")

        return all(map(matches, self.scopes)) and (not self.scopes or bool(usage.scopes))


def read_quota(quota: Fields, live: Fields, existing: Iterable[Usage]) -> Quota:
    """What the live quota's status does not report is added up from the existing objects."""
    spec = quota.child("spec")
    scopes = [Fields({"scopeName": name, "operator": "Exists"}) for name in spec.texts("scopes")]
    scopes += spec.child("scopeSelector").children("matchExpressions")
    name = quota.child("metadata").text("name")
    read = Quota(name, _amounts(spec.child("hard")), Counter(), scopes)
    for usage in filter(read.covers, existing):
        read.used.update(usage.amounts)
    for resource, amount in _amounts(live.child("status").child("used")).items():
        read.used[resource] = amount
    return read


class Quotas:
    def __init__(self) -> None:
        self.by_namespace: dict[str, list[Quota]] = {}
        self.of_pods: dict[str, Usage] = {}
        """What each existing pod gives back when it is deleted."""

    def copy(self) -> "Quotas":
        copy = Quotas()
        copy.of_pods = dict(self.of_pods)
        for namespace, quotas in self.by_namespace.items():
            copy.by_namespace[namespace] = [replace(q, used=q.used.copy()) for q in quotas]
        return copy

    def charge(self, namespace: str, usage: Usage) -> str:
        """Returns why it is refused, and then charges nothing."""
        quotas = [each for each in self.by_namespace.get(namespace, ()) if each.covers(usage)]
        for quota in quotas:
            if unset := sorted(usage.unset & quota.hard.keys()):
                return f"ResourceQuota {quota.name} needs every container to set {unset[0]}"
            for name, hard in sorted(quota.hard.items()):
                wanted, left = usage.amounts.get(name, 0), max(hard - quota.used[name], 0)
                if wanted > left:
                    return (
                        f"ResourceQuota {quota.name} has {_in_words(name, left)} of {name} left, "
                        f"and it needs {_in_words(name, wanted)}"
                    )
        for quota in quotas:
            quota.used.update(usage.amounts)
        return ""

    def release_pod(self, key: str) -> None:
        if usage := self.of_pods.pop(key, None):
            for quota in self.by_namespace.get(key.partition("/")[0], ()):
                if quota.covers(usage):
                    quota.used.subtract(usage.amounts)


def pod_totals(spec: Fields, status: Fields) -> tuple[Amounts, Amounts]:
    """The pod's requests, and its limits."""

    def only_limits(holder: Fields) -> Json:
        return holder.data | {
            "resources": {"limits": holder.child("resources").child("limits").data}
        }

    limited = only_limits(spec) | {k: list(map(only_limits, spec.children(k))) for k in _CONTAINERS}
    return read_requests(spec, status)[0], read_requests(Fields(limited), Fields({}))[0]


def pod_usage(pod: Fields) -> Usage:
    spec, status = pod.child("spec"), pod.child("status")
    if status.text("phase") in ("Succeeded", "Failed"):
        return Usage({"count/pods": 1})
    requests, limits = pod_totals(spec, status)
    amounts = {"count/pods": 1, **requests}
    amounts |= {f"requests.{name}": amount for name, amount in requests.items()}
    amounts |= {f"limits.{name}": amount for name, amount in limits.items()}
    best_effort = not any(each.get(n) for each in (requests, limits) for n in ("cpu", "memory"))
    scopes = {
        "BestEffort" if best_effort else "NotBestEffort": "",
        "Terminating" if spec.has("activeDeadlineSeconds") else "NotTerminating": "",
    }
    if priority_class := spec.text("priorityClassName"):
        scopes["PriorityClass"] = priority_class
    if _looks_across_namespaces(spec.child("affinity")):
        scopes["CrossNamespacePodAffinity"] = ""
    resources = [each.child("resources") for kind in _CONTAINERS for each in spec.children(kind)]
    unset = (
        quota
        for quota, (side, name) in _MUST_BE_SET.items()
        if not all(
            each.child(side).has(name) or each.child("limits").has(name) for each in resources
        )
    )
    return Usage(amounts, scopes, frozenset(() if spec.child("resources") else unset))


def claim_usage(claim: Fields, *, grown_from: int | None = None) -> Usage:
    spec = claim.child("spec")
    size = read_amounts(spec.child("resources").child("requests"))["storage"]
    count = int(grown_from is None)
    amounts = {"persistentvolumeclaims": count, "requests.storage": size - (grown_from or 0)}
    annotations = claim.child("metadata").child("annotations")
    if name := annotations.text(CLASS_ANNOTATION) or spec.text("storageClassName"):
        amounts |= {f"{name}.storageclass.storage.k8s.io/{k}": v for k, v in amounts.items()}
    attributes = spec.text("volumeAttributesClassName")
    scopes = {"VolumeAttributesClass": attributes} if attributes else {}
    return Usage({**amounts, "count/persistentvolumeclaims": count}, scopes)


def object_usage(resource: str) -> Usage:
    return Usage({resource: 1, f"count/{resource}": 1})


def _looks_across_namespaces(affinity: Fields) -> bool:
    terms = []
    for kind in map(affinity.child, ("podAffinity", "podAntiAffinity")):
        terms += kind.children(REQUIRED)
        terms += [each.child("podAffinityTerm") for each in kind.children(PREFERRED)]
    return any(term.texts("namespaces") or term.has("namespaceSelector") for term in terms)


def _is_cpu(name: str) -> bool:
    return name in ("cpu", "requests.cpu", "limits.cpu")


def _amounts(amounts: Fields) -> dict[str, int]:
    return {k: parse_quantity(str(v), 1000 if _is_cpu(k) else 1) for k, v in amounts.data.items()}


def _in_words(name: str, amount: int) -> str:
    if _is_cpu(name):
        return format_cpu(amount)
    in_bytes = name.endswith(("memory", "storage")) or "hugepages-" in name
    return format_bytes(amount) if in_bytes and amount else str(amount)
