"""Finds out whether the kube-scheduler in our pod can complete a TLS handshake with us.

kube-scheduler reads its client certificate for each connection, but its CA only when it starts.
After the CA is replaced it rejects our new certificate until it is restarted.
"""

import contextlib
import ssl
import time
from pathlib import Path
from typing import Self

import structlog
from yarl import URL

from extender.kube.fields import Fields, Json
from extender.server.tls import RotatingTls, file_stamps

log = structlog.get_logger()

RECHECK_SECONDS = 30
"""How long a result stands while no file changes. Certificates also expire."""


class SchedulerTls:
    def __init__(self, entry: Fields, server: RotatingTls, loaded_ca: Path) -> None:
        config = entry.child("tlsConfig")
        self._server = server
        self._host = config.text("serverName") or URL(entry.text("urlPrefix")).host
        self._ca, self._certificate, self._key = (
            Path(config.text(name)) for name in ("caFile", "certFile", "keyFile")
        )
        self._loaded_ca = loaded_ca
        self._results: dict[Path, tuple[object, str]] = {}

    @classmethod
    def of(
        cls, config: Json, server: RotatingTls | None, port: int, loaded_ca: Path
    ) -> Self | None:
        """None unless the scheduler configuration calls our port with mutual TLS from files."""
        for entry in Fields(config).children("extenders"):
            files = map(entry.child("tlsConfig").text, ("caFile", "certFile", "keyFile"))
            if server and all(files) and URL(entry.text("urlPrefix")).port == port:
                return cls(entry, server, loaded_ca)
        return None

    def record_start(self) -> None:
        """Keep a copy of the CA that a starting kube-scheduler is about to read."""
        partial = self._loaded_ca.with_suffix(".partial")
        partial.write_bytes(self._ca.read_bytes())
        partial.replace(self._loaded_ca)

    def fault(self) -> str:
        """Why even a kube-scheduler that started now could not connect, if so."""
        return self._failure(self._ca, "kube-scheduler cannot connect with these TLS files")

    def needs_restart(self) -> str:
        """Why the kube-scheduler that we last let start cannot connect, if so."""
        if not self._loaded_ca.exists():
            return ""
        return self._failure(self._loaded_ca, "kube-scheduler must restart to load the new CA")

    def _failure(self, ca: Path, meaning: str) -> str:
        files = [ca, self._ca, self._certificate, self._key]
        inputs = file_stamps(files), self._server.stamp(), time.monotonic() // RECHECK_SECONDS
        checked, previous = self._results.get(ca, (None, ""))
        if checked == inputs:
            return previous
        failure = ""
        try:
            self._handshake(ca)
        except OSError as error:
            failure = f"{meaning}: {getattr(error, 'verify_message', '') or error}"
            if failure != previous:
                log.warning(failure)
        self._results[ca] = inputs, failure
        return failure

    def _handshake(self, ca: Path) -> None:
        """Play kube-scheduler's part against our own listener's context, in memory."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        # As Go does: any certificate in the file is an anchor, and a common name is no host name.
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        context.hostname_checks_common_name = False
        context.load_verify_locations(ca)
        context.load_cert_chain(self._certificate, self._key, password="")
        to_client, to_server = ssl.MemoryBIO(), ssl.MemoryBIO()
        client = context.wrap_bio(to_client, to_server, server_hostname=self._host)
        server = self._server.context.wrap_bio(to_server, to_client, server_side=True)
        for side in (client, server, client, server):
            with contextlib.suppress(ssl.SSLWantReadError):
                side.do_handshake()
        client.do_handshake()
        server.do_handshake()
