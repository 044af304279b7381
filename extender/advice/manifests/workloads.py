"""Applies a release to the simulation, and makes the pods and claims that its controllers would."""

import asyncio
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from extender.advice.manifests.objects import (
    KAFKA,
    KAFKA_NODE_POOL,
    POSTGRES_CLUSTER,
    Contents,
    Manifest,
    is_built_in,
)
from extender.advice.release import cloudnative_pg, controllers, strimzi
from extender.advice.release.admission import CLAIM, Admission
from extender.advice.release.blueprint import Blueprint, Member, Source
from extender.advice.release.devices import count_devices
from extender.advice.release.dry_run import DryRun, Refused, Stored
from extender.advice.release.quotas import Quotas, Usage, claim_usage, pod_usage
from extender.advice.release.rollouts import Rollout
from extender.advice.release.storage import ClaimProblem, ReleaseStorage
from extender.advice.simulation import Simulation
from extender.errors import CommandError
from extender.kube.fields import FieldError, Fields, Json
from extender.pods.cluster.claims import Claim
from extender.pods.cluster.pod import Pod, read_pod

_CLUSTER_WIDE = ("StorageClass", "PersistentVolume", "PriorityClass", "RuntimeClass", "Namespace")
_CONTROLLERS = {
    "Pod": controllers.pod,
    "PodTemplate": controllers.pod,
    "ReplicationController": controllers.replica_set,
    "ReplicaSet": controllers.replica_set,
    "Deployment": controllers.deployment,
    "StatefulSet": controllers.stateful_set,
    "DaemonSet": controllers.daemon_set,
    "Job": controllers.job,
    "CronJob": controllers.job,
}


@dataclass(frozen=True, slots=True)
class Controller:
    """What the pods of one workload share."""

    name: str
    rollout: Rollout
    quotas: Quotas
    storage: ReleaseStorage


@dataclass(frozen=True, slots=True)
class Planned:
    pod: Pod
    controller: Controller
    node: str = ""
    """The only one that it may have, if so."""
    skips_scheduler: bool = False
    """It has a nodeName."""
    runs: bool = False
    """It is on its node already, and the release leaves it alone."""
    refusal: str = ""
    """Why the API server would not create it, quotas aside."""
    usages: Sequence[Usage] = ()
    """What its new claims and then the pod itself count for in quotas."""


@dataclass(frozen=True, slots=True)
class Workload:
    key: str
    """That of its first pod, for a StatefulSet."""
    pods: list[Planned]
    idle: bool
    """It has no replicas. Its one pod shows what a replica would meet."""


@dataclass(frozen=True, slots=True)
class Release:
    workloads: list[Workload]
    claims: list[ClaimProblem] = field(default_factory=list)
    unjudged: list[str] = field(default_factory=list)
    """What could keep the release from running, and could not be judged."""


async def apply(contents: Contents, simulation: Simulation) -> Release:
    """Raises CommandError, as for an object that the API server refuses."""
    has_claims = any(each.kind == CLAIM for each in contents.companions)
    kafkas = any(each.group_kind == KAFKA for each in contents.others)
    if not (contents.workloads or contents.unjudged or has_claims or kafkas):
        nothing = "the input has no Pod, and no workload with a pod template."
        raise CommandError(" ".join([nothing, *contents.notes]))
    return await _Applier(contents, simulation).apply()


@contextlib.contextmanager
def _blaming(manifest: Manifest) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise CommandError(f"{manifest.place}: {error}") from error


