"""`extender proxmox serve`, and the service that the other commands run without a server."""

import argparse
import contextlib
import os
import time
from collections.abc import AsyncIterator
from pathlib import Path

import aiohttp
from yarl import URL

from extender.cli import daemon, logs
from extender.cli.proxmox.files import disabled_plugins, secret, trusting
from extender.cli.proxmox.settings import PREFIX, ClusterSettings, ProxmoxSettings
from extender.engine.signals import Clock
from extender.errors import CommandError
from extender.machines.proxmox.api import ProxmoxApi
from extender.machines.proxmox.cluster import Cluster
from extender.machines.proxmox.errors import Unavailable
from extender.machines.proxmox.policy import Policy
from extender.machines.proxmox.service import ProxmoxService
from extender.machines.proxmox.state import StateFile
from extender.server.listener import listening
from extender.server.placements import make_placements_app
from extender.server.tls import RotatingTls


def _state_path(settings: ProxmoxSettings) -> Path:
    folder = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state")
    return (settings.state or folder / "kube-placement-extender" / "proxmox.db").expanduser()


def _api(session: aiohttp.ClientSession, name: str, settings: ClusterSettings) -> ProxmoxApi:
    token = secret(settings.token, settings.token_file, "the API token")
    if not token:
        raise CommandError(f"cluster {name} has no API token: set {PREFIX}TOKEN or --token-file")
    token = token.removeprefix("PVEAPIToken=")
    return ProxmoxApi(session, URL(settings.url or ""), token, trusting(settings.ca_file))


def _policy(settings: ClusterSettings) -> Policy:
    return Policy(
        hold_timeout=settings.hold_timeout,
        cpu_overcommit=settings.cpu_overcommit,
        memory_overcommit=settings.memory_overcommit,
        memory_adjustment=settings.memory_adjustment,
        disk_overcommit=settings.disk_overcommit,
        allowed_nodes=tuple(settings.allowed_nodes),
        maintenance_nodes=tuple(settings.maintenance_nodes),
        vmid_rest=settings.vmid_rest,
        disabled=disabled_plugins(settings.scheduler_plugin_config),
    )


@contextlib.asynccontextmanager
async def service_of(
    settings: ProxmoxSettings, unix_time: Clock = time.time
) -> AsyncIterator[ProxmoxService]:
    if not (clusters := settings.by_cluster()):
        raise CommandError("there is no cluster: give --url, or list clusters in the settings file")
    # One cluster that hangs must leave connections for the others.
    connector = aiohttp.TCPConnector(limit=0, limit_per_host=64)
    async with aiohttp.ClientSession(connector=connector) as session:
        parts = [(name, _api(session, name, own), _policy(own)) for name, own in clusters.items()]
        state = StateFile(_state_path(settings))
        yield ProxmoxService(
            [Cluster(name, api, state, own, unix_time) for name, api, own in parts]
        )


def run(settings: ProxmoxSettings, _arguments: argparse.Namespace) -> None:
    logs.configure(settings.log_level)
    bearer_token = secret(settings.bearer_token, settings.bearer_token_file, "the bearer token")
    if not bearer_token and not settings.listen.is_loopback:
        raise CommandError(
            f"listen is {settings.listen}, where callers need a bearer token: "
            f"set {PREFIX}BEARER_TOKEN or --bearer-token-file"
        )
    daemon.run(_serve(settings, bearer_token), CommandError, Unavailable)


async def _serve(settings: ProxmoxSettings, bearer_token: str) -> None:
    tls = None
    if settings.tls_cert_file and settings.tls_key_file:
        tls = RotatingTls(settings.tls_cert_file, settings.tls_key_file, None).context
    async with service_of(settings) as service:
        app = make_placements_app(service, bearer_token)
        await daemon.until_stopped(service.run, [listening(app, *settings.listen, tls)])
