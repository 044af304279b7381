"""The routes."""

from http import HTTPStatus

from aiohttp import web
from prometheus_client.aiohttp import make_aiohttp_handler

from extender.pods.service import PodService
from extender.server.verbs import Verbs, errors_as_json


def make_app(service: PodService, max_body_size: int) -> web.Application:
    async def healthz(_request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(_request: web.Request) -> web.Response:
        if cause := service.not_ready():
            return web.Response(text=f"{cause}\n", status=HTTPStatus.SERVICE_UNAVAILABLE)
        return web.Response(text="ok\n")

    verbs = Verbs(service)
    app = web.Application(client_max_size=max_body_size, middlewares=[errors_as_json])
    app.add_routes(
        [
            web.post("/filter", verbs.filter),
            web.post("/prioritize", verbs.prioritize),
            web.post("/preempt", verbs.preempt),
            web.post("/bind", verbs.bind),
            web.get("/healthz", healthz),
            web.get("/readyz", readyz),
            web.get("/metrics", make_aiohttp_handler(service.context.metrics)),
        ]
    )
    return app