class _Applier:
    def __init__(self, contents: Contents, simulation: Simulation) -> None:
        self._contents, self._simulation = contents, simulation
        self._claims = simulation.context.claims
        self._manifests: dict[tuple[str, str, str], Manifest] = {}
        for at, each in enumerate((*contents.others, *contents.companions, *contents.workloads)):
            with _blaming(each):
                metadata = each.fields.child("metadata")
                namespace = metadata.text("namespace") or simulation.inspection.namespace
                generated = (
                    metadata.text("generateName") and f"{metadata.text('generateName')}/{at}"
                )
                name = metadata.text("name") or generated or metadata.required_text("name")
            # As with kubectl, the last of the same name wins.
            built_in = is_built_in(each.group_kind[0])
            kind = each.kind if built_in else "/".join(each.group_kind)
            self._manifests[kind, "" if each.kind in _CLUSTER_WIDE else namespace, name] = each
        namespaces = {name for kind, _, name in self._manifests if kind == "Namespace"}
        crds = any(each.kind == "CustomResourceDefinition" for each in contents.others)
        self._server = DryRun(simulation.inspection.client, namespaces, brings_crds=crds)
        self._stored: dict[tuple[str, str, str], Stored] = {}
        self._admission = Admission(self._server, simulation, self._stored)
        self._storage = ReleaseStorage(simulation, self._server)
        self._names_taken: set[str] = set()

    async def apply(self) -> Release:
        self._simulation.inspection.progress.text = "trying the release on the API server"
        await self._dry_run()
        workloads = []
        of_workloads, of_companions = (
            set(map(id, each)) for each in (self._contents.workloads, self._contents.companions)
        )
        for key, manifest in self._manifests.items():
            (_, namespace, name), stored = key, self._stored[key]
            with _blaming(manifest):
                if stored.counted_as or id(manifest) in of_workloads or manifest.kind == CLAIM:
                    await self._admission.enter(namespace)
                if id(manifest) in of_companions:
                    stored = self._add_companion(manifest, stored, namespace, name)
                if why := self._admission.charge(stored, namespace):
                    raise Refused(f"the API server refuses it: {why}")
                if id(manifest) in of_workloads:
                    workloads.append(await self._workload(manifest, stored, namespace, name))
                elif manifest.group_kind == KAFKA:
                    self._check_kafka(stored.fields, namespace, name)
                elif manifest.kind == "Namespace":
                    labels = stored.fields.child("metadata").text_map("labels")
                    known = self._simulation.model.namespaces
                    known.labels = {**(known.labels or {}), name: labels}
        pods = [each.pod for w in workloads for each in w.pods if not each.runs]
        requested = {name for pod in pods for name in pod.spec.requests}
        await count_devices(requested, self._simulation, self._server)
        unjudged = [*self._contents.unjudged, *self._server.unjudged]
        return Release(workloads, self._storage.problems, unjudged)

    async def _dry_run(self) -> None:
        async def tried(namespace: str, name: str, manifest: Manifest) -> Stored:
            with _blaming(manifest):
                exists = self._simulation.context.pods.get(f"{namespace}/{name}")
                if manifest.kind == "Pod" and not exists:  # It is tried like a controller's pods.
                    manifest.fields.required_text("apiVersion")
                    return Stored(manifest.fields, Fields({}))
                # Helm deletes a hook's last object before it creates the next.
                hook = manifest.fields.child("metadata").child("annotations").has("helm.sh/hook")
                return await self._server.apply(manifest.fields, namespace, anew=hook)

        calls = (tried(key[1], key[2], each) for key, each in self._manifests.items())
        results = await asyncio.gather(*calls, return_exceptions=True)
        for key, result in zip(self._manifests, results, strict=True):
            if isinstance(result, BaseException):
                raise result
            self._stored[key] = result

    def _add_companion(self, given: Manifest, stored: Stored, namespace: str, name: str) -> Stored:
        fields = stored.fields
        if given.kind == CLAIM:
            if existing := self._claims.get(f"{namespace}/{name}"):
                self._storage.grow(existing, claim_usage(fields).amounts["requests.storage"])
                return stored
            fields = self._admission.completed_claim(fields, given.fields, namespace)
        self._storage.put(given.kind, namespace, name, fields)
        return Stored(fields, stored.live, stored.counted_as, stored.over_quota)

    def _check_kafka(self, kafka: Fields, namespace: str, name: str) -> None:
        if parts := strimzi.side_workloads(kafka):
            self._server.cannot_judge(f"the pods of the {', '.join(parts)} of Kafka {name}")
        pools = (
            each.fields
            for key, each in self._manifests.items()
            if key[:2] == ("/".join(KAFKA_NODE_POOL), namespace)
        )
        if name not in map(strimzi.kafka_of, pools):
            self._server.cannot_judge(f"the brokers of Kafka {name}: its node pools are not given")

    async def _workload(
        self, given: Manifest, stored: Stored, namespace: str, name: str
    ) -> Workload:
        name = name.partition("/")[0]
        source = Source(stored, name, namespace, self._simulation, self._server, self._names_taken)
        if given.group_kind == POSTGRES_CLUSTER:
            blueprint = await cloudnative_pg.cluster(source)
        elif given.group_kind == KAFKA_NODE_POOL:
            kafkas = {
                f"{key[1]}/{key[2]}": (each.fields, each.live)
                for key, each in self._stored.items()
                if key[0] == "/".join(KAFKA)
            }
            blueprint = await strimzi.node_pool(source, kafkas)
        else:
            blueprint = await _CONTROLLERS[given.kind](source)
        members = blueprint.members or [blueprint.sample]
        self._names_taken.update(source.key(each.name) for each in members)
        if blueprint.grows_claims:
            await self._grow_claims(source, members)
        try:
            pods = await self._pods(source, blueprint, members)
        except FieldError as error:
            raise FieldError(f"{given.kind} {name}: {error}") from error
        key = pods[0].pod.key if given.kind == "StatefulSet" else source.key(name)
        return Workload(key, pods, idle=not blueprint.members)

    async def _pods(
        self, source: Source, blueprint: Blueprint, members: Sequence[Member]
    ) -> list[Planned]:
        """One pod and its claims are tried on the API server, and the others are made like it."""
        controller = Controller(
            f"{source.kind} {source.name}", blueprint.rollout, self._admission.quotas, self._storage
        )
        new = [each for each in members if source.key(each.name) not in blueprint.kept]
        planned = {
            key: Planned(pod, controller, pod.node, runs=True)
            for key, pod in blueprint.kept.items()
        }
        if new:
            admitted, refusal = await self._admitted_pod(source, blueprint.template, new[0])
            templates: dict[str, tuple[Fields, str]] = {}
            usage, pinned = pod_usage(admitted), admitted.child("spec").text("nodeName")
            for member in new:
                usages, refused = await self._new_claims(source, admitted, member, templates)
                pod = _read(source, admitted, member)
                if not self._simulation.context.pods.get(pod.key):
                    self._simulation.assume(pod)
                planned[pod.key] = Planned(
                    pod,
                    controller,
                    member.node or pinned,
                    skips_scheduler=bool(pinned),
                    refusal=refused or refusal,
                    usages=[*usages, usage],
                )
            if blueprint.members:
                self._check_unknowns(controller.name, pod, scheduled=not pinned)
        return [planned[source.key(each.name)] for each in members]

    async def _admitted_pod(
        self, source: Source, template: Fields, member: Member
    ) -> tuple[Fields, str]:
        """The pod as it would be stored, or else as it was written and why it is refused."""
        given, spec = template.child("metadata"), template.child("spec")
        metadata = {
            "name": member.name.rstrip("-."),
            "labels": given.child("labels").data | dict(member.labels),
            "annotations": given.child("annotations").data,
        }
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata}
        if source.kind == "Pod":
            pod = template.data | {"metadata": given.data | metadata}
        pod["spec"] = spec.data | {"volumes": _volumes(spec, member)}
        try:
            return await self._admission.pod(pod, source.namespace), ""
        except Refused as error:
            if source.kind == "Pod":
                raise
            return Fields(pod), str(error)

    async def _new_claims(
        self, source: Source, pod: Fields, member: Member, admitted: dict[str, tuple[Fields, str]]
    ) -> tuple[list[Usage], str]:
        """Adds those that the member lacks. `admitted` remembers each volume's dry run."""
        wanted = {k: v for k, v in member.claims.items() if not self._claims.get(source.key(v[0]))}
        replaced = set()
        for volume in pod.child("spec").children("volumes"):
            if template := volume.child("ephemeral").child("volumeClaimTemplate"):
                name = f"{member.name}-{volume.text('name')}"
                wanted[volume.text("name")] = name, template
                if self._claims.get(source.key(name)):
                    replaced.add(name)
        usages, refusal = [], ""
        for key, (name, template) in wanted.items():
            if key not in admitted:
                try:
                    admitted[key] = (
                        await self._admission.claim(template, name, source.namespace),
                        "",
                    )
                except Refused as error:
                    admitted[key] = template, f"its claim for {key}: {error}"
            claim, refused = admitted[key]
            refusal = refusal or refused
            self._storage.put(CLAIM, source.namespace, name, claim)
            usages += [] if name in replaced else [claim_usage(claim)]
        return usages, refusal

    async def _grow_claims(self, source: Source, members: Sequence[Member]) -> None:
        for name, template in (claim for each in members for claim in each.claims.values()):
            size = claim_usage(template).amounts["requests.storage"]
            if (claim := self._claims.get(source.key(name))) and size > claim.size:
                if why := await self._refusal_to_grow(claim, size, source.namespace):
                    self._storage.cannot_grow(claim, size, why)
                else:
                    self._storage.grow(claim, size)

    async def _refusal_to_grow(self, claim: Claim, size: int, namespace: str) -> str:
        spec = {"resources": {"requests": {"storage": str(size)}}}
        patch = {"apiVersion": "v1", "kind": CLAIM, "metadata": {"name": claim.name}, "spec": spec}
        try:
            stored = await self._server.apply(Fields(patch), namespace)
        except Refused as error:
            return str(error)
        return stored.over_quota or self._admission.charge(stored, namespace)

    def _check_unknowns(self, workload: str, pod: Pod, *, scheduled: bool) -> None:
        known = {"", "default-scheduler", *self._simulation.context.options.scheduler_names}
        if scheduled and pod.scheduler not in known:
            self._server.cannot_judge(f"{workload} asks for the scheduler {pod.scheduler}")
        if pod.spec.has_devices:
            self._server.cannot_judge(f"the resourceClaims of {workload}")


