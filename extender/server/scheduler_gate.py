"""Lets the kube-scheduler in our pod start only while we can serve it.

kube-scheduler's `--config` is a named pipe, so at every start it blocks, before it can compete for
the Lease, until we write its configuration there. An extender that hangs, has crashed or is not
ready writes nothing. kube-scheduler's liveness probe, which asks our /readyz, covers the time after
that. Its image has no shell, so it cannot be made to wait by a wrapper.
"""

import asyncio
import contextlib
import errno
import os
from collections.abc import AsyncIterator, Callable
from pathlib import Path

import structlog

from extender.errors import CommandError
from extender.server.scheduler_tls import SchedulerTls
from extender.server.tls import RotatingTls
from extender.yaml_files import mapping_in, read_file

log = structlog.get_logger()

POLL_INTERVAL = 0.2


class SchedulerGate:
    def __init__(
        self,
        config_file: Path,
        pipe: Path,
        service_not_ready: Callable[[], str],
        tls: RotatingTls | None,
        port: int,
    ) -> None:
        """`tls` and `port` are those of the listener that kube-scheduler calls."""
        what = f"schedulerConfigFile {config_file}"
        self._config = read_file(str(config_file), what)
        self._pipe = pipe
        self._service_not_ready = service_not_ready
        self._problem = "the extender is starting"
        if not pipe.is_fifo():
            raise CommandError(f"schedulerConfigPipe {pipe} is not a named pipe: run mkfifo first")
        # Beside the pipe, since kube-scheduler can outlive this process.
        loaded_ca = pipe.with_name(f"{pipe.name}.ca")
        try:
            self._tls = SchedulerTls.of(mapping_in(self._config, what), tls, port, loaded_ca)
        except ValueError as error:
            raise CommandError(f"{what}: {error}") from error

    def not_ready(self) -> str:
        """Why the kube-scheduler that is running now cannot be served, if so."""
        return self._cannot_start() or (self._tls.needs_restart() if self._tls else "")

    def _cannot_start(self) -> str:
        return (
            self._problem or self._service_not_ready() or (self._tls.fault() if self._tls else "")
        )

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        """Enter this once the verbs are served, and leave it before they no longer are."""
        self._problem = ""
        admitting = asyncio.create_task(self._admit_each_start())
        try:
            yield
        finally:
            self._problem = "the extender is stopping"
            admitting.cancel()
            await asyncio.wait([admitting])

    async def _admit_each_start(self) -> None:
        last_failure = ""
        while True:
            try:
                if not self._cannot_start() and (writer := self._open_if_awaited()) is not None:
                    await asyncio.to_thread(self._hand_over, writer)
                    log.info("gave kube-scheduler its configuration")
            except OSError as error:
                if str(error) != last_failure:
                    log.warning("cannot give kube-scheduler its configuration", error=str(error))
                last_failure = str(error)
            await asyncio.sleep(POLL_INTERVAL)

    def _open_if_awaited(self) -> int | None:
        """The pipe's writing end, if a kube-scheduler waits at the other."""
        try:
            return os.open(self._pipe, os.O_WRONLY | os.O_NONBLOCK)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return None
            raise

    def _hand_over(self, writer: int) -> None:
        os.set_blocking(writer, True)
        with os.fdopen(writer, "wb") as stream:
            # The next start gets a new pipe, or a slow reader would be sent a second copy.
            fresh = self._pipe.with_name(f"{self._pipe.name}.next")
            fresh.unlink(missing_ok=True)
            os.mkfifo(fresh, 0o644)
            fresh.replace(self._pipe)
            if self._tls:
                self._tls.record_start()
            stream.write(self._config)
