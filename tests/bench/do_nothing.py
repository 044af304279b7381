"""The limit for any extender: it reads each request and accepts every node.

Arguments: the port, and `--no-scores` to answer prioritize with an empty list.
"""

import sys

import orjson
import uvloop
from aiohttp import web


async def filter_(request):
    names = orjson.loads(await request.read())["NodeNames"]
    return web.Response(body=orjson.dumps({"NodeNames": names}), content_type="application/json")


async def prioritize(request):
    names = orjson.loads(await request.read())["NodeNames"]
    scores = [] if "--no-scores" in sys.argv else [{"Host": name, "Score": 0} for name in names]
    return web.Response(body=orjson.dumps(scores), content_type="application/json")


app = web.Application(client_max_size=2**28)
app.add_routes([web.post("/filter", filter_), web.post("/prioritize", prioritize)])
web.run_app(
    app, host="127.0.0.1", port=int(sys.argv[1]), access_log=None, loop=uvloop.new_event_loop()
)
