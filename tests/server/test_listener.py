"""Calls that skip the router are answered as the router would have them answered."""

import aiohttp
import pytest
from aiohttp import web

from extender.sandbox.process import free_port
from extender.server.listener import listening


async def echo(request):
    return web.Response(body=await request.read())


async def name(request):
    return web.Response(text=request.match_info["name"])


async def refuse(_request):
    raise web.HTTPConflict(text="taken")


async def call(method, path, middlewares=(), **options):
    app, port = web.Application(middlewares=middlewares), free_port()
    app.add_routes([web.post("/echo", echo), web.post("/n/{name}", name), web.post("/no", refuse)])
    url = f"http://127.0.0.1:{port}{path}"
    async with (
        listening(app, "127.0.0.1", port),
        aiohttp.request(method, url, data=b"sent", **options) as response,
    ):
        return response.status, await response.text()


@pytest.mark.parametrize(
    ("method", "path", "expected"),
    [
        ("POST", "/echo", (200, "sent")),
        ("POST", "/echo?timeout=1", (200, "sent")),
        ("POST", "/n/a", (200, "a")),
        ("POST", "/no", (409, "taken")),
        ("PUT", "/echo", (405, "405: Method Not Allowed")),
        ("POST", "/other", (404, "404: Not Found")),
    ],
)
async def test_routes(method, path, expected):
    assert await call(method, path) == expected


async def test_a_client_that_waits_for_leave_to_send_gets_it():
    assert await call("POST", "/echo", expect100=True) == (200, "sent")


async def test_a_middleware_sees_every_call():
    @web.middleware
    async def deny(_request, handler):
        return web.Response(status=403, text="denied")

    assert await call("POST", "/echo", [deny]) == (403, "denied")
