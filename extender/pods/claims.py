"""What we read of a PersistentVolumeClaim."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from extender.engine.nodes import LONGEST_NAME
from extender.kube.fields import Fields
from extender.kube.quantity import parse_quantity
from extender.pods.sharing import shared

SELECTED_NODE = "volume.kubernetes.io/selected-node"
# Deprecated, but Kubernetes still lets it override spec.storageClassName.
CLASS_ANNOTATION = "volume.beta.kubernetes.io/storage-class"


@dataclass(frozen=True, slots=True)
class DataSource:
    api_group: str
    kind: str
    key: str


@dataclass(frozen=True, slots=True)
class Claim:
    key: str
    uid: str
    storage_class: str
    size: int
    phase: str
    volume_name: str
    selected_node: str
    source: DataSource | None
    owner_uid: str
    terminating: bool
    annotations: Mapping[str, str]
    """Those that a driver has asked for."""

    @property
    def name(self) -> str:
        return self.key.partition("/")[2]

    @property
    def future_volume(self) -> str:
        """The name that its volume gets if one is provisioned for it."""
        return f"pvc-{self.uid}"

    def source_of_kind(self, api_group: str, kind: str) -> str:
        """Its key, or nothing."""
        source = self.source
        return source.key if source and (source.api_group, source.kind) == (api_group, kind) else ""


def read_claim(claim: Fields, kept_annotations: Iterable[str] = ()) -> Claim:
    metadata, spec = claim.child("metadata"), claim.child("spec")
    annotations = metadata.child("annotations")
    namespace = metadata.text("namespace")
    owners = metadata.children("ownerReferences")
    return Claim(
        key=f"{namespace}/{metadata.text('name')}",
        uid=metadata.required_text("uid"),
        storage_class=sys.intern(
            annotations.text(CLASS_ANNOTATION)[: LONGEST_NAME + 1] or spec.text("storageClassName")
        ),
        size=parse_quantity(spec.child("resources").child("requests").text("storage") or "0"),
        phase=sys.intern(claim.child("status").text("phase") or "Pending"),
        volume_name=spec.text("volumeName"),
        selected_node=sys.intern(annotations.text(SELECTED_NODE)[: LONGEST_NAME + 1]),
        source=_read_source(spec.child("dataSourceRef") or spec.child("dataSource"), namespace),
        owner_uid=next((owner.text("uid") for owner in owners if owner.flag("controller")), ""),
        terminating=metadata.has("deletionTimestamp"),
        annotations=shared(
            {k: annotations.text(k) for k in kept_annotations if annotations.has(k)}
        ),
    )


def _read_source(source: Fields, namespace: str) -> DataSource | None:
    if not source:
        return None
    key = f"{source.text('namespace') or namespace}/{source.required_text('name')}"
    return DataSource(source.text("apiGroup"), source.text("kind"), key)
