"""What becomes of the pods and claims that a controller creates, on their way into the cluster."""

from collections.abc import Mapping, Sequence

from extender.advice.release import limit_ranges
from extender.advice.release.dry_run import DryRun, Stored
from extender.advice.release.quotas import Quotas, claim_usage, object_usage, pod_usage, read_quota
from extender.advice.simulation import Simulation
from extender.kube.fields import Fields, Json
from extender.pods.cluster.claims import CLASS_ANNOTATION

CLAIM = "PersistentVolumeClaim"
Objects = Mapping[tuple[str, str, str], Stored]
"""By kind, namespace and name."""


class Admission:
    """A dry run sees the cluster as it is, so what the release brings is applied here."""

    def __init__(self, server: DryRun, simulation: Simulation, brought: Objects) -> None:
        self._server = server
        self._classes = simulation.service.volumes.storage.classes
        self._brought = brought
        self._ranges: dict[str, list[Fields]] = {}
        self.quotas = Quotas()

    async def enter(self, namespace: str) -> None:
        """Read its LimitRanges and quotas. Call it before anything else for the namespace."""
        if namespace in self._ranges:
            return
        ranges = await self._after_release("LimitRange", "limitranges", namespace)
        self._ranges[namespace] = [each.fields for each in ranges]
        if not (quotas := await self._after_release("ResourceQuota", "resourcequotas", namespace)):
            return
        pods = {
            f"{namespace}/{each.child('metadata').text('name')}": pod_usage(each)
            for each in await self._server.items("/api/v1", namespace, "pods")
        }
        claims = await self._server.items("/api/v1", namespace, "persistentvolumeclaims")
        existing = [*pods.values(), *map(claim_usage, claims)]
        self.quotas.of_pods |= pods
        self.quotas.by_namespace[namespace] = [
            read_quota(q.fields, q.live, existing) for q in quotas
        ]

    def charge(self, stored: Stored, namespace: str) -> str:
        """For an object of the release itself. Returns why a quota refuses it."""
        if stored.counted_as == "persistentvolumeclaims":
            before = claim_usage(stored.live).amounts["requests.storage"] if stored.live else None
            return self.quotas.charge(namespace, claim_usage(stored.fields, grown_from=before))
        if stored.counted_as in ("", "pods"):
            return ""
        changes_quota = any(key[:2] == ("ResourceQuota", namespace) for key in self._brought)
        if stored.over_quota and not changes_quota:
            return stored.over_quota
        return "" if stored.live else self.quotas.charge(namespace, object_usage(stored.counted_as))

    async def pod(self, pod: Json, namespace: str) -> Fields:
        """Raises Refused."""
        ranges, spec = self._ranges[namespace], Fields(pod).child("spec")
        brings_range = any(key[:2] == ("LimitRange", namespace) for key in self._brought)
        sent = dict(limit_ranges.with_defaults(spec, ranges) if brings_range else spec.data)
        later: Json = {}
        if self._new("ServiceAccount", namespace, spec.text("serviceAccountName")):
            sent |= {"serviceAccountName": None, "serviceAccount": None}
        if priority := self._new("PriorityClass", "", spec.text("priorityClassName")):
            later |= {"priorityClassName": sent.pop("priorityClassName")}
            later |= {"priority": priority.integer("value")}
        if runtime := self._new("RuntimeClass", "", spec.text("runtimeClassName")):
            del sent["runtimeClassName"]
            scheduling = runtime.child("scheduling")
            tolerations = (*spec.children("tolerations"), *scheduling.children("tolerations"))
            sent["tolerations"] = [each.data for each in tolerations]
            sent["nodeSelector"] = spec.text_map("nodeSelector") | scheduling.text_map(
                "nodeSelector"
            )
            later["overhead"] = runtime.child("overhead").child("podFixed").data
        stored = await self._server.apply(Fields(pod | {"spec": sent}), namespace, anew=True)
        if stored.over_quota:
            self._server.cannot_judge(
                f"a quota in {namespace} has no room for a dry run of a pod, "
                "so what admission adds to the pods was not seen"
            )
        admitted = Fields(limit_ranges.with_defaults(stored.fields.child("spec"), ranges) | later)
        limit_ranges.check_pod(admitted, ranges)
        return Fields(stored.fields.data | {"spec": admitted.data})

    async def claim(self, template: Fields, name: str, namespace: str) -> Fields:
        """Raises Refused."""
        metadata = template.child("metadata").data
        kept = {key: metadata[key] for key in ("labels", "annotations") if key in metadata}
        claim = {"apiVersion": "v1", "kind": CLAIM, "metadata": kept | {"name": name}}
        claim["spec"] = template.child("spec").data
        stored = await self._server.apply(Fields(claim), namespace, anew=True)
        return self.completed_claim(stored.fields, template, namespace)

    def completed_claim(self, stored: Fields, written: Fields, namespace: str) -> Fields:
        """With the default class that the cluster will have. Raises Refused."""
        spec = stored.child("spec")
        limit_ranges.check_claim(spec, self._ranges[namespace])
        sizes = {k: str(v) for k, v in spec.child("resources").child("requests").data.items()}
        result = spec.data | {"resources": {"requests": sizes}}
        named = written.child("spec").has("storageClassName")
        named |= written.child("metadata").child("annotations").has(CLASS_ANNOTATION)
        brings_class = any(kind == "StorageClass" for kind, _, _ in self._brought)
        if not named and (brings_class or not spec.has("storageClassName")):
            result["storageClassName"] = self._default_class()
        return Fields(stored.data | {"spec": result})

    def _default_class(self) -> str | None:
        """As the API server chooses: the newest, and of those the first by name."""
        defaults = {name: c.default_since for name, c in self._classes.items() if c.default_since}
        return max(sorted(defaults), key=defaults.__getitem__, default=None)

    def _new(self, kind: str, namespace: str, name: str) -> Fields | None:
        stored = self._brought.get((kind, namespace, name))
        return stored.fields if stored and not stored.live else None

    async def _after_release(self, kind: str, plural: str, namespace: str) -> Sequence[Stored]:
        found = await self._server.items("/api/v1", namespace, plural)
        by_name = {each.child("metadata").text("name"): Stored(each, each) for each in found}
        by_name |= {key[2]: s for key, s in self._brought.items() if key[:2] == (kind, namespace)}
        return list(by_name.values())
