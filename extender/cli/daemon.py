"""What the `serve` commands share: they run until a signal, or until their work fails."""

import asyncio
import signal
import sys
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Any

import structlog
import uvloop

from extender.errors import CommandError
from extender.server.listener import ListenError
from extender.server.tls import TlsError

log = structlog.get_logger()


def run(main: Coroutine[Any, Any, None], *foreseen: type[Exception]) -> None:
    foreseen += (ListenError, TlsError, CommandError)
    # Until `until_stopped` takes over. Unwinding removes temporary credentials and closes files.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        uvloop.run(main)
    except foreseen as error:
        raise CommandError(str(error)) from error
    except Exception:
        log.exception("stopped by an internal error")
        raise SystemExit(1) from None


async def until_stopped(
    work: Callable[[], Coroutine[Any, Any, None]],
    listeners: Sequence[AbstractAsyncContextManager[None]],
) -> None:
    """The work outlives the listeners, since calls in flight may be waiting for it."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with AsyncExitStack() as stack:
        for listener in listeners:
            await stack.enter_async_context(listener)
        running = asyncio.create_task(work())
        running.add_done_callback(lambda _: stop.set())
        await stop.wait()
        log.info("stopping")
    if running.done():
        running.result()
    running.cancel()
    await asyncio.wait([running])
