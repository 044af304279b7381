"""A running `extender proxmox serve`, with the methods of the service behind it."""

import ssl
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

import aiohttp
import orjson
from yarl import URL

from extender.engine.verdicts import NodeResult, Verdict
from extender.errors import CommandError
from extender.kube.fields import FieldError, Fields, Json
from extender.machines.proxmox.answer import Answer
from extender.machines.proxmox.errors import Refused
from extender.machines.proxmox.request import Request

TIMEOUT = 65.0


def _verdicts(reply: Fields) -> list[Verdict]:
    return [
        Verdict(
            each.flag("passes"),
            [
                NodeResult(node.text("name"), node.text("figures"), node.data.get("score"))
                for node in each.children("nodes")
            ],
            *map(each.text, ("rule", "reason", "waitsFor", "remedy")),
        )
        for each in reply.children("verdicts")
    ]


class Remote:
    """Raises Refused, FieldError for a reply that is not ours, and else CommandError."""

    def __init__(
        self, session: aiohttp.ClientSession, url: str, token: str, tls: ssl.SSLContext
    ) -> None:
        self._session = session
        self._url = url.rstrip("/").removesuffix("/placements")
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._tls = tls

    async def place(self, request: Request, *, dry_run: bool) -> Answer:
        body = request.model_dump(mode="json", by_alias=True, exclude_defaults=True)
        reply = await self._call("POST", "", body, dryRun="true" if dry_run else None)
        where = reply.required_text("node"), reply.integer("vmid"), reply.text("storage")
        full_clone = reply.flag("fullClone") if "fullClone" in reply.data else None
        return Answer(*where, _verdicts(reply), list(reply.texts("notes")), full_clone)

    async def release(self, name: str, cluster: str | None) -> None:
        await self._call("DELETE", f"/{quote(name, safe='')}", None, cluster=cluster)

    async def placements(self, cluster: str | None) -> list[Json]:
        reply = await self._call("GET", "", None, cluster=cluster)
        return [each.data for each in reply.children("placements")]

    async def _call(self, method: str, path: str, body: Any, **query: str | None) -> Fields:
        try:
            async with self._session.request(
                method,
                URL(f"{self._url}/placements{path}", encoded=True),
                params={key: value for key, value in query.items() if value},
                json=body,
                headers=self._headers,
                ssl=self._tls,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=TIMEOUT),
            ) as response:
                reply = Fields(orjson.loads(await response.read() or b"{}"))
        except TimeoutError as error:
            raise CommandError(f"{self._url} did not answer in {TIMEOUT:g} s") from error
        except aiohttp.ClientError as error:
            raise CommandError(f"cannot reach {self._url}: {error.__cause__ or error}") from error
        except orjson.JSONDecodeError as error:
            raise FieldError(f"it answered {response.status}, and not with JSON") from error
        if response.status == HTTPStatus.CONFLICT:
            raise Refused(reply.text("error"), _verdicts(reply))
        if response.status not in (HTTPStatus.OK, HTTPStatus.NO_CONTENT):
            raise CommandError(reply.text("error") or f"{self._url} answered {response.status}")
        return reply
