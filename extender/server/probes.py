"""Probes and metrics, which are safe to show to the network."""

from collections.abc import Callable
from http import HTTPStatus

from aiohttp import web
from prometheus_client import CollectorRegistry
from prometheus_client.aiohttp import make_aiohttp_handler


def probe_routes(not_ready: Callable[[], str], metrics: CollectorRegistry) -> list[web.RouteDef]:
    async def healthz(_request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(_request: web.Request) -> web.Response:
        if cause := not_ready():
            return web.Response(text=f"{cause}\n", status=HTTPStatus.SERVICE_UNAVAILABLE)
        return web.Response(text="ok\n")

    return [
        web.get("/healthz", healthz),
        web.get("/readyz", readyz),
        web.get("/metrics", make_aiohttp_handler(metrics)),
    ]


def make_probe_app(not_ready: Callable[[], str], metrics: CollectorRegistry) -> web.Application:
    app = web.Application()
    app.add_routes(probe_routes(not_ready, metrics))
    return app
