"""A read-only copy of the extender's view, for the commands that answer people."""

import argparse
import asyncio
import contextlib
import math
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, replace
from pathlib import Path

from extender.cli import logs, sources
from extender.cli.errors import CommandError
from extender.cli.serve import options_of
from extender.cli.settings import Settings
from extender.kube.client import ApiError, CredentialsError, KubeClient, connect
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
        self.service.storage.rebuild_charges()


def inspect(
    arguments: argparse.Namespace, command: Callable[[Inspection], Awaitable[None]]
) -> None:
    async def run() -> None:
        async with _inspection(arguments) as inspection:
            await command(inspection)

    logs.configure("error")
    try:
        asyncio.run(run())
    except (ApiError, CredentialsError) as error:
        raise CommandError(str(error)) from error


@contextlib.asynccontextmanager
async def _inspection(arguments: argparse.Namespace) -> AsyncIterator[Inspection]:
    flags = {"config": arguments.config, "providers": arguments.providers}
    settings = sources.load(Settings, flags, os.environ)
    kubeconfig = Path(arguments.kubeconfig) if arguments.kubeconfig else settings.kubeconfig
    async with connect(kubeconfig, arguments.context) as client:
        installation = await _find_installation(client)
        if installation and not arguments.config:
            installed = (
                f"ConfigMap {installation.config_map}",
                installation.files.get("settings.yaml", ""),
            )
            environment = installation.environment | dict(os.environ)
            settings = sources.load(Settings, flags, environment, installed)
        # Nobody is queueing behind us, so providers get all the time that they are allowed.
        options = replace(
            options_of(settings),
            lease="",
            provider_budget=settings.call_timeout + 1,
            wait_budget=math.inf,
        )
        service = PodService(client, options)
        try:
            yield Inspection(client, arguments.namespace or client.namespace, installation, service)
        finally:
            await service.policies.close()


async def _find_installation(client: KubeClient) -> Installation | None:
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
