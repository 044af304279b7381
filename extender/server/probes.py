"""Probes and metrics, which are safe to show to the network."""

from collections.abc import Awaitable, Callable
from http import HTTPStatus

from aiohttp import web
from prometheus_client import CollectorRegistry
from prometheus_client.aiohttp import make_aiohttp_handler

BeforeScrape = Callable[[], Awaitable[None]]
"""Brings up to date the metrics that take too long to work out within a scrape."""


def probe_routes(
    not_ready: Callable[[], str],
    metrics: CollectorRegistry,
    before_scrape: BeforeScrape | None = None,
) -> list[web.RouteDef]:
    expose = make_aiohttp_handler(metrics)

    async def scrape(request: web.Request) -> web.StreamResponse:
        if before_scrape:
            await before_scrape()
        return await expose(request)

    async def healthz(_request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(_request: web.Request) -> web.Response:
        if cause := not_ready():
            return web.Response(text=f"{cause}\n", status=HTTPStatus.SERVICE_UNAVAILABLE)
        return web.Response(text="ok\n")

    return [
        web.get("/healthz", healthz),
        web.get("/readyz", readyz),
        web.get("/metrics", scrape),
    ]


def make_probe_app(
    not_ready: Callable[[], str],
    metrics: CollectorRegistry,
    before_scrape: BeforeScrape | None = None,
) -> web.Application:
    app = web.Application()
    app.add_routes(probe_routes(not_ready, metrics, before_scrape))
    return app
