"""Where a pod can run, and what it waits for."""

from dataclasses import dataclass, field, replace

from extender.engine.decision import Decision
from extender.engine.nodes import Candidates, some
from extender.engine.verdicts import Advice, Verdict, verdicts_of
from extender.pods.pod import Pod
from extender.pods.service import PodService

ADVICE: Advice = {
    "unseen": ("its claim or PersistentVolume to exist", "create it"),
    "unreadable": ("the object to be mended", "correct the field that is named"),
    "claim": ("the claim to be usable", "restore its PersistentVolume, or create the claim anew"),
    "class": ("a valid StorageClass", "replace the class with the parameter corrected"),
    "size": ("a size within the limits", "create the claim anew with another size"),
    "node": ("a Ready storage node", "start HwameiStor's agent on the node"),
    "pool": ("a pool of that kind", "add disks of that class to the node"),
    "capacity": ("free space", "delete volumes or snapshots, add disks, or request less"),
    "volume-count": ("a free volume slot", "delete volumes or snapshots"),
    "disk": ("a free disk", "add a disk, or delete a raw-disk volume"),
    "held": ("other claims to be provisioned", "nothing, unless it lasts: then run doctor"),
    "volume": ("its volume to be placed", "check HwameiStor's storage controller"),
    "replica": ("a replica on the node", "let the pod run where the volume is, or migrate it"),
    "replica-state": ("the replica to sync", "check the LocalVolumeReplica"),
    "replica-count": ("more nodes with room", "add storage nodes, or use fewer replicas"),
    "attached": ("the volume to detach", "stop the pod that has it attached"),
    "migration": ("the migration to finish", "wait; doctor finds a migration that was aborted"),
    "selected-node": ("provisioning on the selected node", "wait; doctor finds a pinned claim"),
    "snapshot": ("a usable snapshot", "wait for it, or correct the claim's source or size"),
    "clone": ("a usable clone source", "wait for it, or correct the claim's source or size"),
    "group": ("its volume group's nodes", "let the pod run where the group is"),
    "split": ("its volumes to share a node", "migrate them onto one node"),
    "controller": (
        "nodes that the storage controller accepts",
        "spell out the pod's tolerations and affinity, or opt the claim out",
    ),
    "annotation": ("valid annotations", "correct the annotation"),
    "policy": ("its rules to be met", "create or loosen the policy, or move its peers"),
    "provider": ("the provider's answer", "check that it runs, and can be reached from here"),
    "underlay": ("an underlay path", "check the underlay controller"),
    "limit": ("a pod within the limits", "see the limits in docs/isolation.md"),
    "fault": ("the extender to be mended", "the extender's log has the traceback"),
    "busy": ("the extender to finish reading", "nothing"),
    "stalled": ("its next attempt", "see why kube-scheduler cannot update the claim"),
    "no-offer": ("an offer", "create one, or let the retries run out"),
}
# The extender sees to this one by itself, within moments.
_SELF_SOLVING = "annotations"


@dataclass(frozen=True, slots=True)
class Explanation:
    pod: str
    node: str
    can_run: bool
    verdicts: list[Verdict]
    pinned_claims: list[dict[str, str]] = field(default_factory=list)


async def explain(service: PodService, pod: Pod) -> Explanation:
    context = service.context
    candidates = Candidates(context.index, sorted(name for name, _ in context.nodes.items()))
    assessments = (await service.pipeline.decider.answered(pod, candidates)).assessments
    for assessment in assessments:
        assessment.conditions = [
            c for c in assessment.conditions if c.refusal.rule != _SELF_SOLVING
        ]
    decision = Decision(candidates.mask(), assessments)

    verdicts = [
        replace(each, reason=_without_preamble(each.reason))
        for each in verdicts_of(decision, candidates, context.index, ADVICE)
    ]
    own = {use.key for use in pod.claims}
    pinned = [each for each in service.storage.pinned_claims() if each.claim.key in own]
    found = [{"message": each.message, "fix": each.fix} for each in pinned]
    return Explanation(pod.key, pod.node, some(decision.passed) and not pinned, verdicts, found)


def _without_preamble(reason: str) -> str:
    return reason.removeprefix("node(s) refused").lstrip(": ").removeprefix("by ")
