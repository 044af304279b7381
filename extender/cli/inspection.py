"""Connects the commands that answer people, with the settings that are in force."""

import argparse
import asyncio
import contextlib
import gc
import math
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from pathlib import Path

from extender.advice.doctor.releases import may_know_more, not_understood
from extender.advice.inspection import Inspection, Progress
from extender.advice.installations import Installation, Serving, find_installations
from extender.cli import logs, sources
from extender.cli.installed_settings import installed_settings
from extender.cli.progress import shown
from extender.cli.serve import options_of
from extender.cli.settings import Settings
from extender.errors import CommandError
from extender.kube.client import ApiError, CredentialsError, connect
from extender.pods.scheduling.assembly import assemble

Command = Callable[[Inspection], Awaitable[Callable[[], None]]]
"""Works out its answer, and returns what prints it."""


def inspect(arguments: argparse.Namespace, command: Command) -> None:
    progress = Progress()

    async def run() -> Callable[[], None]:
        async with _inspection(arguments, progress) as inspection:
            return await command(inspection)

    logs.configure("error")
    try:
        with shown(progress):
            answer = asyncio.run(run())
    except (ApiError, CredentialsError) as error:
        raise CommandError(str(error)) from error
    gc.freeze()  # Or Python would take the whole cluster apart on its way out.
    answer()


@contextlib.asynccontextmanager
async def _inspection(
    arguments: argparse.Namespace, progress: Progress
) -> AsyncIterator[Inspection]:
    flags = {name: vars(arguments).get(name) for name in ("config", "providers", "headroom")}
    settings = sources.load(Settings, flags, os.environ)
    kubeconfig = Path(arguments.kubeconfig) if arguments.kubeconfig else settings.kubeconfig
    async with connect(kubeconfig, arguments.context, as_a_person=True) as client:
        namespace = arguments.namespace or client.namespace
        found, hidden = await find_installations(client, namespace)
        installations = [replace(each, serving=_serving(each)) for each in found]
        # A fault in the installed settings is a finding of doctor's, and stops any other command.
        diagnosing = "scheduler_config" in arguments
        if found and not arguments.config and not (diagnosing and installations[0].serving.fault):
            settings, skipped = installed_settings(found[0], flags, os.environ)
            if skipped and not diagnosing:
                print(f"extender: {not_understood(found[0], skipped)}", file=sys.stderr)
        # Nobody is queueing behind us, so providers get all the time that they are allowed.
        options = replace(
            options_of(settings),
            lease="",
            provider_budget=settings.call_timeout + 1,
            wait_budget=math.inf,
        )
        service = assemble(client, options)
        try:
            yield Inspection(client, namespace, service, progress, installations, hidden)
        finally:
            await service.policies.close()


def _serving(installation: Installation) -> Serving:
    try:
        settings, skipped = installed_settings(installation, {}, {})
    except CommandError as error:
        return Serving(fault=str(error))
    if skipped and not may_know_more(installation):
        return Serving(fault=skipped[0])
    if installation.settings.unseen:
        return Serving()
    return Serving(
        frozenset(settings.scheduler_names),
        settings.lease or "",
        settings.listen.port,
        bool(settings.tls_cert_file),
        frozenset(map(str, filter(None, [*settings.providers.values(), settings.underlay]))),
        skipped=tuple(skipped),
    )
