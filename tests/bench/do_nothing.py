"""The limit for any extender: it reads each request, accepts every node and scores none."""

import sys

import orjson
import uvloop
from aiohttp import web


async def filter_(request):
    names = orjson.loads(await request.read())["NodeNames"]
    return web.Response(body=orjson.dumps({"NodeNames": names}), content_type="application/json")


async def prioritize(request):
    orjson.loads(await request.read())
    return web.Response(body=b"[]", content_type="application/json")


app = web.Application(client_max_size=2**28)
app.add_routes([web.post("/filter", filter_), web.post("/prioritize", prioritize)])
web.run_app(
    app, host="127.0.0.1", port=int(sys.argv[1]), access_log=None, loop=uvloop.new_event_loop()
)
