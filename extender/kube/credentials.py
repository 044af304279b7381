"""What a request needs to reach the API server and be let in, kept fresh as kubectl keeps it."""

import asyncio
import base64
import math
import os
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from urllib.parse import quote

import structlog
from kubernetes_asyncio.client import Configuration
from kubernetes_asyncio.config.exec_provider import ExecProvider
from kubernetes_asyncio.config.kube_config import ConfigNode, KubeConfigLoader
from yarl import URL

from extender.kube.fields import Fields, Json
from extender.kube.kubeconfig import Target
from extender.kube.proxies import proxy_for

log = structlog.get_logger()

REREAD_AFTER = 60.0
LEAST_PAUSE = 5.0
"""Between two renewals, so that a plugin that fails is not run for every call."""


@dataclass(frozen=True, slots=True)
class Credentials:
    headers: tuple[tuple[str, str], ...]
    tls: ssl.SSLContext


class Access:
    def __init__(self, target: Target, clock: Callable[[], float] = time.time) -> None:
        self._target, self._clock = target, clock
        cluster = Fields(target.cluster, "cluster")
        server = cluster.text("server").rstrip("/")
        self.server = server if "://" in server else f"https://{server}"
        self.server_name = cluster.text("tls-server-name") or None
        self.proxy = cluster.text("proxy-url") or proxy_for(URL(self.server), os.environ)
        self._current: Credentials
        self._certificates: list[bytes] | None = None
        self._tried_at = self._due_at = -math.inf
        self._renewal: asyncio.Task[None] | None = None

    async def current(self) -> Credentials:
        """Once `load` has worked."""
        if self._clock() >= self._due_at:
            if not self._renewal or self._renewal.done():
                self._renewal = asyncio.create_task(self._renew())
            await asyncio.shield(self._renewal)
        return self._current

    def were_refused(self) -> None:
        self._due_at = min(self._due_at, self._tried_at + LEAST_PAUSE)

    async def load(self) -> None:
        """Raises whatever a wrong file or a failing plugin causes."""
        self._tried_at = now = self._clock()
        user, due_at = dict(self._target.user), now + REREAD_AFTER
        if file := user.pop("tokenFile", None):
            user["token"] = Path(file).read_text().strip()
        if (plugin := user.pop("exec", None)) and "token" not in user:
            issued, due_at = await _run(plugin)
            user |= issued
        entries = {
            "clusters": [{"name": "", "cluster": {**self._target.cluster, "server": self.server}}],
            "users": [{"name": "u", "user": user}],
            "contexts": [{"name": "", "context": {"cluster": "", "user": "u"}}],
        }
        loaded = Configuration()
        await KubeConfigLoader(entries, "").load_and_set(loaded)
        headers = [("Authorization", value) for value in loaded.api_key.values()]
        self._current = Credentials((*headers, *_impersonation(user)), self._tls_for(loaded))
        self._due_at = max(due_at, now + LEAST_PAUSE)

    async def _renew(self) -> None:
        try:
            await self.load()
        except Exception as error:  # A plugin can fail in any way, and recover.
            self._due_at = self._clock() + LEAST_PAUSE
            log.warning("cannot renew the credentials", error=str(error))

    def _tls_for(self, loaded: Configuration) -> ssl.SSLContext:
        """The same one while the files are, since connections are kept by context."""
        files = filter(None, (loaded.ssl_ca_cert, loaded.cert_file, loaded.key_file))
        certificates = [Path(file).read_bytes() for file in files]
        if certificates == self._certificates:
            return self._current.tls
        tls = ssl.create_default_context(cafile=loaded.ssl_ca_cert)
        tls.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Older clusters' CAs have no keyUsage.
        if loaded.cert_file:
            tls.load_cert_chain(loaded.cert_file, loaded.key_file)
        if not loaded.verify_ssl:
            tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        self._certificates = certificates
        return tls


async def _run(plugin: Json) -> tuple[Json, float]:
    """What it issues, as a user's entry, and when that expires."""
    status = Fields(await ExecProvider(ConfigNode("exec", plugin)).run(), "the plugin's status")
    issued = {"token": status.text("token")}
    if status.text("clientCertificateData"):
        for part in ("Certificate", "Key"):
            pem = status.required_text(f"client{part}Data")
            issued[f"client-{part.lower()}-data"] = base64.b64encode(pem.encode()).decode()
    expiry = status.text("expirationTimestamp")
    return issued, datetime.fromisoformat(expiry).timestamp() - LEAST_PAUSE if expiry else math.inf


def _impersonation(entry: Json) -> list[tuple[str, str]]:
    user = Fields(entry, "user")
    extra = user.child("as-user-extra")
    headers = [
        ("User", user.text("as")),
        ("Uid", user.text("as-uid")),
        *(("Group", group) for group in user.texts("as-groups")),
        *((f"Extra-{quote(key, safe='')}", v) for key in extra.data for v in extra.texts(key)),
    ]
    return [(f"Impersonate-{name}", value) for name, value in headers if value]
