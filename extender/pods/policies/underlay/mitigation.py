"""Asks the underlay controller to repair the way between a running pod and its peer."""

import contextlib

from extender.kube.client import ApiError
from extender.pods.cluster.pod import Pod
from extender.pods.policies.channels import CallError, reply_of
from extender.pods.policies.underlay.ownership import Proof
from extender.pods.policies.underlay.pending_releases import PendingRelease
from extender.pods.policies.underlay.releases import ReleaseError, Releases
from extender.pods.policies.wire import underlay_pb2

MOST_PATHS = 128
"""Of one pod. Beyond it no mitigation is asked for, since each can add a finalizer."""


class MitigationError(Exception):
    """The underlay has done nothing about a violation."""


async def mitigate(
    releases: Releases, pod: Pod, peer_node: str, peer: Pod | None, rules: int
) -> None:
    """The path in the reply is released with the pod. Raises MitigationError and ApiError."""
    ownership, scope = releases.ownership, releases.directory.underlay_scope(pod.namespace)

    def paths_of(owner: Pod | None) -> list[str]:
        records = ownership.records(owner) if owner else ()
        return [r.path_id for r in records if r.proof is not Proof.NONE and r.scope == scope]

    if len(own := paths_of(pod)) >= MOST_PATHS:
        raise MitigationError(f"the pod has {MOST_PATHS} paths already")
    request = underlay_pb2.MitigateRequest(
        id=own or paths_of(peer),
        src={"name": pod.node},
        peer={"name": peer_node},
        rules=[underlay_pb2.PolicyRule() for _ in range(rules)],
    )
    try:
        reply = await reply_of(releases.stub(scope).Mitigate(request, timeout=releases.timeout))
    except CallError as error:
        raise MitigationError(str(error)) from error
    if not reply.id or reply.id in own:
        return
    try:
        await releases.add_finalizer(pod, reply.id)
        await releases.mark(pod, reply.id, ownership.grant(pod, reply.id, scope))
    except ApiError:
        releases.revoke(pod, reply.id, scope)
        if not ownership.is_in_use(reply.id, scope):  # Or nobody would release it.
            with contextlib.suppress(ReleaseError):
                await releases.call_release(PendingRelease(pod.key, pod.uid, reply.id, scope))
        raise
