"""`extender serve`."""

import asyncio
import gc
import signal
import socket
from contextlib import AsyncExitStack

import structlog
import uvloop

from extender.cli import logs
from extender.cli.errors import CommandError
from extender.cli.settings import Settings
from extender.engine.pacing import Backoff
from extender.kube.client import CredentialsError, connect
from extender.pods.options import Options
from extender.pods.service import PodService
from extender.server.app import make_app, make_probe_app
from extender.server.listener import ListenError, listening
from extender.server.tls import RotatingTls, TlsError

log = structlog.get_logger()


def options_of(settings: Settings) -> Options:
    return Options(
        scheduler_names=frozenset(settings.scheduler_names),
        hold_timeout=settings.hold_timeout,
        startup_quiet=settings.startup_quiet,
        backoff=Backoff(
            settings.min_delay_on_failure,
            settings.max_delay_on_failure,
            settings.num_retries_on_failure,
        ),
        wake_rate=settings.wake_rate,
        wake_burst=settings.wake_burst,
        max_waiting_pods=settings.max_waiting_pods,
        providers={rule: str(address) for rule, address in settings.providers.items()},
        underlay=str(settings.underlay or ""),
        trusted_namespaces=frozenset(settings.trusted_namespaces),
        cluster_domain=settings.cluster_domain,
        fail_open_rules=frozenset(settings.fail_open_rules),
        provider_budget=settings.provider_budget,
        call_timeout=settings.call_timeout,
        wait_for_offers=settings.retry_on_no_offers and not settings.fallback_on_no_offers,
        lease=settings.lease or "",
        host=settings.scheduler_host or socket.gethostname(),
        max_cache_age=settings.max_cache_age,
        shortlist=settings.shortlist,
    )


def serve(settings: Settings) -> None:
    logs.configure(settings.log_level)
    for name in settings.ignored:
        log.warning("this Turnbuckle option has no effect here", setting=name)
    # Decoding makes short-lived objects by the million, and next to none of them form cycles.
    # Until the caches are filled, the limit is above all the pages that can be open at once.
    gc.set_threshold(500_000)
    try:
        uvloop.run(_serve(settings))
    except (CredentialsError, ListenError, TlsError) as error:
        raise CommandError(str(error)) from error
    except Exception:
        log.exception("stopped by an internal error")
        raise SystemExit(1) from None


def _settle_collector() -> None:
    gc.freeze()  # So that it never walks the filled caches.
    gc.set_threshold(50_000, 20, 100)


async def _serve(settings: Settings) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    tls = None
    if settings.tls_cert_file and settings.tls_key_file:
        tls = RotatingTls(
            settings.tls_cert_file, settings.tls_key_file, settings.tls_client_ca_file
        ).context
    async with connect(settings.kubeconfig) as client:
        service = PodService(client, options_of(settings))
        async with AsyncExitStack() as listeners:
            if settings.probe_listen:
                await listeners.enter_async_context(
                    listening(make_probe_app(service), *settings.probe_listen)
                )
            app = make_app(service, settings.max_body_size)
            await listeners.enter_async_context(listening(app, *settings.listen, tls))
            log.info("listening", host=settings.listen.host, port=settings.listen.port)
            # It outlives the listener: calls in flight may be waiting for the watches.
            running = asyncio.create_task(service.run(on_ready=_settle_collector))
            running.add_done_callback(lambda _: stop.set())
            await stop.wait()
            log.info("stopping")
        if running.done():
            running.result()
        running.cancel()
        await asyncio.wait([running])
