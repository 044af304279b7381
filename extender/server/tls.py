"""TLS whose certificates are read again when their files change."""

import contextlib
import ssl
from collections.abc import Iterable
from pathlib import Path

import structlog

log = structlog.get_logger()


class TlsError(Exception):
    """The files do not make a usable configuration."""


def file_stamps(files: Iterable[Path]) -> list[tuple[int, int, int]]:
    """A value that changes when one of the files is rewritten, replaced or removed."""
    stamps = []
    for file in files:
        with contextlib.suppress(OSError):
            stat = file.stat()
            stamps.append((stat.st_ino, stat.st_mtime_ns, stat.st_size))
    return stamps


class RotatingTls:
    def __init__(self, certificate: Path, key: Path, client_ca: Path | None) -> None:
        self._certificate, self._key, self._client_ca = certificate, key, client_ca
        self._seen = self.stamp()
        self._current = self.context = self._load()
        self.context.sni_callback = self._on_handshake

    def stamp(self) -> list[tuple[int, int, int]]:
        return file_stamps(filter(None, [self._certificate, self._key, self._client_ca]))

    def _load(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.num_tickets = 0  # A resumed session would outlive the CA that admitted it.
        reading = f"tlsCertFile {self._certificate} with tlsKeyFile {self._key}"
        try:
            context.load_cert_chain(self._certificate, self._key, password="")
            if self._client_ca:
                reading = f"tlsClientCaFile {self._client_ca}"
                context.load_verify_locations(self._client_ca)
                context.verify_mode = ssl.CERT_REQUIRED
        except OSError as error:
            raise TlsError(f"cannot use {reading}: {error.strerror}") from error
        return context

    def _on_handshake(
        self, connection: ssl.SSLObject | ssl.SSLSocket, _name: object, _: object
    ) -> None:
        if (stamp := self.stamp()) != self._seen:
            self._seen = stamp
            try:
                self._current = self._load()
                log.info("loaded new certificates")
            except TlsError as error:  # Perhaps only half of a pair has been replaced so far.
                log.warning("keeping the old certificates", error=str(error))
        connection.context = self._current
