"""Sorts a file's documents into workloads, the objects that they depend on, and the rest."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from extender.engine.spelling import suggestion
from extender.errors import CommandError
from extender.kube.fields import FieldError, Fields
from extender.kube.kubectl_yaml import Document

WORKLOADS = {
    **dict.fromkeys(("Pod", "PodTemplate", "ReplicationController"), ""),
    **dict.fromkeys(("Deployment", "ReplicaSet", "StatefulSet", "DaemonSet"), "apps"),
    **dict.fromkeys(("Job", "CronJob"), "batch"),
}
"""Each with its API group."""
COMPANIONS = (
    "StorageClass",
    "PersistentVolume",
    "PersistentVolumeClaim",
    "ConstraintPolicy",
    "ConstraintPolicyOffer",
)
"""A pod's verdict can depend on these. A class comes first, as it may be the claims' default."""
POSTGRES_CLUSTER = ("postgresql.cnpg.io", "Cluster")
KAFKA = ("kafka.strimzi.io", "Kafka")
KAFKA_NODE_POOL = ("kafka.strimzi.io", "KafkaNodePool")
_BUILT_IN = {
    *("", "apps", "batch", "policy", "autoscaling", "extensions"),
    *(f"{name}.k8s.io" for name in ("storage", "networking", "scheduling", "node", "resource")),
    *(f"{name}.k8s.io" for name in ("apiextensions", "apiregistration", "admissionregistration")),
    *(f"{name}.k8s.io" for name in ("rbac.authorization", "flowcontrol.apiserver", "discovery")),
    *(f"{name}.k8s.io" for name in ("coordination", "certificates", "events")),
}
_MAKE_NO_PODS = {
    "monitoring.coreos.com": ("ServiceMonitor", "PodMonitor", "PrometheusRule", "Probe"),
    "cert-manager.io": ("Certificate", "Issuer", "ClusterIssuer"),
    "external-secrets.io": ("ExternalSecret", "SecretStore", "ClusterSecretStore"),
    "bitnami.com": ("SealedSecret",),
    "gateway.networking.k8s.io": (
        "HTTPRoute",
        "GRPCRoute",
        "TCPRoute",
        "TLSRoute",
        "ReferenceGrant",
    ),
    "snapshot.storage.k8s.io": ("VolumeSnapshot", "VolumeSnapshotClass", "VolumeSnapshotContent"),
    "kafka.strimzi.io": ("Kafka", "KafkaTopic", "KafkaUser", "KafkaConnector"),
    "postgresql.cnpg.io": ("Backup", "ScheduledBackup", "Database", "ImageCatalog"),
}
"""Custom resources that are known not to. A Kafka's pods are judged with its node pools."""


def is_built_in(group: str) -> bool:
    return group in _BUILT_IN


@dataclass(frozen=True, slots=True)
class Manifest:
    fields: Fields
    place: str

    @property
    def kind(self) -> str:
        return self.fields.text("kind")

    @property
    def group_kind(self) -> tuple[str, str]:
        return self.fields.text("apiVersion").rpartition("/")[0], self.kind


@dataclass(slots=True)
class Contents:
    workloads: list[Manifest] = field(default_factory=list)
    companions: list[Manifest] = field(default_factory=list)
    others: list[Manifest] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unjudged: list[str] = field(default_factory=list)


def contents_of(documents: Iterable[Document]) -> Contents:
    """Raises CommandError."""
    contents, unjudged = Contents(), Counter[str]()
    for document in documents:
        if _is_chatter(document.value):
            contents.notes.append(f"Skipped {document.place}: it is no Kubernetes object.")
            continue
        try:
            for each in _flattened(Fields(document.value, "a document")):
                kind, version = each.text("kind"), each.text("apiVersion")
                group = version.rpartition("/")[0]
                manifest, built_in = Manifest(each, document.place), is_built_in(group)
                operated = (group, kind) in (POSTGRES_CLUSTER, KAFKA_NODE_POOL)
                if operated or (kind in WORKLOADS and built_in):
                    contents.workloads.append(manifest)
                elif kind in COMPANIONS:
                    contents.companions.append(manifest)
                elif not built_in:
                    contents.others.append(manifest)
                    if kind not in _MAKE_NO_PODS.get(group, ()):
                        unjudged[f"{kind} ({group})"] += 1
                else:
                    contents.others.append(manifest)
                    hint = suggestion(kind, [*WORKLOADS, *COMPANIONS], 0.88)
                    if hint or not (kind.isascii() and kind.isalnum()):
                        raise FieldError(f"there is no kind {kind}{hint}")
        except ValueError as error:
            raise CommandError(f"{document.place}: {error}") from error
    contents.companions.sort(key=lambda each: COMPANIONS.index(each.kind))
    if unjudged:
        listed = ", ".join(f"{count} {kind}" for kind, count in sorted(unjudged.items()))
        contents.unjudged.append(f"an operator may make pods for {listed}")
    return contents


def _is_chatter(value: object) -> bool:
    """Such as what Helm prints before and after a release."""
    if isinstance(value, dict):
        return value.keys().isdisjoint(("kind", "apiVersion", "metadata", "spec", "items"))
    return isinstance(value, str)


def _flattened(document: Fields) -> Iterator[Fields]:
    kind = document.required_text("kind")
    if not kind.endswith("List") or "items" not in document.data:
        yield Fields(document.data, kind)
        return
    for item in document.children("items"):
        implied = {"kind": kind.removesuffix("List")}
        if kind != "List":
            implied["apiVersion"] = document.text("apiVersion")
        yield from _flattened(Fields(implied | item.data, f"an item of {kind}"))
