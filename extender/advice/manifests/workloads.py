"""Applies a file to the simulation, and makes the pods and claims that its controllers would."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from extender.advice.manifests.objects import COMPANIONS, Contents
from extender.advice.simulation import Simulation
from extender.errors import CommandError
from extender.kube.fields import FieldError, Fields, Json
from extender.kube.selectors import read_selector
from extender.pods.cluster.claims import CLASS_ANNOTATION
from extender.pods.cluster.deferred import NoWorkLimit
from extender.pods.cluster.pod import Pod, read_pod

MOST_PODS = 10_000
CLAIM = "PersistentVolumeClaim"
_CLUSTER_WIDE = ("StorageClass", "PersistentVolume")
_DAEMONS_TOLERATE = [
    {"key": f"node.kubernetes.io/{name}", "operator": "Exists"}
    for name in ("unschedulable", "disk-pressure", "memory-pressure", "pid-pressure")
] + [
    {"key": f"node.kubernetes.io/{name}", "operator": "Exists", "effect": "NoExecute"}
    for name in ("not-ready", "unreachable")
]


@dataclass(frozen=True, slots=True)
class Planned:
    pod: Pod
    node: str
    """The only one that it may have, if so."""


@dataclass(frozen=True, slots=True)
class Workload:
    key: str
    """That of its first pod, for a StatefulSet."""
    pods: list[Planned]
    idle: bool
    """It has no replicas. Its one pod shows what a replica would meet."""


def apply(contents: Contents, simulation: Simulation) -> list[Workload]:
    """Raises CommandError."""
    workloads, room = [], MOST_PODS
    # As with kubectl, the last of the same name wins.
    last = {}
    for manifest in (*contents.companions, *contents.workloads):
        try:
            applier = _Applier(simulation, manifest.fields)
        except ValueError as error:
            raise CommandError(f"{manifest.place}: {error}") from error
        last[manifest.kind, applier.namespace, applier.name, applier.serial] = manifest, applier
    for manifest, applier in last.values():
        try:
            if manifest.kind in COMPANIONS:
                applier.add(manifest.kind, applier.name, manifest.fields)
            else:
                workloads.append(applier.workload(room))
                room -= len(workloads[-1].pods)
        except ValueError as error:
            raise CommandError(f"{manifest.place}: {error}") from error
    if not workloads:
        found = " ".join(
            ["the input has no Pod, and no workload with a pod template.", *contents.notes]
        )
        raise CommandError(found)
    return workloads


class _Applier:
    def __init__(self, simulation: Simulation, manifest: Fields) -> None:
        self._simulation = simulation
        self._context = simulation.context
        self._kind, self._spec = manifest.text("kind"), manifest.child("spec")
        metadata = manifest.child("metadata")
        self.namespace = metadata.text("namespace") or simulation.inspection.namespace
        self.name = (
            metadata.text("name") or metadata.text("generateName") or metadata.required_text("name")
        )
        self.serial = 0 if metadata.has("name") else id(manifest)
        if self._kind == "CronJob":
            self._spec = self._spec.child("jobTemplate").child("spec")
        holders = {"Pod": manifest, "PodTemplate": manifest.child("template")}
        self._template = holders.get(self._kind) or self._spec.child("template")

    def workload(self, room: int) -> Workload:
        if not self._template.child("spec"):
            raise FieldError(f"{self._kind} {self.name} has no pod spec")
        self._remove_running()
        if self._kind == "DaemonSet":
            places = self._daemon_nodes()
        else:
            places = [self._template.child("spec").text("nodeName")] * min(
                self._replicas(), room + 1
            )
        if len(places) > room:
            raise FieldError(f"with {self._kind} {self.name}, there are over {MOST_PODS:,} pods")
        names = self._names(len(places))
        pods = [
            Planned(self._pod(name), node)
            for node, name in zip(places or [""], names, strict=False)
        ]
        key = pods[0].pod.key if self._kind == "StatefulSet" else f"{self.namespace}/{self.name}"
        return Workload(key, pods, idle=not places)

    def add(self, kind: str, name: str, manifest: Fields, *, anew: bool = False) -> None:
        namespace = "" if kind in _CLUSTER_WIDE else self.namespace
        store, key = self._context.cache.stores[kind], f"{namespace}/{name}".lstrip("/")
        raw = self._named(manifest, name, namespace)
        if kind in (CLAIM, "PersistentVolume") and store.get(key) and not anew:
            return  # Applying the file would leave it bound as it is.
        if kind == CLAIM:
            raw |= {"spec": self._defaulted(manifest), "status": {}}
            self._simulation.claims.planned.add(key)
        elif kind == "PersistentVolume":
            spec = manifest.child("spec")
            capacity = _as_text(spec.child("capacity"))
            raw |= {"spec": {**spec.data, "capacity": capacity}, "status": {"phase": "Available"}}
        store.put(raw)
        if problem := store.unreadable.get(key):
            raise FieldError(f"{kind} {name}: {problem}")

    def _replicas(self) -> int:
        spec = self._spec
        if self._kind in ("Job", "CronJob"):
            count = spec.integer("parallelism") if spec.has("parallelism") else 1
            count = min(count, spec.integer("completions")) if spec.has("completions") else count
        else:
            count = spec.integer("replicas") if spec.has("replicas") else 1
        if count < 0:
            raise FieldError(f"{self._kind} {self.name} asks for {count} pods")
        return count

    def _names(self, count: int) -> Iterator[str]:
        if self._kind == "StatefulSet":
            first = self._spec.child("ordinals").integer("start")
            return (f"{self.name}-{number}" for number in itertools.count(first))
        numbered = (f"{self.name}-{number}" for number in itertools.count())
        names = itertools.chain([self.name] * (count <= 1), numbered)
        return (name for name in names if not self._context.pods.get(f"{self.namespace}/{name}"))

    def _remove_running(self) -> None:
        """A release that is installed already replaces its own pods, and does not add to them."""
        selector = self._spec.child("selector")
        if self._kind == "ReplicationController":
            selector = Fields({"matchLabels": selector.data})
        owner = "ReplicaSet" if self._kind == "Deployment" else self._kind
        selects, prefix = read_selector(selector), f"{self.namespace}/{self.name}"
        for pod in [each for each in self._context.pods if each.key.startswith(prefix)]:
            if self._kind == "Pod":
                own = pod.key == prefix and not self.serial
            else:
                named = pod.key.startswith(f"{prefix}-") and pod.owner_kind == owner
                own = named and bool(selector) and selects.matches(pod.labels)
            if own and not pod.uid.startswith("planned-"):
                self._simulation.delete(pod)

    def _daemon_nodes(self) -> list[str]:
        nodes, spec = self._simulation.model.nodes, self._read(self._raw_pod(self.name)).spec
        wanted = nodes.selected(spec, NoWorkLimit()) & nodes.tolerated(spec, NoWorkLimit())
        return sorted(nodes.index.names[at] for at in np.flatnonzero(wanted))

    def _raw_pod(self, name: str) -> Json:
        pod, spec = self._named(self._template, name, self.namespace), self._template.child("spec")
        pod |= {"spec": {**spec.data, "nodeName": ""}, "status": {}}
        if self._kind != "Pod":
            uid = f"planned-{self._kind}-{self.namespace}-{self.name}"
            pod["metadata"]["ownerReferences"] = [
                {"kind": self._kind, "uid": uid, "controller": True}
            ]
        if self._kind == "DaemonSet":
            own = (each.data for each in spec.children("tolerations"))
            pod["spec"]["tolerations"] = [*own, *_DAEMONS_TOLERATE]
        if self._kind == "StatefulSet":
            pod["metadata"]["labels"] = {
                **self._template.child("metadata").child("labels").data,
                "statefulset.kubernetes.io/pod-name": name,
                "apps.kubernetes.io/pod-index": name.rpartition("-")[2],
            }
        return pod

    def _pod(self, name: str) -> Pod:
        pod, listed = self._raw_pod(name), self._template.child("spec").children("volumes")
        volumes = {each.text("name"): each.data for each in listed}
        for claim in self._spec.children("volumeClaimTemplates") * (self._kind == "StatefulSet"):
            volume = claim.child("metadata").required_text("name")
            self.add(CLAIM, f"{volume}-{name}", claim)
            volumes[volume] = {"persistentVolumeClaim": {"claimName": f"{volume}-{name}"}}
        for each in listed:
            if claim := each.child("ephemeral").child("volumeClaimTemplate"):
                self.add(CLAIM, f"{name}-{each.text('name')}", claim, anew=True)
        pod["spec"]["volumes"] = list(volumes.values())
        self._simulation.assume(read := self._read(pod))
        return read

    def _read(self, raw: Json) -> Pod:
        try:
            pod = read_pod(Fields(raw))
            if pod.spec.problem:
                raise FieldError(pod.spec.problem)
        except ValueError as error:
            name = raw["metadata"]["name"]
            raise FieldError(f"{self._kind} {self.name}: pod {name}: {error}") from error
        return pod

    def _named(self, manifest: Fields, name: str, namespace: str) -> Json:
        """Without what the API server would set, in case the file was exported from one."""
        metadata = manifest.child("metadata").data
        kept = {key: metadata[key] for key in ("labels", "annotations") if key in metadata}
        identity = {"name": name, "namespace": namespace, "uid": f"planned-{namespace}/{name}"}
        return {**manifest.data, "metadata": kept | identity}

    def _defaulted(self, claim: Fields) -> Json:
        """Its spec, as the API server would store it."""
        spec = claim.child("spec")
        requests = _as_text(spec.child("resources").child("requests"))
        result = {**spec.data, "resources": {"requests": requests}}
        annotations = claim.child("metadata").child("annotations")
        if not spec.has("storageClassName") and not annotations.has(CLASS_ANNOTATION):
            classes = self._simulation.service.volumes.storage.classes.items()
            defaults = [(each.default_since, name) for name, each in classes if each.default_since]
            result["storageClassName"] = max(defaults, default=("", None))[1]
        return result


def _as_text(quantities: Fields) -> Json:
    return {k: str(v) if type(v) in (int, float) else v for k, v in quantities.data.items()}
