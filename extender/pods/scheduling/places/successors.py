"""Asks a stopped pod's controller whether it is going to make another."""

from http import HTTPStatus

from extender.kube.client import ApiError, KubeClient
from extender.kube.fields import Fields
from extender.kube.resources import Resource
from extender.pods.cluster.pod import Pod

CONTROLLERS = {
    kind: Resource(kind, api_version, f"{kind.lower()}s", verbs=("get",))
    for kind, api_version in (
        ("StatefulSet", "apps/v1"),
        ("ReplicaSet", "apps/v1"),
        ("DaemonSet", "apps/v1"),
        ("ReplicationController", "v1"),
        ("Job", "batch/v1"),
    )
}
"""By kind. An operator's own kinds cannot be read, so their successors are always expected."""
READ_TIMEOUT = 2.0

_DESIRED_REPLICAS = "deployment.kubernetes.io/desired-replicas"
_JOB_ENDS = ("Complete", "Failed", "SuccessCriteriaMet", "FailureTarget", "Suspended")


async def successor_is_coming(client: KubeClient, stopped: Pod, running: int) -> bool:
    """`running` counts the other pods that use its volume. Raises ApiError and ValueError."""
    resource = CONTROLLERS.get(stopped.owner_kind)
    if not resource or stopped.owner_ref.api_version != resource.api_version:
        return not running
    try:
        path = resource.path(f"{stopped.namespace}/{stopped.owner_ref.name}")
        controller = Fields(await client.get(path, timeout=READ_TIMEOUT))
    except ApiError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            return False
        raise
    metadata, spec = controller.child("metadata"), controller.child("spec")
    if metadata.has("deletionTimestamp"):
        return False
    if resource.kind == "StatefulSet":
        first = spec.child("ordinals").integer("start")
        return first <= int(stopped.key.rpartition("-")[2]) < first + spec.integer("replicas")
    if resource.kind == "Job":
        conditions = controller.child("status").children("conditions")
        return not any(
            c.text("type") in _JOB_ENDS and c.text("status") == "True" for c in conditions
        )
    if resource.kind == "DaemonSet":
        return not running
    # A Deployment that recreates its pods scales the old ReplicaSet to 0, and notes its own count.
    desired = metadata.child("annotations").text(_DESIRED_REPLICAS)
    return running < (int(desired) if desired else spec.integer("replicas"))
