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
from extender.kube.retries import Retries, pause_after_disconnection, pause_asked_by

# Below kube-scheduler's httpTimeout, so that it hears why a bind failed.
USER_AGENT = "kube-placement-extender"
"""The API server also records it as the manager of the fields that we write."""
REQUEST_TIMEOUT = 8.0
CONNECTIONS = 512
CALLS_PER_NAMESPACE = 64
"""An admission webhook can make one namespace's calls hang, and the rest need connections too."""
UNREACHABLE = 0
JSON = "application/json"
_MOVED_ON = (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND)
"""The object has changed or gone, perhaps by our earlier attempt. Callers read it again."""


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

    async def delete(self, path: str, uid: str, **options: Any) -> Json:
        """Refused with a conflict if another object has taken the name."""
        return await self._call("DELETE", path, body={"preconditions": {"uid": uid}, **options})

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

    async def dry_run(
        self, method: str, path: str, body: Json | list[Json], patch_style: str = ""
    ) -> Json:
        """What a write would store, after strict validation and admission. It stores nothing."""
        query = {"dryRun": "All", "fieldValidation": "Strict"}
        media = f"application/{patch_style}-patch+json" if patch_style else JSON
        return await self._call(method, path, query=query, body=body, media=media, timeout=35)

    async def time(self) -> float:
        """By the API server's clock, to the second."""
        async with self._open(Retries("GET", REQUEST_TIMEOUT), "/version") as reply:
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
        async with self._open(Retries("GET", timeout), path, query) as response:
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
        retries = Retries("GET", REQUEST_TIMEOUT)
        async with self._open(retries, path, query, timeout=limits) as response:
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
        retries = Retries(method, timeout)  # The wait for a slot counts too.
        try:
            async with (
                asyncio.timeout(timeout),
                slots,
                self._open(retries, path, query, body, media) as response,
            ):
                return _reply_in(await response.read())
        except TimeoutError as error:
            raise Silence from error

    @contextlib.asynccontextmanager
    async def _open(
        self,
        retries: Retries,
        path: str,
        query: Mapping[str, str] | None = None,
        body: Json | list[Json] | None = None,
        media: str = JSON,
        timeout: ClientTimeout | None = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """The first successful reply. Every attempt sends the same body, preconditions and all.

        A write that got a 5xx may have been applied. If its retry is refused, the 5xx is raised,
        since the refusal would tell the caller that nothing was written.
        """
        access, data = self._access, None if body is None else json.dumps(body)
        in_doubt: ApiError | None = None
        while True:
            handed_over = False
            try:
                credentials = await access.current()
                async with self._session.request(
                    retries.method,
                    access.server + path,
                    params=query,
                    headers=[*credentials.headers, ("Content-Type", media)],
                    data=data,
                    timeout=timeout or ClientTimeout(retries.time_left()),
                    ssl=credentials.tls,
                    server_hostname=access.server_name,
                    proxy=access.http_proxy,
                ) as response:
                    if handed_over := response.ok:
                        yield response
                        return
                    if response.status == HTTPStatus.UNAUTHORIZED:
                        access.were_refused()
                    failure = await _failure(response)
                    pause = pause_asked_by(response)
            except TimeoutError as error:
                raise Silence from error
            except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
                failure = ApiError(UNREACHABLE, f"cannot reach the API server: {_cause(error)}")
                if handed_over:
                    raise failure from error
                pause = pause_after_disconnection(retries.method, error)
            if pause is None or not await retries.wait(pause):
                raise failure if not in_doubt or failure.status in _MOVED_ON else in_doubt
            if retries.method != "GET" and failure.status != HTTPStatus.TOO_MANY_REQUESTS:
                in_doubt = failure


def _cause(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientHttpProxyError):  # Its text has the proxy's password.
        return f"the proxy answered {error.status} {error.message}"
    return str(error)


def _reply_in(body: bytes | bytearray) -> Json:
    reply = salvage(body)
    if not isinstance(reply, dict):
        raise ApiError(UNREACHABLE, "the API server's reply is not a JSON object")
    return reply


async def _failure(response: aiohttp.ClientResponse) -> ApiError:
    message = await response.text(errors="replace")
    with contextlib.suppress(orjson.JSONDecodeError, KeyError, TypeError):
        message = str(orjson.loads(message)["message"])
    return ApiError(response.status, message.strip()[:500], pause_asked_by(response) or 0)


def _connector(access: Access) -> aiohttp.TCPConnector:
    if not (proxy := access.socks_proxy):
        return aiohttp.TCPConnector(limit=CONNECTIONS)
    from extender.kube.socks import SocksConnector  # Rarely needed, and slow to import.

    return SocksConnector(proxy, CONNECTIONS)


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
        paths = [files] if kubeconfig and kubeconfig.exists() else files.split(os.pathsep)
        target = in_cluster() if in_pod else from_files(paths, context)
        access = Access(target)
        await access.load()
    except Exception as error:  # A malformed file or a plugin can cause any.
        source = "in-cluster credentials" if in_pod else f"kubeconfig {files}"
        raise CredentialsError(f"{source}: {' '.join(str(error).split())}") from error
    async with aiohttp.ClientSession(
        connector=_connector(access),
        headers={"User-Agent": USER_AGENT, "Accept": JSON},
        skip_auto_headers=() if access.compression else ("Accept-Encoding",),
        cookie_jar=aiohttp.DummyCookieJar(),
        read_bufsize=2**21,
    ) as session:
        yield KubeClient(session, access, target.namespace)
