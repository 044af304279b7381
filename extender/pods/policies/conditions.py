"""How a pod records since when it violates an offer, so that the offer's grace outlasts restarts.

It is one condition for each such offer, in the pod's status. A tenant cannot write that, and the
pod's replacement does not inherit it.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from http import HTTPStatus

from extender.kube.client import ApiError, KubeClient
from extender.kube.fields import Fields, Json
from extender.kube.resources import PODS
from extender.pods.cluster.pod import ANNOTATION_PREFIX, Pod
from extender.pods.policies.compliance import Finding

PREFIX = f"{ANNOTATION_PREFIX}violation-"
VIOLATED, MITIGATED = "PolicyViolated", "Mitigated"
"""The reasons."""


@dataclass(frozen=True, slots=True)
class History:
    """In Unix time, or 0 if it has not happened."""

    since: float = 0
    mitigated: float = 0


def _type_of(origin: str) -> str:
    return PREFIX + hashlib.sha256(origin.encode()).hexdigest()[:16]


def timestamp(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def history_of(manifest: Fields, origin: str) -> History:
    for each in manifest.child("status").children("conditions"):
        if each.text("type") == _type_of(origin):
            return History(each.moment("lastTransitionTime"), each.moment("lastProbeTime"))
    return History()


def changes_for(pod: Pod, findings: Sequence[Finding], now: float) -> list[Json]:
    """What would bring its conditions up to date. One stays while its offer cannot be judged."""
    curable = [each for each in findings if each.constraint.enforcement.cures]
    standing = {_type_of(each.constraint.origin) for each in curable}
    changes: list[Json] = [
        {"type": kind, "$patch": "delete"}
        for kind in pod.conditions
        if kind.startswith(PREFIX) and kind not in standing
    ]
    for origin in sorted({each.constraint.origin for each in curable if each.violated}):
        if _type_of(origin) not in pod.conditions:
            condition = {"type": _type_of(origin), "status": "True", "reason": VIOLATED}
            message = f"A rule of {origin} does not hold."
            changes.append(condition | {"message": message, "lastTransitionTime": timestamp(now)})
    return changes


def mitigated(origin: str, history: History) -> Json:
    times = {"lastTransitionTime": history.since, "lastProbeTime": history.mitigated}
    condition = {"type": _type_of(origin), "status": "True", "reason": MITIGATED}
    return condition | {name: timestamp(moment) for name, moment in times.items()}


def has_gone(error: ApiError) -> bool:
    """Whether a write failed because the pod was deleted, or another has taken its name."""
    replaced = error.status == HTTPStatus.UNPROCESSABLE_ENTITY and "metadata.uid" in str(error)
    return replaced or error.status in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT)


async def write(client: KubeClient, pod: Pod, changes: Sequence[Json]) -> Fields:
    """Returns the pod. Raises ApiError."""
    patch = {"metadata": {"uid": pod.uid}, "status": {"conditions": changes}}
    return Fields(await client.strategic_patch(f"{PODS.path(pod.key)}/status", patch))
