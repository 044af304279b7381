"""Connects the commands that answer people, with the settings that are in force."""

import argparse
import asyncio
import contextlib
import gc
import math
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from extender.advice.inspection import Inspection, Progress
from extender.advice.installations import Installation, Serving, find_installations
from extender.cli import logs, sources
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
    # One look makes many objects and frees few, so the collector would only walk them.
    gc.set_threshold(500_000)
    try:
        with shown(progress):
            answer = asyncio.run(run())
    except (ApiError, CredentialsError) as error:
        raise CommandError(str(error)) from error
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
            settings = _installed(found[0], flags, os.environ)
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


def _installed(
    installation: Installation, flags: Mapping[str, Any], environ: Mapping[str, str]
) -> Settings:
    """Its settings, with these flags and variables over them."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    sources.add_flags(parser, Settings)
    try:
        theirs, unknown = parser.parse_known_args(installation.flags)
    except argparse.ArgumentError as error:
        raise CommandError(f"Deployment {installation.key}: {error}") from error
    if unknown:
        raise CommandError(f"Deployment {installation.key} has the unknown flag {unknown[0]}")

    def literal(values: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in values.items() if "$(" not in str(value)}

    given = {name: value for name, value in flags.items() if value is not None}
    return sources.load(
        Settings,
        {**literal(vars(theirs)), "config": None, **given},
        {**literal(installation.environment), **environ},
        (installation.settings.name, installation.settings.content),
    )


def _serving(installation: Installation) -> Serving:
    try:
        settings = _installed(installation, {}, {})
    except CommandError as error:
        return Serving(fault=str(error))
    if installation.settings.unseen:
        return Serving()
    return Serving(
        frozenset(settings.scheduler_names),
        settings.lease or "",
        settings.listen.port,
        bool(settings.tls_cert_file),
        frozenset(map(str, filter(None, [*settings.providers.values(), settings.underlay]))),
    )
