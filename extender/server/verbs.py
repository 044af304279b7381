"""One thin handler per verb."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from http import HTTPStatus
from typing import Any, TypeVar

import structlog
from aiohttp import web

from extender.engine.nodes import Values
from extender.kube.client import REQUEST_TIMEOUT
from extender.kube.outline import TooLarge
from extender.kube.retries import retries_within
from extender.pods.framework.plugin import BindError
from extender.pods.scheduling.service import PodService
from extender.server import replies, wire
from extender.server.encoding import reply

log = structlog.get_logger()

BODY_TIMEOUT = 30.0


class NotReady(Exception):
    """The caches cannot be trusted, or another scheduler leads."""


FORESEEN = (
    NotReady,
    web.HTTPRequestEntityTooLarge,
    TooLarge,
    TimeoutError,
    wire.BadRequest,
    web.RequestPayloadError,
    ConnectionResetError,
)


def error_reply(request: web.Request, error: Exception) -> web.Response:
    """For one that is foreseen."""
    status, cause = HTTPStatus.BAD_REQUEST, str(error)
    match error:
        case NotReady():
            # kube-scheduler shows the Error of a 200, but only these two replies have the field.
            has_error_field = request.path in ("/filter", "/bind")
            status = HTTPStatus.OK if has_error_field else HTTPStatus.SERVICE_UNAVAILABLE
            return reply({"Error": cause}, status)
        case web.HTTPRequestEntityTooLarge():
            status, limit = HTTPStatus.REQUEST_ENTITY_TOO_LARGE, request.client_max_size
            cause = f"the body is too large: the limit is {limit} bytes (maxBodySize)"
        case TooLarge():
            status, cause = HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"the body is too large: {error}"
        case TimeoutError():
            status, cause = HTTPStatus.REQUEST_TIMEOUT, f"a large call took over {BODY_TIMEOUT:g} s"
    # kube-scheduler drops the body of any other status, so the log is where people can see it.
    log.warning("bad request", path=request.path, error=cause)
    return reply({"Error": cause}, status)


Body = bytes | bytearray
Call = TypeVar("Call")
ScoreForm = Callable[[Sequence[str], Values], bytes]
Answer = Callable[[web.Request, Body], Awaitable[web.StreamResponse]]


class Verbs:
    def __init__(self, service: PodService) -> None:
        self._service = service
        self._last_filter: tuple[Body, wire.ExtenderArgs] | None = None
        self._large_call = asyncio.Lock()

    async def serve(self, answer: Answer, request: web.Request) -> web.StreamResponse:
        """Large calls go one at a time, from their first byte to their reply's last."""
        limit, declared = request.client_max_size, request.content_length
        if declared and declared > limit:
            raise web.HTTPRequestEntityTooLarge(limit, 0)
        if declared and declared <= wire.SMALL_BODY:
            if request.content.is_eof():  # As usual, and aiohttp's loop is slower than decoding.
                return await answer(request, request.content.read_nowait())
            return await answer(request, await request.read())
        body = bytearray()  # aiohttp's own reading would make a second copy.
        async with contextlib.AsyncExitStack() as stack:
            while chunk := await request.content.readany():
                if len(body) + len(chunk) > limit:
                    raise web.HTTPRequestEntityTooLarge(limit, 0)
                if len(body) <= wire.SMALL_BODY < len(body) + len(chunk):
                    await stack.enter_async_context(self._large_call)
                    await stack.enter_async_context(asyncio.timeout(BODY_TIMEOUT))
                body += chunk
            return await answer(request, body)

    def _offer(self, body: Body) -> wire.ExtenderArgs:
        # When filter passes every node, prioritize is sent the very same bytes.
        last, self._last_filter = self._last_filter, None
        if last and last[0] == body:
            return self._if_ready(last[1])
        return self._if_ready(wire.decode_offer(body))

    def _if_ready(self, call: Call) -> Call:
        if cause := self._service.cannot_answer():
            raise NotReady(cause)
        return call

    async def filter(self, request: web.Request, body: Body) -> web.StreamResponse:
        call = self._offer(body)
        result = await self._service.pipeline.filter(call.pod, call.names)
        if len(body) <= wire.SMALL_BODY:
            self._last_filter = body, call
        verdicts: dict[str, Any] = {
            "FailedNodes": {},
            "FailedAndUnresolvableNodes": result.refused,
            "Error": "",
        }
        if call.whole_nodes is not None:
            passed = set(result.passed)
            nodes = (node.json for node in call.whole_nodes if node.name in passed)
            return await replies.stream_nodes(request, nodes, {"NodeNames": None, **verdicts})
        return reply({"Nodes": None, "NodeNames": result.passed, **verdicts})

    async def prioritize(self, form: ScoreForm, _request: web.Request, body: Body) -> web.Response:
        call = self._offer(body)
        scores = await self._service.pipeline.prioritize(call.pod, call.names)
        return web.Response(body=form(call.names, scores), content_type="application/json")

    async def preempt(self, _request: web.Request, body: Body) -> web.Response:
        call = self._if_ready(wire.decode(body, wire.PreemptRequest))
        kept = await self._service.pipeline.preempt(call.pod, list(call.victims))
        return reply({"NodeNameToMetaVictims": {name: call.victims[name] for name in kept}})

    async def bind(self, _request: web.Request, body: Body) -> web.Response:
        call = self._if_ready(wire.decode(body, wire.BindRequest))
        key = f"{call.namespace}/{call.name}"
        try:
            with retries_within(REQUEST_TIMEOUT):  # None once kube-scheduler may have given up.
                await self._service.binder.bind(key, call.uid, call.node)
        except BindError as error:
            log.warning("cannot bind", pod=key, node=call.node, error=str(error))
            return reply({"Error": f"cannot bind pod {key} to {call.node}: {error}"})
        return reply({"Error": ""})
