"""Raw JSON calls to the API server.

kubernetes-asyncio supplies the credentials. Its client is bypassed: its models decode slowly and
fail on a Binding's reply, and it can neither repeat a header nor change its certificate.
"""

import asyncio
import contextlib
import json
import os
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import aiohttp
import orjson
from aiohttp import ClientTimeout

from extender.kube.credentials import Access
from extender.kube.fields import Json
from extender.kube.kubeconfig import OWN_FILE, from_files, in_cluster
from extender.kube.outline import ItemSplitter, salvage

# Below kube-scheduler's httpTimeout, so that it hears why a bind failed.
REQUEST_TIMEOUT = 8.0
CONNECTIONS = 512
CALLS_PER_NAMESPACE = 64
"""An admission webhook can make one namespace's calls hang, and the rest need connections too."""
UNREACHABLE = 0
JSON = "application/json"


class CredentialsError(Exception):
    """There is no usable way to reach a cluster."""


class ApiError(Exception):
    """A call failed. `status` is the HTTP status, or UNREACHABLE if none came."""

    def __init__(self, status: int, message: str, retry_after: float = 0) -> None:
        super().__init__(f"{message} (HTTP {status})" if status else message)
        self.status = status
        self.retry_after = retry_after


class Silence(ApiError):
    """The API server did not answer in time."""

    def __init__(self) -> None:
        super().__init__(UNREACHABLE, "the API server did not answer in time")


