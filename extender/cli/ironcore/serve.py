"""`extender ironcore serve`."""

import argparse

from extender.cli import daemon, logs
from extender.cli.ironcore.commands import IronCoreSettings
from extender.kube.client import CredentialsError, connect
from extender.machines.ironcore.service import IronCoreService
from extender.server.listener import listening
from extender.server.probes import make_probe_app


def run(settings: IronCoreSettings, _arguments: argparse.Namespace) -> None:
    logs.configure(settings.log_level)
    daemon.run(_serve(settings), CredentialsError)


async def _serve(settings: IronCoreSettings) -> None:
    async with connect(settings.kubeconfig) as client:
        lease = settings.lease if "/" in settings.lease else f"{client.namespace}/{settings.lease}"
        service = IronCoreService(
            client,
            lease,
            settings.lease_duration,
            settings.max_cache_age,
            separate_stocks=settings.separate_stocks,
        )
        app = make_probe_app(service.not_ready, service.metrics)
        await daemon.until_stopped(service.run, [listening(app, *settings.listen)])
