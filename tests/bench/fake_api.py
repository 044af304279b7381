"""A stand-in API server. Arguments: port, nodes, volumes, pods, waiting pods."""

import asyncio
import itertools
import sys
from pathlib import Path

import orjson
import uvloop
from aiohttp import web

from extender.sandbox import objects
from extender.sandbox.api import API_VERSIONS, NAMESPACED, plural
from extender.sandbox.objects import GIB, merged
from extender.sandbox.pools import Pool, storage_node

NEW_CLAIMS = 50
port, NODES, volumes, pods, waiting = map(int, sys.argv[1:])
RECORDED_POD = orjson.loads((Path(__file__).parents[1] / "data/wire/filter.json").read_bytes())[
    "Pod"
]
mode = {"now": "quiet"}
versions = itertools.count(2)


def template(raw):
    """`@N@` stands for the object's number, `@NODE@` for its node and `@APP@` for its workload."""
    text = orjson.dumps(
        merged(raw, {"metadata": {"uid": f"{'0' * 30}@N@", "resourceVersion": "1"}})
    )
    return lambda n: (
        text.replace(b"@N@", b"%d" % n)
        .replace(b"@NODE@", b"n%d" % (n % NODES))
        .replace(b"@APP@", b"%d" % (n // 10))
    )


def running(claim):
    volumes = [{"name": "v", "persistentVolumeClaim": {"claimName": "c@N@"}}] if claim else None
    metadata = {"name": "p@N@", "labels": {"app": "app@APP@", "pod-template-hash": "h@APP@"}}
    spec = {"nodeName": "@NODE@", "volumes": volumes}
    return template(
        merged(RECORDED_POD, {"metadata": metadata, "spec": spec, "status": {"phase": "Running"}})
    )


def storage(n):
    pool = Pool((1000 + n % 100) * GIB, {f"v{v}": GIB for v in range(n, volumes, NODES)})
    return template(storage_node(f"n{n}", {"HDD": pool}))(n)


with_claim, without_claim = running(True), running(False)
to_bind = template(objects.pod("p0", "c0"))
too_large = template(objects.pod("p@N@", "new0"))
annotated = {
    "hwameistor.io/tolerations-annotations": orjson.dumps(
        RECORDED_POD["spec"]["tolerations"]
    ).decode()
}
bound = template(
    merged(objects.bound_claim("c@N@", GIB, "v@N@"), {"metadata": {"annotations": annotated}})
)


def claim(n):
    extra = n - volumes
    return (
        bound(n)
        if extra < 0
        else template(objects.claim(f"new{extra}", "1Gi" if extra else "9Ti"))(n)
    )


def pod(n):
    if n >= pods:
        return too_large(n)
    return (with_claim if n < volumes else without_claim)(n) if n else to_bind(n)


KINDS = {
    "Node": (NODES, template(objects.zoned_node("@NODE@", "zone"))),
    "LocalStorageNode": (NODES, storage),
    "StorageClass": (1, template(objects.storage_class())),
    "Pod": (pods + waiting, pod),
    "PersistentVolumeClaim": (volumes + NEW_CLAIMS + 1, claim),
    "PersistentVolume": (volumes, template(objects.persistent_volume("v@N@", GIB))),
    "LocalVolume": (volumes, template(objects.local_volume("v@N@", GIB, ["@NODE@"], group="g@N@"))),
    "LocalVolumeReplica": (volumes, template(objects.replica("v@N@", "@NODE@"))),
    "LocalVolumeGroup": (volumes, template(objects.volume_group("g@N@", ["c@N@"], ["@NODE@"]))),
}
COLLECTIONS = {plural(kind): each for kind, each in KINDS.items()}


async def serve(request):
    name = request.path.rpartition("/")[2]
    count, make = COLLECTIONS.get(name, (0, None))
    if "watch" in request.query:
        return await watch(request, make if name == "pods" else None)
    start = int(request.query.get("continue", 0))
    selector = request.query.get("fieldSelector", "")
    if name == "pods" and selector == "spec.nodeName=":
        start = max(start, pods)
    elif name == "pods" and selector.startswith("metadata.name="):
        start = int(selector.removeprefix("metadata.name=")[1:])
        count = min(start + 1, count)
    end = min(start + int(request.query.get("limit", count)), count)
    head = orjson.dumps({"resourceVersion": "1", "continue": str(end) if end < count else ""})
    items = b",".join(map(make, range(start, end))) if count else b""
    return web.Response(body=b'{"metadata":%b,"items":[%b]}' % (head, items))


async def watch(request, make_pod):
    response = web.StreamResponse()
    await response.prepare(request)
    loop = asyncio.get_running_loop()
    moment, end = loop.time(), loop.time() + int(request.query["timeoutSeconds"])
    while moment < end:
        if make_pod and mode["now"] == "relist":
            await response.write(b'{"type":"ERROR","object":{"code":410}}\n')
            break
        if make_pod and mode["now"] == "events":
            for version in itertools.islice(versions, 5):
                pod = make_pod(version * 7919 % pods).replace(b'"app":"', b'"app":"v%d' % version)
                await response.write(b'{"type":"MODIFIED","object":%b}\n' % pod)
        moment += 0.005 if make_pod and mode["now"] == "events" else 0.25
        await asyncio.sleep(moment - loop.time())
    return response


async def bind(_request):
    """The pod stays unbound, so that it can be bound again."""
    return web.json_response({})


async def review(_request):
    return web.json_response({"status": {"allowed": True}})


async def discover(request):
    served = (kind for kind, version in API_VERSIONS.items() if request.path.endswith(version))
    kinds = [{"kind": k, "name": plural(k), "namespaced": k in NAMESPACED} for k in served]
    return web.json_response({"resources": kinds})


async def dry_run(request):
    return web.json_response(await request.json())


async def not_found(_request):
    raise web.HTTPNotFound


async def set_mode(request):
    mode["now"] = request.match_info["mode"]
    return web.Response()


app = web.Application()
SETS = "/apis/apps/v1/namespaces/default/statefulsets"
app.add_routes([web.get("/api/v1", discover), web.get("/apis/apps/v1", discover)])
app.add_routes([web.get(SETS + "/{name}", not_found), web.post(SETS, dry_run)])
app.add_routes([web.post("/api/v1/namespaces/default/{plural}", dry_run)])
app.add_routes([web.post("/mode/{mode}", set_mode), web.get("/{path:.*}", serve)])
app.add_routes([web.post("/api/v1/namespaces/default/pods/p0/binding", bind)])
app.add_routes([web.post("/apis/authorization.k8s.io/v1/{reviews}", review)])
web.run_app(app, host="127.0.0.1", port=port, access_log=None, loop=uvloop.new_event_loop())
