"""The writes that get kube-scheduler to try a pod again."""

from datetime import UTC, datetime
from http import HTTPStatus

from extender.kube.client import ApiError, KubeClient
from extender.kube.fields import Fields, Json
from extender.kube.resources import PODS
from extender.pods.cluster.pod import WAKE_ANNOTATION, Pod

NO_NODE = "waking.scheduling.extender"
NOMINATION = "/status/nominatedNodeName"


async def annotate(client: KubeClient, pod: Pod) -> Json:
    """Enough for a pod that filter refused. Returns the pod as it now is. Raises ApiError."""
    now = datetime.now(UTC).isoformat()
    # With the UID, the patch fails on a new pod of the same name.
    patch = {"metadata": {"uid": pod.uid, "annotations": {WAKE_ANNOTATION: now}}}
    return await client.merge_patch(PODS.path(pod.key), patch)


async def end_a_nomination(client: KubeClient, pod: Pod, current: Fields) -> None:
    """For a pod that kube-scheduler's own filters kept off every node. Raises ApiError.

    It then ignores the annotation, but takes the end of a nomination for room that was freed.
    The nomination names no real node, so it keeps nothing from other pods.
    The annotation is ignored from 1.32. This works on 1.33.4 and 1.34, but not on 1.32.
    """
    nominated = current.child("status").text("nominatedNodeName")
    if nominated not in ("", NO_NODE) or current.child("spec").text("nodeName"):
        return
    path = f"{PODS.path(pod.key)}/status"
    unchanged = {"resourceVersion": current.child("metadata").text("resourceVersion")}
    still_ours = {"op": "test", "path": NOMINATION, "value": NO_NODE}
    try:
        patch = {"metadata": unchanged, "status": {"nominatedNodeName": NO_NODE}}
        await client.merge_patch(path, patch)
        await client.json_patch(path, [still_ours, {"op": "remove", "path": NOMINATION}])
    except ApiError as error:
        if error.status != HTTPStatus.UNPROCESSABLE_ENTITY:  # kube-scheduler has changed it.
            raise
