"""How a pod records the underlay paths that were allocated for it."""

import hashlib
import re

from extender.kube.fields import Json
from extender.pods.cluster.pod import ANNOTATION_PREFIX, Pod

TURNBUCKLE_PREFIX = "constraint.ciena.com/remove-underlay_"
# Turnbuckle's descheduler writes this one, and nothing of Turnbuckle's removes it.
DESCHEDULER_PREFIX = "constraint.ciena.io/remove-underlay_"
OUR_PREFIX = f"{ANNOTATION_PREFIX}underlay-"
"""For an id that cannot be in a finalizer: an annotation named like the finalizer has it."""

_FITS_A_FINALIZER = re.compile(r"[-\w.]{0,46}[A-Za-z0-9]", re.ASCII)


def finalizer_for(path_id: str) -> str:
    if _FITS_A_FINALIZER.fullmatch(path_id):
        return TURNBUCKLE_PREFIX + path_id
    return condition_for(path_id)


def condition_for(path_id: str) -> str:
    """The type of the condition that says whether the path was allocated for the pod."""
    return OUR_PREFIX + hashlib.sha256(path_id.encode()).hexdigest()[:32]


def recorded_paths(pod: Pod) -> dict[str, str]:
    """Path ids by finalizer. The id is empty if its annotation has been removed or changed."""
    paths = {}
    for finalizer in pod.finalizers:
        if finalizer.startswith((TURNBUCKLE_PREFIX, DESCHEDULER_PREFIX)):
            paths[finalizer] = finalizer.partition("_")[2]
        elif finalizer.startswith(OUR_PREFIX):
            path_id = pod.annotations.get(finalizer, "")
            paths[finalizer] = path_id if condition_for(path_id) == finalizer else ""
    return paths


# Strategic merge patches touch only the finalizers that they name, so no other writer is undone.


def recording_patch(pod: Pod, path_id: str) -> Json:
    finalizer = finalizer_for(path_id)
    annotations = {finalizer: path_id} if finalizer.startswith(OUR_PREFIX) else {}
    return {"metadata": {"uid": pod.uid, "finalizers": [finalizer], "annotations": annotations}}


def proof_patch(pod: Pod, path_id: str, reason: str, *, allocated: bool) -> Json:
    """For the pod's status. The message has the id, since the finalizer can be removed."""
    condition = {
        "type": condition_for(path_id),
        "status": str(allocated),
        "reason": reason,
        "message": path_id,
    }
    return {"metadata": {"uid": pod.uid}, "status": {"conditions": [condition]}}


def erasing_patch(pod: Pod, finalizer: str) -> Json:
    return {
        "metadata": {
            "uid": pod.uid,
            "$deleteFromPrimitiveList/finalizers": [finalizer],
            "annotations": {finalizer: None} if finalizer.startswith(OUR_PREFIX) else {},
        }
    }
