"""Serves an app on an address, and lets calls in flight finish when it stops."""

import asyncio
import contextlib
import ssl
from collections.abc import AsyncIterator

import structlog
from aiohttp import web

log = structlog.get_logger()

# Inside the 30 s that Kubernetes allows a pod by default.
DRAIN_TIMEOUT = 20.0
# kube-scheduler sends a burst's binds all at once, each on a connection of its own.
BACKLOG = 4096


class ListenError(Exception):
    """The address cannot be used."""


@contextlib.asynccontextmanager
async def listening(
    app: web.Application, host: str, port: int, tls: ssl.SSLContext | None = None
) -> AsyncIterator[None]:
    in_flight = 0
    idle = asyncio.Event()
    idle.set()

    # aiohttp's own shutdown stops reading, which would strand a call whose body is still arriving.
    async def count_calls(request: web.BaseRequest) -> web.StreamResponse:
        nonlocal in_flight
        in_flight += 1
        idle.clear()
        try:
            return await routed(request)
        finally:
            in_flight -= 1
            if not in_flight:
                idle.set()

    runner = web.AppRunner(app, access_log=None, shutdown_timeout=5, auto_decompress=False)
    await runner.setup()
    assert runner.server
    # Not as a middleware, whose machinery every pod would pay for twice.
    routed, runner.server.request_handler = runner.server.request_handler, count_calls
    try:
        site = web.TCPSite(runner, host, port, backlog=BACKLOG, ssl_context=tls)
        try:
            await site.start()
        except OSError as error:
            raise ListenError(f"cannot listen on {host}:{port}: {error.strerror}") from error
        log.info("listening", host=host, port=port)
        yield
        await site.stop()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(idle.wait(), DRAIN_TIMEOUT)
    finally:
        await runner.cleanup()
