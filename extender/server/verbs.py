"""One thin handler per verb."""

from http import HTTPStatus
from typing import Any, cast

import orjson
import structlog
from aiohttp import web
from aiohttp.typedefs import Handler

from extender.pods.plugin import BindError
from extender.pods.service import PodService
from extender.server import replies, wire
from extender.server.encoding import reply

log = structlog.get_logger()


class NotReady(Exception):
    """The caches cannot be trusted, or another scheduler leads."""


@web.middleware
async def errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except NotReady as error:
        # kube-scheduler shows the Error of a 200, but only these two replies have the field.
        has_error_field = request.path in ("/filter", "/bind")
        status = HTTPStatus.OK if has_error_field else HTTPStatus.SERVICE_UNAVAILABLE
        return reply({"Error": str(error)}, status)
    except web.HTTPRequestEntityTooLarge:
        status = HTTPStatus.REQUEST_ENTITY_TOO_LARGE
        cause = f"the body is too large: the limit is {request.client_max_size} bytes (maxBodySize)"
    except (wire.BadRequest, web.RequestPayloadError, ConnectionResetError) as error:
        status, cause = HTTPStatus.BAD_REQUEST, str(error)
    except orjson.JSONEncodeError:
        status, cause = HTTPStatus.BAD_REQUEST, "a node object is nested too deeply"
    # kube-scheduler drops the body of any other status, so the log is where people can see it.
    log.warning("bad request", path=request.path, error=cause)
    return reply({"Error": cause}, status)


class Verbs:
    def __init__(self, service: PodService) -> None:
        self._service = service
        self._last_filter: tuple[bytes, wire.NodesRequest] | None = None

    async def _read(self, request: web.Request, model: type[wire.Request]) -> wire.Request:
        if (request.content_length or 0) > request.client_max_size:
            raise web.HTTPRequestEntityTooLarge(request.client_max_size, 0)
        body = await request.read()
        # When filter passes every node, prioritize is sent the very same bytes.
        last_body, last_call = self._last_filter or (None, None)
        self._last_filter = None
        repeated = isinstance(last_call, model) and body == last_body
        call = cast(wire.Request, last_call) if repeated else wire.decode(body, model)
        if cause := self._service.cannot_answer():
            raise NotReady(cause)
        return call

    async def filter(self, request: web.Request) -> web.Response:
        call = await self._read(request, wire.NodesRequest)
        result = await self._service.pipeline.filter(call.pod, call.names)
        if not call.nodes:  # Whole nodes are too large to keep.
            self._last_filter = await request.read(), call
        body: dict[str, Any] = {
            "Nodes": None,
            "NodeNames": replies.name_list(result.passed),
            "FailedNodes": {},
            "FailedAndUnresolvableNodes": result.refused,
            "Error": result.error,
        }
        if call.nodes and call.node_names is None:
            passed = set(result.passed)
            offered = zip(call.names, call.nodes.items, strict=True)
            body["Nodes"] = {"items": [node for name, node in offered if name in passed]}
            body["NodeNames"] = None
        return reply(body)

    async def prioritize(self, request: web.Request) -> web.Response:
        call = await self._read(request, wire.NodesRequest)
        scores = await self._service.pipeline.prioritize(call.pod, call.names)
        return web.Response(
            body=replies.host_scores(call.names, scores), content_type="application/json"
        )

    async def preempt(self, request: web.Request) -> web.Response:
        call = await self._read(request, wire.PreemptRequest)
        kept = await self._service.pipeline.preempt(call.pod, list(call.victims))
        return reply({"NodeNameToMetaVictims": {name: call.victims[name] for name in kept}})

    async def bind(self, request: web.Request) -> web.Response:
        call = await self._read(request, wire.BindRequest)
        key = f"{call.namespace}/{call.name}"
        try:
            await self._service.binder.bind(key, call.uid, call.node)
        except BindError as error:
            log.warning("cannot bind", pod=key, node=call.node, error=str(error))
            return reply({"Error": f"cannot bind pod {key} to {call.node}: {error}"})
        return reply({"Error": ""})
