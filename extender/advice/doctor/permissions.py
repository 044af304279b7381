"""Whether the installed service account may do what the extender and its scheduler do."""

from collections.abc import AsyncIterator, Iterable, Sequence

from extender.advice.inspection import Inspection
from extender.advice.installations import APPLY, Installation
from extender.kube.access import Permission, denied
from extender.kube.client import KubeClient
from extender.kube.resources import LEASES
from extender.pods.framework.findings import Finding, Level, unchecked

_FOR_STEERING = {"get persistentvolumeclaims", "patch persistentvolumeclaims"}
# Some from each of the two built-in roles. The extender needs none of these.
_OF_THE_SCHEDULER = [
    Permission("watch", "apps", "replicasets"),
    Permission("watch", "policy", "poddisruptionbudgets"),
    Permission("watch", "storage.k8s.io", "csinodes"),
    Permission("watch", "", "namespaces"),
    Permission("update", "", "persistentvolumeclaims"),
]


class _Subject:
    def __init__(self, client: KubeClient, installation: Installation | None) -> None:
        self._client = client
        self.name = "these credentials"
        self._spec = {}
        if installation:
            namespace = installation.namespace
            self.name = f"system:serviceaccount:{namespace}:{installation.service_account}"
            groups = ["authenticated", "serviceaccounts", f"serviceaccounts:{namespace}"]
            self._spec = {"user": self.name, "groups": [f"system:{each}" for each in groups]}

    async def lacks(self, permissions: Iterable[Permission]) -> list[str]:
        return [str(each) for each in await denied(self._client, permissions, self._spec)]


async def check(inspection: Inspection) -> AsyncIterator[Finding]:
    if not inspection.installations:
        yield unchecked("no installation was found, so only these credentials were checked")
    subjects: Sequence[Installation | None] = inspection.in_use or [None]
    for installation in subjects:
        async for finding in _check_one(inspection, installation):
            yield finding


async def _check_one(
    inspection: Inspection, installation: Installation | None
) -> AsyncIterator[Finding]:
    subject, service = _Subject(inspection.client, installation), inspection.service
    fix = installation.reinstall() if installation else APPLY
    # Someone who cannot see the installation is not likely to be running it.
    level: Level = "unchecked" if inspection.hidden else "failure"
    needed = service.permissions()
    if installation:
        # Each installation has its own Lease.
        needed = {each for each in needed if each.resource != LEASES.plural}
        verbs = list(LEASES.verbs)
        if installation.image:
            needed.update(_OF_THE_SCHEDULER)
            verbs += ["get", "update"]
        if lease := installation.serving.lease:
            needed.update(Permission(verb, LEASES.group, LEASES.plural, lease) for verb in verbs)
    if missing := await subject.lacks(needed):
        message = f"{subject.name} may not {', '.join(missing)}"
        if not _FOR_STEERING.isdisjoint(missing):
            message += ". No claim's replicas can be steered to their nodes, so its pod waits"
        yield Finding(message, fix, level)
