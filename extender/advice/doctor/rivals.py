"""Other schedulers that place the same pods."""

from collections.abc import AsyncIterator, Iterator, Sequence
from itertools import combinations

from extender.advice.inspection import Inspection
from extender.advice.installations import OUR_LABEL, Installation
from extender.kube.fields import Fields
from extender.kube.indexes import name_of
from extender.kube.resources import DEPLOYMENTS
from extender.pods.framework.findings import Finding, kubectl

OLD_SCHEDULERS = ("hwameistor-scheduler", "constraint-policy-scheduler")


def clashes(installations: Sequence[Installation]) -> Iterator[Finding]:
    known = [each for each in installations if each.replicas and each.serving.port]
    for first, second in combinations(known, 2):
        one, other, both = first.serving, second.serving, f"{first.key} and {second.key}"
        stop = second.kubectl("scale", "--replicas=0")
        if one.lease and one.lease == other.lease:
            if one.names != other.names:
                names = " or ".join(sorted(one.names ^ other.names))
                message = (
                    f"{both} share the Lease {one.lease}, so only one acts, "
                    f"and pods of {names} may never be placed. Give each its own"
                )
                yield Finding(
                    message, second.reinstall("lease.name=NAME") if second.release else stop
                )
        elif shared := one.names & other.names:
            message = f"{both} both place the pods of {min(shared)}, and can overfill a node"
            yield Finding(message, stop)


async def old_schedulers(inspection: Inspection) -> AsyncIterator[Finding]:
    context = inspection.service.context
    rivals = [name for name in OLD_SCHEDULERS if name in context.options.scheduler_names]
    reported: list[str] = []
    for deployment in Fields(await inspection.client.get(DEPLOYMENTS.path())).children("items"):
        metadata = deployment.child("metadata")
        namespace, name = metadata.text("namespace"), metadata.text("name")
        ours = any(each.key == f"{namespace}/{name}" for each in inspection.installations)
        if (
            not ours
            and name.endswith(tuple(rivals))
            and deployment.child("spec").integer("replicas")
        ):
            reported.append(f"{namespace}/{name}-")
            message = (
                f"the old scheduler {namespace}/{name} still runs, and places the same pods. "
                "Helm or an operator will restart it unless told not to: see docs/install.md"
            )
            yield Finding(
                message, kubectl("scale", "-n", namespace, f"deployment/{name}", "--replicas=0")
            )
    for pod in context.pods:
        rival = name_of(pod.key).startswith(tuple(rivals)) and OUR_LABEL not in pod.labels.items()
        if rival and pod.live and not pod.key.startswith(tuple(reported)):
            fix = kubectl("delete", "pod", "-n", pod.namespace, name_of(pod.key))
            yield Finding(f"the old scheduler's pod {pod.key} still runs", fix)
