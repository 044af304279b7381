"""The routes of `extender proxmox serve`."""

import asyncio
import hmac
from collections.abc import Iterable
from http import HTTPStatus

from aiohttp import web
from aiohttp.typedefs import Handler

from extender.engine.verdicts import Verdict
from extender.kube.fields import Json
from extender.machines.proxmox.answer import Answer
from extender.machines.proxmox.errors import BadField, Refused, Unavailable
from extender.machines.proxmox.request import LARGEST_REQUEST, fields_in, read_request
from extender.machines.proxmox.service import ProxmoxService
from extender.server.encoding import reply
from extender.server.probes import probe_routes

BODY_TIMEOUT = 5.0


def _by_node(verdicts: Iterable[Verdict]) -> dict[str, str]:
    return {
        node.name: ": ".join(filter(None, [verdict.reason or "passes", node.figures]))
        for verdict in verdicts
        for node in verdict.nodes
    }


def answer_body(answer: Answer, *, explained: bool) -> Json:
    body: Json = {"node": answer.node, "vmid": answer.vmid, "storage": answer.storage}
    if answer.full_clone is not None:
        body["fullClone"] = answer.full_clone
    if answer.notes:
        body["notes"] = answer.notes
    if explained:
        body |= {"nodes": _by_node(answer.verdicts), "verdicts": answer.verdicts}
    return body


def refusal_body(refused: Refused) -> Json:
    reasons = _by_node(each for each in refused.verdicts if not each.passes)
    return {"error": str(refused), "nodes": reasons, "verdicts": refused.verdicts}


def _query(request: web.Request, known: str) -> str | None:
    """A mistyped dryRun must not make a real placement."""
    for key in request.query.keys() - {known}:
        raise BadField(ascii(key[:100])[1:-1], f"is not a query parameter; {known} is the only one")
    return request.query.get(known)


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except BadField as error:
        return reply({"error": str(error), "field": error.field}, HTTPStatus.BAD_REQUEST)
    except Refused as refused:
        return reply(refusal_body(refused), HTTPStatus.CONFLICT)
    except Unavailable as error:
        return reply({"error": str(error)}, HTTPStatus.SERVICE_UNAVAILABLE)
    except web.HTTPRequestEntityTooLarge as error:
        return reply({"error": f"the body is over {LARGEST_REQUEST} bytes"}, error.status)
    except (TimeoutError, web.RequestPayloadError, ConnectionResetError):
        cause = f"the body did not arrive whole within {BODY_TIMEOUT:g} s"
        return reply({"error": cause}, HTTPStatus.REQUEST_TIMEOUT)


def make_placements_app(service: ProxmoxService, bearer_token: str) -> web.Application:
    def guarded(handler: Handler) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            scheme, _, token = request.headers.get("Authorization", "").partition(" ")
            given = token.strip().encode(errors="replace") if scheme.lower() == "bearer" else b""
            if bearer_token and not hmac.compare_digest(given, bearer_token.encode()):
                body = {"error": "the bearer token is missing or wrong"}
                return reply(body, HTTPStatus.UNAUTHORIZED, **{"WWW-Authenticate": "Bearer"})
            # Any web page can make a browser post to loopback.
            if not bearer_token and "Origin" in request.headers:
                return reply({"error": "a browser needs a bearer token"}, HTTPStatus.FORBIDDEN)
            return await handler(request)

        return handle

    async def place(request: web.Request) -> web.Response:
        if (given := _query(request, "dryRun")) not in (None, "true", "false"):
            raise BadField("dryRun", "must be true or false")
        body, dry_run = await asyncio.wait_for(request.read(), BODY_TIMEOUT), given == "true"
        answer = await service.place(read_request(fields_in(body)), dry_run=dry_run)
        return reply(answer_body(answer, explained=dry_run))

    async def release(request: web.Request) -> web.Response:
        await service.release(request.match_info["name"], _query(request, "cluster"))
        return web.Response(status=HTTPStatus.NO_CONTENT)

    async def placements(request: web.Request) -> web.Response:
        return reply({"placements": await service.placements(_query(request, "cluster"))})

    app = web.Application(client_max_size=LARGEST_REQUEST, middlewares=[_errors_as_json])
    app.add_routes(
        [
            web.post("/placements", guarded(place)),
            web.get("/placements", guarded(placements)),
            web.delete("/placements/{name:.+}", guarded(release)),
            *probe_routes(service.not_ready, service.metrics),
        ]
    )
    return app
