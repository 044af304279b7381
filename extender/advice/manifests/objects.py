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
_BUILT_IN = ("", "apps", "batch", "policy", "autoscaling")


@dataclass(frozen=True, slots=True)
class Manifest:
    fields: Fields
    place: str

    @property
    def kind(self) -> str:
        return self.fields.text("kind")


@dataclass(slots=True)
class Contents:
    workloads: list[Manifest] = field(default_factory=list)
    companions: list[Manifest] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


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
                if kind in WORKLOADS and group in ("", WORKLOADS[kind]):
                    contents.workloads.append(Manifest(each, document.place))
                elif kind in COMPANIONS:
                    contents.companions.append(Manifest(each, document.place))
                elif group not in _BUILT_IN and not group.endswith(".k8s.io"):
                    unjudged[f"{kind} ({group})"] += 1
                else:
                    hint = suggestion(kind, [*WORKLOADS, *COMPANIONS], 0.88)
                    if hint or not (kind.isascii() and kind.isalnum()):
                        raise FieldError(f"there is no kind {kind}{hint}")
        except ValueError as error:
            raise CommandError(f"{document.place}: {error}") from error
    contents.companions.sort(key=lambda each: COMPANIONS.index(each.kind))
    if unjudged:
        listed = ", ".join(f"{count} {kind}" for kind, count in sorted(unjudged.items()))
        contents.notes.append(f"Not judged, though an operator may make pods for them: {listed}.")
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
