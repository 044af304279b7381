"""The PriorityClass with which a pod takes the node that has its data back from other pods."""

from dataclasses import dataclass
from http import HTTPStatus

from extender.advice.installations import OUR_LABEL
from extender.kube.client import ApiError, KubeClient
from extender.pods.cluster.pod import Pod
from extender.pods.framework.findings import list_if_any
from extender.pods.volumes.plugin import VolumePlugin
from extender.pods.volumes.ties import ties_of

PRIORITY_CLASSES = "/apis/scheduling.k8s.io/v1/priorityclasses"
SHIPPED_VALUE = 100_000


@dataclass(frozen=True, slots=True)
class Priorities:
    name: str = ""
    """Of the class that we ship. Empty if it is not installed, or we may not see it."""
    value: int = SHIPPED_VALUE
    default: int = 0
    """What a pod that names no class gets."""
    hidden: bool = False

    @property
    def to_give(self) -> str:
        return f"priorityClassName: {self.name}" if self.name else "a higher PriorityClass"


async def read_priorities(client: KubeClient) -> Priorities:
    try:
        classes = await list_if_any(client, PRIORITY_CLASSES, "items")
    except ApiError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        return Priorities(hidden=True)
    default = min((c.integer("value") for c in classes if c.flag("globalDefault")), default=0)
    ours = {
        each.child("metadata").text("name"): each.integer("value")
        for each in classes
        if OUR_LABEL in each.child("metadata").text_map("labels").items()
    }
    if helpful := [name for name in sorted(ours) if ours[name] > default]:
        return Priorities(helpful[0], ours[helpful[0]], default)
    return Priorities("", max(SHIPPED_VALUE, default + 1), default)


def has_local_data(pod: Pod, volumes: VolumePlugin) -> bool:
    """Whether a volume that outlasts the pod is stored on nodes, and not merely in their zone."""
    storage = volumes.storage
    lasting = {use.key for use in pod.claims if not use.ephemeral}
    for tie in ties_of(pod, volumes) if lasting else ():
        volume = storage.persistent_volumes.get(tie.claim.volume_name)
        stored_on_nodes = len(tie.nodes) == 1 or (volume and storage.placed_volume(volume.handle))
        if volume and tie.claim.key in lasting and stored_on_nodes:
            return True
    return False
