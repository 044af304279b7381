"""Minimal definitions of the custom kinds: names and a status subresource, but no schema."""

from collections.abc import Iterable, Sequence

from extender.sandbox.api import (
    API_VERSIONS,
    NAMESPACED,
    STATUS_AT_CREATION,
    Api,
    Json,
    Rejected,
    plural,
)
from extender.sandbox.process import until

CUSTOM_KINDS = [
    kind
    for kind, version in API_VERSIONS.items()
    if version.startswith(("hwameistor.io/", "snapshot.storage.k8s.io/", "constraint.ciena.com/"))
    or kind == "LVMNode"
]


def definition(kind: str) -> Json:
    group, version = API_VERSIONS[kind].split("/")
    schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    return {
        "apiVersion": API_VERSIONS["CustomResourceDefinition"],
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{plural(kind)}.{group}",
            # Required of any CRD in a k8s.io group.
            "annotations": {"api-approved.kubernetes.io": "unapproved, a sandbox stand-in"},
        },
        "spec": {
            "group": group,
            "scope": "Namespaced" if kind in NAMESPACED else "Cluster",
            "names": {"kind": kind, "plural": plural(kind)},
            "versions": [
                {
                    "name": version,
                    "served": True,
                    "storage": True,
                    "subresources": {} if kind in STATUS_AT_CREATION else {"status": {}},
                    "schema": {"openAPIV3Schema": schema},
                }
            ],
        },
    }


async def install(
    api: Api, definitions: Iterable[Json] | None = None, kinds: Sequence[str] = CUSTOM_KINDS
) -> None:
    """Install these definitions, or our own, and wait until every kind is served."""
    await api.create(*(definitions or map(definition, kinds)))

    async def served() -> bool:
        try:
            for kind in kinds:
                await api.items(kind)
        except Rejected:
            return False
        return True

    await until(served, "the custom kinds to be served")
