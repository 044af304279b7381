"""`extender serve`."""

import gc
import socket
from collections.abc import Callable

import structlog

from extender.cli import daemon, logs
from extender.cli.settings import Settings
from extender.engine.budget import BURST_SECONDS
from extender.engine.pacing import Backoff
from extender.kube.client import CredentialsError, connect
from extender.pods.framework.options import Headroom, Options
from extender.pods.scheduling.assembly import assemble
from extender.server.app import BEFORE_SCRAPE, make_app
from extender.server.listener import listening
from extender.server.probes import make_probe_app
from extender.server.scheduler_gate import SchedulerGate
from extender.server.tls import RotatingTls

log = structlog.get_logger()


def options_of(settings: Settings) -> Options:
    return Options(
        scheduler_names=frozenset(settings.scheduler_names),
        hold_timeout=settings.hold_timeout,
        keep_place_for=settings.keep_place_for,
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
        trust_underlay_finalizers=settings.trust_underlay_finalizers,
        trusted_namespaces=frozenset(settings.trusted_namespaces),
        cluster_domain=settings.cluster_domain,
        fail_open_rules=frozenset(settings.fail_open_rules),
        provider_budget=settings.provider_budget,
        wait_budget=max(BURST_SECONDS, settings.provider_budget),
        call_timeout=settings.call_timeout,
        wait_for_offers=settings.retry_on_no_offers and not settings.fallback_on_no_offers,
        lease=settings.lease or "",
        host=settings.scheduler_host or socket.gethostname(),
        max_cache_age=settings.max_cache_age,
        shortlist=settings.shortlist,
        ignored_drivers=frozenset(settings.ignored_drivers),
        shared_pools=settings.shared_pools,
        headroom=Headroom(*settings.headroom),
        packing=settings.packing,
        capacity_lag=settings.capacity_lag,
    )


def serve(settings: Settings) -> None:
    logs.configure(settings.log_level)
    for name in settings.ignored:
        log.warning("this Turnbuckle option has no effect here", setting=name)
    # Decoding makes short-lived objects by the million, and next to none of them form cycles.
    # Until the caches are filled, the limit is above all the pages that can be open at once.
    gc.set_threshold(500_000)
    daemon.run(_serve(settings), CredentialsError)


def _settle_collector() -> None:
    gc.freeze()  # So that it never walks the filled caches.
    gc.set_threshold(50_000, 20, 100)


async def _serve(settings: Settings) -> None:
    tls = None
    if settings.tls_cert_file and settings.tls_key_file:
        tls = RotatingTls(
            settings.tls_cert_file, settings.tls_key_file, settings.tls_client_ca_file
        )
    async with connect(settings.kubeconfig) as client:
        service = assemble(client, options_of(settings))
        app = make_app(service, settings.max_body_size)
        listeners = [listening(app, *settings.listen, tls.context if tls else None)]
        not_ready: Callable[[], str] = service.not_ready
        if (file := settings.scheduler_config_file) and (pipe := settings.scheduler_config_pipe):
            gate = SchedulerGate(file, pipe, service.not_ready, tls, settings.listen.port)
            listeners.append(gate.open())
            not_ready = gate.not_ready
        if settings.probe_listen:
            probes = make_probe_app(not_ready, service.context.metrics, app[BEFORE_SCRAPE])
            listeners.insert(0, listening(probes, *settings.probe_listen))
        await daemon.until_stopped(lambda: service.run(on_ready=_settle_collector), listeners)
