"""Connects the commands that answer people, with the settings that are in force."""

import argparse
import asyncio
import contextlib
import math
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from pathlib import Path

from extender.advice.inspection import Inspection, find_installation
from extender.cli import logs, sources
from extender.cli.serve import options_of
from extender.cli.settings import Settings
from extender.errors import CommandError
from extender.kube.client import ApiError, CredentialsError, connect
from extender.pods.assembly import assemble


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
        installation = await find_installation(client)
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
        service = assemble(client, options)
        try:
            yield Inspection(client, arguments.namespace or client.namespace, installation, service)
        finally:
            await service.policies.close()