def _volumes(spec: Fields, member: Member) -> list[Json]:
    volumes = {each.text("name"): each.data for each in spec.children("volumes")}
    for name, (claim, _) in member.claims.items():
        volumes[name] = {"name": name, "persistentVolumeClaim": {"claimName": claim}}
    return list(volumes.values())


def _read(source: Source, admitted: Fields, member: Member) -> Pod:
    given, spec = admitted.child("metadata"), admitted.child("spec")
    metadata: Json = {
        "name": member.name,
        "namespace": source.namespace,
        "uid": f"planned-{source.key(member.name)}",
        "labels": given.child("labels").data | dict(member.labels),
        "annotations": given.child("annotations").data,
    }
    if source.kind != "Pod":
        uid = (
            source.stored.live.child("metadata").text("uid") if source.kind != "Deployment" else ""
        )
        kind = "ReplicaSet" if source.kind == "Deployment" else source.kind
        owner = {"kind": kind, "uid": uid or f"planned-{kind}-{source.key(source.name)}"}
        metadata["ownerReferences"] = [owner | {"controller": True}]
    changes: Json = {"nodeName": "", "volumes": _volumes(spec, member)}
    if spec.text("nodeName"):
        changes |= _as_the_kubelet_admits(spec)
    try:
        pod = read_pod(Fields({"metadata": metadata, "spec": spec.data | changes}))
        if pod.spec.problem:
            raise FieldError(pod.spec.problem)
    except ValueError as error:
        raise FieldError(f"pod {member.name}: {error}") from error
    return pod


def _as_the_kubelet_admits(spec: Fields) -> Mapping[str, object]:
    """It heeds neither a cordon, nor NoSchedule taints, nor where other pods are."""
    own = (each.data for each in spec.children("tolerations"))
    return {
        "tolerations": [*own, {"operator": "Exists", "effect": "NoSchedule"}],
        "affinity": {"nodeAffinity": spec.child("affinity").child("nodeAffinity").data},
        "topologySpreadConstraints": [],
    }