class KubeClient:
    def __init__(self, session: aiohttp.ClientSession, access: Access, namespace: str) -> None:
        self.namespace = namespace
        """That of our pod, or of the kubeconfig's context."""
        self._session = session
        self._access = access
        self._slots: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    async def get(
        self, path: str, query: Mapping[str, str] | None = None, timeout: float = REQUEST_TIMEOUT
    ) -> Json:
        return await self._call("GET", path, query=query, timeout=timeout)

    async def create(self, path: str, body: Json) -> Json:
        return await self._call("POST", path, body=body)

    async def merge_patch(self, path: str, body: Json) -> Json:
        return await self._call("PATCH", path, body=body, media="application/merge-patch+json")

    async def strategic_patch(self, path: str, body: Json) -> Json:
        media = "application/strategic-merge-patch+json"
        return await self._call("PATCH", path, body=body, media=media)

    async def apply(self, path: str, body: Json) -> Json:
        """A server-side apply, which creates the object if it does not exist."""
        parts = {"metadata": {"name": path.rpartition("/")[2]}, **body}
        query, media = {"fieldManager": "kube-placement-extender"}, "application/apply-patch+yaml"
        return await self._call("PATCH", path, query=query, body=parts, media=media)

    async def json_patch(self, path: str, steps: list[Json]) -> Json:
        return await self._call("PATCH", path, body=steps, media="application/json-patch+json")

    async def time(self) -> float:
        """By the API server's clock, to the second."""
        async with self._open(
            "GET", "/version", None, None, ClientTimeout(REQUEST_TIMEOUT)
        ) as reply:
            return parsedate_to_datetime(reply.headers["Date"]).timestamp()

    async def list_page(
        self,
        path: str,
        query: Mapping[str, str],
        timeout: float,
        take: Callable[[Any], Awaitable[None]],
    ) -> Json:
        """Hands over each item as it arrives, since a page can be larger than our memory.

        Returns the rest of the page.
        """
        splitter = ItemSplitter()
        async with self._open("GET", path, query, None, ClientTimeout(timeout)) as response:
            async for chunk in response.content.iter_any():
                for item in splitter.feed(chunk):
                    await take(salvage(item))
        return _reply_in(splitter.envelope)

    async def watch(
        self, path: str, query: Mapping[str, str], silence: float
    ) -> AsyncGenerator[Any, None]:
        """The events of one watch request. Raises Silence after `silence` quiet seconds."""
        query = {**query, "watch": "true"}
        limits = ClientTimeout(connect=REQUEST_TIMEOUT, sock_read=silence)
        async with self._open("GET", path, query, None, limits) as response:
            begun: list[bytes] = []  # aiohttp's own lines have a limit, and objects have none.
            async for chunk in response.content.iter_any():
                *lines, rest = chunk.split(b"\n")
                for line in lines:
                    whole, begun = b"".join([*begun, line]), []
                    yield salvage(whole)
                begun.append(rest)
            if any(begun):
                raise ApiError(UNREACHABLE, "the watch broke off within an event")

    async def _call(
        self,
        method: str,
        path: str,
        *,
        query: Mapping[str, str] | None = None,
        body: Json | list[Json] | None = None,
        timeout: float = REQUEST_TIMEOUT,
        media: str = JSON,
    ) -> Json:
        namespace = path.partition("/namespaces/")[2].partition("/")[0]
        slots = self._slots.setdefault(namespace, asyncio.Semaphore(CALLS_PER_NAMESPACE))
        try:
            async with (
                asyncio.timeout(timeout),
                slots,
                self._open(method, path, query, body, ClientTimeout(), media) as response,
            ):
                return _reply_in(await response.read())
        except TimeoutError as error:
            raise Silence from error

    @contextlib.asynccontextmanager
    async def _open(
        self,
        method: str,
        path: str,
        query: Mapping[str, str] | None,
        body: Json | list[Json] | None,
        timeout: ClientTimeout,
        media: str = JSON,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            access, credentials = self._access, await self._access.current()
            async with self._session.request(
                method,
                access.server + path,
                params=query,
                headers=[*credentials.headers, ("Content-Type", media)],
                data=None if body is None else json.dumps(body),
                timeout=timeout,
                ssl=credentials.tls,
                server_hostname=access.server_name,
                proxy=access.proxy,
            ) as response:
                if response.status == HTTPStatus.UNAUTHORIZED:
                    access.were_refused()
                if not response.ok:
                    raise await _failure(response)
                yield response
        except TimeoutError as error:
            raise Silence from error
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            raise ApiError(UNREACHABLE, f"cannot reach the API server: {error}") from error


def _reply_in(body: bytes | bytearray) -> Json:
    reply = salvage(body)
    if not isinstance(reply, dict):
        raise ApiError(UNREACHABLE, "the API server's reply is not a JSON object")
    return reply


async def _failure(response: aiohttp.ClientResponse) -> ApiError:
    message = await response.text(errors="replace")
    with contextlib.suppress(orjson.JSONDecodeError, KeyError, TypeError):
        message = str(orjson.loads(message)["message"])
    retry_after = response.headers.get("Retry-After", "")
    return ApiError(
        response.status, message.strip()[:500], int(retry_after) if retry_after.isdecimal() else 0
    )


@contextlib.asynccontextmanager
async def connect(
    kubeconfig: Path | None, context: str | None = None, *, as_a_person: bool = False
) -> AsyncIterator[KubeClient]:
    """Uses the given file, else $KUBECONFIG, else the pod's own account, else ~/.kube/config.

    For a person the last two change places, as they do for kubectl.
    """
    files = str(kubeconfig or os.environ.get("KUBECONFIG", ""))
    own_file = as_a_person and Path(OWN_FILE).expanduser().exists()
    in_pod = not (files or context or own_file) and "KUBERNETES_SERVICE_HOST" in os.environ
    files = files or OWN_FILE
    try:
        target = in_cluster() if in_pod else from_files(files.split(os.pathsep), context)
        access = Access(target)
        await access.load()
    except Exception as error:  # A malformed file or a plugin can cause any.
        source = "in-cluster credentials" if in_pod else f"kubeconfig {files}"
        raise CredentialsError(f"{source}: {' '.join(str(error).split())}") from error
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=CONNECTIONS),
        headers={"User-Agent": "kube-placement-extender", "Accept": JSON},
        cookie_jar=aiohttp.DummyCookieJar(),
        read_bufsize=2**21,
    ) as session:
        yield KubeClient(session, access, target.namespace)
