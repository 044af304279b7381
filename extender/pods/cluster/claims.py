"""What we read of a PersistentVolumeClaim."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from msgspec import Struct

from extender.engine.nodes import LONGEST_NAME
from extender.kube.fields import Fields
from extender.kube.quantity import parse_quantity
from extender.kube.selectors import Selector, read_selector
from extender.pods.cluster.interning import shared
from extender.pods.cluster.pod import controller_of

SELECTED_NODE = "volume.kubernetes.io/selected-node"
# Deprecated, but Kubernetes still lets it override spec.storageClassName.
CLASS_ANNOTATION = "volume.beta.kubernetes.io/storage-class"
SNAPSHOT_GROUP = "snapshot.storage.k8s.io"
SNAPSHOT_SOURCE = (SNAPSHOT_GROUP, "VolumeSnapshot")
CLONE_SOURCE = ("", "PersistentVolumeClaim")
_HELPER_PREFIX = "prime-"
"""With a claim's UID, names the claim that a volume populator has provisioned in its place."""


@dataclass(frozen=True, slots=True)
class DataSource:
    api_group: str
    kind: str
    key: str


class MatchCriteria(Struct, frozen=True):
    """What a claim and a PersistentVolume must agree on, besides class and size."""

    access_modes: frozenset[str] = frozenset()
    block: bool = False
    attributes_class: str = ""


class Claim(Struct, frozen=True):
    key: str
    uid: str
    storage_class: str
    declared_class: str | None
    """As its spec has it, where "" and none differ."""
    size: int
    phase: str
    volume_name: str
    selected_node: str
    source: DataSource | None
    owner_uid: str
    terminating: bool
    annotations: Mapping[str, str]
    """Those that a driver has asked for."""
    criteria: MatchCriteria | None
    """Read only while it has no volume, as is the selector."""
    selector: Selector | None
    helps: str
    """If a volume populator made it: the UID of the claim that is to get its volume."""
    exclusive: bool = False
    """It is ReadWriteOncePod."""

    @property
    def name(self) -> str:
        return self.key.partition("/")[2]

    @property
    def future_volume(self) -> str:
        """The name that its volume gets if one is provisioned for it."""
        return volume_for(self.uid)

    @property
    def populated(self) -> bool:
        """A volume populator fills it, and has a helper claim provisioned in its place."""
        source = self.source
        return source is not None and (source.api_group, source.kind) not in (
            SNAPSHOT_SOURCE,
            CLONE_SOURCE,
        )

    def source_of_kind(self, api_group: str, kind: str) -> str:
        """Its key, or nothing."""
        source = self.source
        return source.key if source and (source.api_group, source.kind) == (api_group, kind) else ""


def volume_for(claim_uid: str) -> str:
    return f"pvc-{claim_uid}"


def read_claim(claim: Fields, kept_annotations: Iterable[str] = ()) -> Claim:
    metadata, spec = claim.child("metadata"), claim.child("spec")
    annotations = metadata.child("annotations")
    namespace, name = metadata.text("namespace"), metadata.text("name")
    declared, volume_name = sys.intern(spec.text("storageClassName")), spec.text("volumeName")
    selects = not volume_name and spec.has("selector")
    return Claim(
        key=f"{namespace}/{name}",
        uid=metadata.required_text("uid"),
        storage_class=sys.intern(
            annotations.text(CLASS_ANNOTATION)[: LONGEST_NAME + 1] or declared
        ),
        declared_class=declared if spec.has("storageClassName") else None,
        size=parse_quantity(spec.child("resources").child("requests").text("storage") or "0"),
        phase=sys.intern(claim.child("status").text("phase") or "Pending"),
        volume_name=volume_name,
        selected_node=sys.intern(annotations.text(SELECTED_NODE)[: LONGEST_NAME + 1]),
        source=_read_source(spec.child("dataSourceRef") or spec.child("dataSource"), namespace),
        owner_uid=controller_of(metadata),
        terminating=metadata.has("deletionTimestamp"),
        annotations=shared(
            {k: annotations.text(k) for k in kept_annotations if annotations.has(k)}
        ),
        criteria=None if volume_name else read_criteria(spec),
        selector=read_selector(spec.child("selector")) if selects else None,
        helps=_helped(name, metadata.children("ownerReferences")),
        exclusive="ReadWriteOncePod" in spec.texts("accessModes"),
    )


def read_criteria(spec: Fields) -> MatchCriteria:
    return MatchCriteria(
        frozenset(map(sys.intern, spec.texts("accessModes"))),
        spec.text("volumeMode") == "Block",
        spec.text("volumeAttributesClassName"),
    )


def _helped(name: str, owners: list[Fields]) -> str:
    """A helper in another namespace can have no owner, and is named after its claim."""
    if name.startswith(_HELPER_PREFIX):
        return name.removeprefix(_HELPER_PREFIX)
    return next((o.text("uid") for o in owners if o.text("kind") == "PersistentVolumeClaim"), "")


def _read_source(source: Fields, namespace: str) -> DataSource | None:
    if not source:
        return None
    key = f"{source.text('namespace') or namespace}/{source.required_text('name')}"
    return DataSource(source.text("apiGroup"), source.text("kind"), key)
