"""Whether the installed service account may do what the extender and its scheduler do."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Sequence

from extender.advice.doctor import configuration
from extender.advice.inspection import Inspection
from extender.advice.installations import APPLY, Installation
from extender.kube.client import KubeClient
from extender.kube.resources import LEASES
from extender.pods.findings import Finding, Level, unchecked
from extender.pods.service import TO_NOMINATE

Permission = tuple[str, str, str]
"""A verb, an API group and a resource."""

_FOR_STEERING = {"get persistentvolumeclaims", "patch persistentvolumeclaims"}
_SAMPLES = (
    "kube-scheduler samples nodes, so a pod that few of them can take is placed late: "
    "grant that, or set percentageOfNodesToScore: 100"
)
# Some from each of the two built-in roles. The extender needs none of these.
_OF_THE_SCHEDULER = [
    ("watch", "apps", "replicasets"),
    ("watch", "policy", "poddisruptionbudgets"),
    ("watch", "storage.k8s.io", "csinodes"),
    ("watch", "", "namespaces"),
    ("update", "", "persistentvolumeclaims"),
]


class _Subject:
    def __init__(self, client: KubeClient, installation: Installation | None) -> None:
        self._client = client
        self.name, self._review = "these credentials", "selfsubjectaccessreviews"
        self._spec = {}
        if installation:
            namespace = installation.namespace
            self.name = f"system:serviceaccount:{namespace}:{installation.service_account}"
            groups = ["authenticated", "serviceaccounts", f"serviceaccounts:{namespace}"]
            self._spec = {"user": self.name, "groups": [f"system:{each}" for each in groups]}
            self._review = "subjectaccessreviews"

    async def lacks(self, permissions: Iterable[Permission], key: str = "") -> list[str]:
        """Throughout the cluster, or on the one object."""
        namespace, _, name = key.rpartition("/")

        async def denied(verb: str, group: str, resource: str) -> str:
            plural, _, subresource = resource.partition("/")
            asked = {"verb": verb, "group": group, "resource": plural, "subresource": subresource}
            asked |= {"namespace": namespace, "name": name}
            review = await self._client.create(
                f"/apis/authorization.k8s.io/v1/{self._review}",
                {"spec": {**self._spec, "resourceAttributes": asked}},
            )
            return "" if review["status"]["allowed"] else f"{verb} {resource} {key}".strip()

        return [*filter(None, await asyncio.gather(*(denied(*p) for p in sorted(permissions))))]


async def check(inspection: Inspection, scheduler_config: str | None) -> AsyncIterator[Finding]:
    if not inspection.installations:
        yield unchecked("no installation was found, so only these credentials were checked")
    subjects: Sequence[Installation | None] = inspection.in_use or [None]
    for installation in subjects:
        sampling = configuration.samples(installation, scheduler_config)
        async for finding in _check_one(inspection, installation, sampling=sampling):
            yield finding


async def _check_one(
    inspection: Inspection, installation: Installation | None, *, sampling: bool
) -> AsyncIterator[Finding]:
    subject, service = _Subject(inspection.client, installation), inspection.service
    fix = installation.reinstall() if installation else APPLY
    # Someone who cannot see the installation is not likely to be running it.
    level: Level = "unchecked" if inspection.hidden else "failure"
    missing = await subject.lacks(service.permissions())
    if installation:
        verbs = ["list", "watch"]
        if installation.image:
            missing += await subject.lacks(_OF_THE_SCHEDULER)
            verbs += ["get", "update"]
        if lease := installation.serving.lease:
            missing += await subject.lacks([(v, LEASES.group, LEASES.plural) for v in verbs], lease)
    if missing:
        message = f"{subject.name} may not {', '.join(missing)}"
        if not _FOR_STEERING.isdisjoint(missing):
            message += ". No claim's replicas can be steered to their nodes, so its pod waits"
        yield Finding(message, fix, level)
    by_loss = defaultdict(list)
    for permission, loss in service.optional_permissions().items():
        by_loss[loss].append(permission)
    for loss, permissions in sorted(by_loss.items()):
        if missing := await subject.lacks(permissions):
            message = f"{subject.name} may not {', '.join(missing)}, so {loss}"
            if sampling and TO_NOMINATE in permissions:
                yield Finding(f"{message}. {_SAMPLES}", fix, level)
            else:
                yield Finding(message, fix, "warning")
