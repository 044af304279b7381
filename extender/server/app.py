"""The routes."""

from http import HTTPStatus

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import Histogram
from prometheus_client.aiohttp import make_aiohttp_handler

from extender.pods.service import PodService
from extender.server.verbs import Verbs, errors_as_json

LATENCY_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10)


def make_probe_app(service: PodService) -> web.Application:
    """Probes and metrics alone, which are safe to show to the network."""
    app = web.Application()
    app.add_routes(_probe_routes(service))
    return app


def make_app(service: PodService, max_body_size: int) -> web.Application:
    latency = Histogram(
        "extender_verb_seconds",
        "Time to answer a verb.",
        ["verb"],
        buckets=LATENCY_BUCKETS,
        registry=service.context.metrics,
    )

    def timed(verb: str, handler: Handler) -> web.RouteDef:
        histogram = latency.labels(verb)

        async def handle(request: web.Request) -> web.StreamResponse:
            with histogram.time():
                return await handler(request)

        return web.post(f"/{verb}", handle)

    verbs = Verbs(service)
    app = web.Application(client_max_size=max_body_size, middlewares=[errors_as_json])
    app.add_routes(
        [
            timed("filter", verbs.filter),
            timed("prioritize", verbs.prioritize),
            timed("preempt", verbs.preempt),
            timed("bind", verbs.bind),
            *_probe_routes(service),
        ]
    )
    return app


def _probe_routes(service: PodService) -> list[web.RouteDef]:
    async def healthz(_request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(_request: web.Request) -> web.Response:
        if cause := service.not_ready():
            return web.Response(text=f"{cause}\n", status=HTTPStatus.SERVICE_UNAVAILABLE)
        return web.Response(text="ok\n")

    metrics = make_aiohttp_handler(service.context.metrics)
    return [web.get("/healthz", healthz), web.get("/readyz", readyz), web.get("/metrics", metrics)]
