"""What a request needs to reach the API server and be let in, kept fresh as kubectl keeps it."""

import asyncio
import base64
import math
import os
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import structlog
from kubernetes_asyncio.client import Configuration
from kubernetes_asyncio.config.kube_config import KubeConfigLoader
from yarl import URL

from extender.kube import exec_plugin, oidc
from extender.kube.fields import Fields, Json
from extender.kube.kubeconfig import Target
from extender.kube.proxies import SOCKS_SCHEMES, parse_proxy, proxy_for

log = structlog.get_logger()

REREAD_AFTER = 60.0
LEAST_PAUSE = 5.0
"""Between two renewals, so that a plugin that fails is not run for every call."""
_OWN_CREDENTIALS = {"token", "username", "client-certificate", "client-certificate-data"}
"""With any of these, kubectl does not run the user's plugin."""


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
        self.compression = not cluster.flag("disable-compression")
        self._url = url = URL(self.server)
        if url.scheme not in ("http", "https") or not url.host:
            raise ValueError("the cluster's server must be an https:// or http:// address")
        given = cluster.text("proxy-url")
        proxy = parse_proxy(given, "proxy-url") if given else proxy_for(url, os.environ)
        self.socks_proxy = proxy if proxy and proxy.scheme in SOCKS_SCHEMES else None
        self.http_proxy = None if self.socks_proxy else proxy
        if self.socks_proxy and self.server_name not in (None, url.host):
            raise ValueError(  # aiohttp-socks would verify the certificate against the host.
                "tls-server-name is not supported through a SOCKS proxy; "
                "put that name in `server`, for the proxy to resolve"
            )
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
        user, expiry = await self._user()
        entries = {
            "clusters": [{"name": "", "cluster": {**self._target.cluster, "server": self.server}}],
            "users": [{"name": "u", "user": {k: user[k] for k in user if "client-" in k}}],
            "contexts": [{"name": "", "context": {"cluster": "", "user": "u"}}],
        }
        loaded = Configuration()
        await KubeConfigLoader(entries, "").load_and_set(loaded)
        headers = (*_authorization(user), *_impersonation(self._target.user))
        self._current = Credentials(headers, self._tls_for(loaded))
        due_at = now + REREAD_AFTER if expiry is None else expiry - LEAST_PAUSE
        self._due_at = max(due_at, now + LEAST_PAUSE)

    async def _user(self) -> tuple[Json, float | None]:
        """The user's entry with its current token or certificate, and when a plugin's expires."""
        if self._url.scheme == "http":  # Like kubectl, we send no secret in the clear.
            return {}, None
        user = dict(self._target.user)
        if file := user.get("tokenFile"):
            try:
                user["token"] = Path(file).read_text().strip()
            except OSError:
                if "token" not in user or self._certificates is not None:  # Keep the last one read.
                    raise
        if "token" not in user and (provider := user.get("auth-provider")):
            needed_until = self._clock() + REREAD_AFTER + LEAST_PAUSE
            user["token"] = await oidc.id_token(provider, self._target.user_file, needed_until)
        if (plugin := user.get("exec")) and _OWN_CREDENTIALS.isdisjoint(user):
            return await exec_plugin.run(plugin, self._target.cluster)
        return user, None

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


def _authorization(user: Json) -> list[tuple[str, str]]:
    entry = Fields(user, "user")
    if token := entry.text("token"):
        return [("Authorization", f"Bearer {token}")]
    if name := entry.text("username"):
        pair = base64.b64encode(f"{name}:{entry.text('password')}".encode())
        return [("Authorization", f"Basic {pair.decode()}")]
    return []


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
