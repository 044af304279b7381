"""A read-only copy of the extender's view, and the installation that it belongs to."""

from dataclasses import dataclass

from extender.kube.client import ApiError, KubeClient
from extender.kube.fields import Fields
from extender.kube.resources import CONFIG_MAPS, DEPLOYMENTS
from extender.pods.service import PodService

OUR_LABEL = ("app.kubernetes.io/name", "kube-placement-extender")
UNSEEN_HOLDS = (
    "This sees the room charged to claims that have a node, "
    "but not the running extender's tentative holds."
)


@dataclass(frozen=True, slots=True)
class Installation:
    namespace: str
    name: str
    service_account: str
    replicas_ready: int
    config_map: str
    files: dict[str, str]
    environment: dict[str, str]
    image: str
    """kube-scheduler's."""


@dataclass(frozen=True, slots=True)
class Inspection:
    client: KubeClient
    namespace: str
    installation: Installation | None
    service: PodService

    async def fill(self) -> None:
        """List every kind, once."""
        await self.service.context.cache.fill_once()
        self.service.volumes.rebuild_charges()


async def find_installation(client: KubeClient) -> Installation | None:
    """The one that the manifests made, if there is one that we may see."""
    try:
        found = await client.get(DEPLOYMENTS.path(), {"labelSelector": "=".join(OUR_LABEL)})
        # By name, the main installation comes before its canary.
        deployments = sorted(
            Fields(found).children("items"), key=lambda d: d.child("metadata").text("name")
        )
        for deployment in deployments:
            metadata, pod = (
                deployment.child("metadata"),
                deployment.child("spec").child("template").child("spec"),
            )
            namespace = metadata.text("namespace")
            variables = (each for c in pod.children("containers") for each in c.children("env"))
            images = (each.text("image") for each in pod.children("containers"))
            for volume in pod.children("volumes"):
                if name := volume.child("configMap").text("name"):
                    config_map = Fields(await client.get(CONFIG_MAPS.path(f"{namespace}/{name}")))
                    return Installation(
                        namespace,
                        metadata.text("name"),
                        pod.text("serviceAccountName"),
                        deployment.child("status").integer("readyReplicas"),
                        name,
                        config_map.text_map("data"),
                        {each.text("name"): each.text("value") for each in variables},
                        next((each for each in images if "kube-scheduler" in each), ""),
                    )
    except ApiError as error:
        if error.status not in (403, 404):
            raise
    return None
