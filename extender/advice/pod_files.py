"""The pods in a file of manifests, as they would be once it is applied."""

from collections.abc import Iterator
from typing import Any

from extender.errors import CommandError
from extender.kube.fields import FieldError, Fields, Json
from extender.pods.pod import Pod, read_pod
from extender.pods.service import PodService
from extender.yaml_files import documents_in, read_file

MAX_MEBIBYTES = 8
_TEMPLATED = (
    "Deployment",
    "ReplicaSet",
    "ReplicationController",
    "StatefulSet",
    "DaemonSet",
    "Job",
)
# Objects that a pod's verdict can depend on, and whether each has a namespace.
_COMPANIONS = {
    "PersistentVolumeClaim": True,
    "ConstraintPolicy": True,
    "ConstraintPolicyOffer": True,
    "StorageClass": False,
}


def pods_in(path: str, namespace: str, service: PodService) -> list[Pod]:
    """Also adds the file's claims, classes, policies and offers to the service's caches."""
    what = "standard input" if path == "-" else path
    documents = documents_in(read_file(path, what, MAX_MEBIBYTES), what)
    pods = []
    try:
        objects = [
            each for document in documents for each in _flattened(Fields(document, "a document"))
        ]
        # Classes first, since one may be the default for the claims.
        for each in sorted(objects, key=lambda each: each.text("kind") != "StorageClass"):
            pods += _Reader(service, each.child("metadata").text("namespace") or namespace).read(
                each
            )
    except ValueError as error:
        raise CommandError(f"{what}: {error}") from error
    if not pods:
        raise CommandError(f"{what} has no Pod, and no workload with a pod template")
    return pods


def _flattened(document: Fields) -> Iterator[Fields]:
    kind = document.required_text("kind")
    if not kind.endswith("List"):
        yield Fields(document.data, kind)
        return
    for item in document.children("items"):
        yield from _flattened(
            Fields({"kind": kind.removesuffix("List"), **item.data}, f"an item of {kind}")
        )


class _Reader:
    def __init__(self, service: PodService, namespace: str) -> None:
        self._service = service
        self._namespace = namespace

    def read(self, manifest: Fields) -> list[Pod]:
        kind, spec = manifest.text("kind"), manifest.child("spec")
        if kind not in (*_COMPANIONS, *_TEMPLATED, "Pod", "PodTemplate", "CronJob"):
            return []
        metadata = manifest.child("metadata")
        name = (
            metadata.text("name") or metadata.text("generateName") or metadata.required_text("name")
        )
        if kind in _COMPANIONS:
            self._add(kind, name, manifest)
            return []
        if kind == "CronJob":
            spec = spec.child("jobTemplate").child("spec")
        template = {"Pod": manifest, "PodTemplate": manifest.child("template")}.get(
            kind
        ) or spec.child("template")
        if not template.child("spec"):
            raise FieldError(f"{kind} {name} has no pod spec")
        volumes = {
            each.text("name"): each.data for each in template.child("spec").children("volumes")
        }
        if kind == "StatefulSet":
            name = f"{name}-{spec.child('ordinals').integer('start')}"
            for claim in spec.children("volumeClaimTemplates"):
                volume = claim.child("metadata").required_text("name")
                self._add("PersistentVolumeClaim", f"{volume}-{name}", claim)
                volumes[volume] = {"persistentVolumeClaim": {"claimName": f"{volume}-{name}"}}
        for each in template.child("spec").children("volumes"):
            if claim := each.child("ephemeral").child("volumeClaimTemplate"):
                self._add("PersistentVolumeClaim", f"{name}-{each.text('name')}", claim)
        pod = self._named(template, name, self._namespace)
        pod["spec"] = {**pod["spec"], "volumes": list(volumes.values())}
        return [read_pod(Fields(pod, f"{kind} {name}: the pod"))]

    def _named(self, manifest: Fields, name: str, namespace: str) -> Json:
        identity = {"name": name, "namespace": namespace, "uid": f"planned-{namespace}-{name}"}
        return {**manifest.data, "metadata": {**manifest.child("metadata").data, **identity}}

    def _add(self, kind: str, name: str, manifest: Fields) -> None:
        namespace = self._namespace if _COMPANIONS[kind] else ""
        store, key = self._service.context.cache.stores[kind], f"{namespace}/{name}".lstrip("/")
        raw = self._named(manifest, name, namespace)
        if kind == "PersistentVolumeClaim":
            if store.get(key):  # Applying the file would leave it bound as it is.
                return
            raw["spec"] = self._defaulted(manifest.child("spec"))
        store.put(raw)
        if problem := store.unreadable.get(key):
            raise FieldError(f"{kind} {name}: {problem}")

    def _defaulted(self, spec: Fields) -> Json:
        """As the API server would store it."""
        size: Any = spec.child("resources").child("requests").data.get("storage")
        result = dict(spec.data)
        if type(size) in (int, float):
            result["resources"] = {"requests": {"storage": str(size)}}
        if not spec.has("storageClassName"):
            classes = self._service.volumes.storage.classes.items()
            defaults = [(each.default_since, name) for name, each in classes if each.default_since]
            result["storageClassName"] = max(defaults, default=("", ""))[1]
        return result
