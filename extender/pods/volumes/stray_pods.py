"""doctor's check for pods whose claims we would count, but that another scheduler places."""

from collections import defaultdict
from collections.abc import AsyncIterator, Container

from extender.engine.messages import some_of
from extender.pods.framework.findings import Finding, kubectl
from extender.pods.volumes.storage import Storage


async def stray_pods(storage: Storage, classes: Container[str]) -> AsyncIterator[Finding]:
    """Their volumes are counted once they have a node, but that node was chosen without us."""
    context = storage.context
    strays = defaultdict(list)
    for pod in context.pods:
        foreign = pod.live and not context.is_ours(pod)
        if foreign and any(claim.storage_class in classes for claim in storage.claims_of(pod)):
            strays[pod.scheduler].append(pod.key)
    for scheduler, keys in sorted(strays.items()):
        message = (
            f"no room was reserved for the claims of {some_of(sorted(keys))}, which {scheduler} "
            f"places. Set schedulerName: {min(context.options.scheduler_names)} in their templates"
        )
        selector = f"--field-selector=spec.schedulerName={scheduler}"
        yield Finding(message, kubectl("get", "pods", "-A", selector), "warning")
