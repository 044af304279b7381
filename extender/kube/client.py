"""Raw JSON calls through kubernetes-asyncio, which supplies credentials and TLS.

Its generated models are bypassed: they decode slowly, and fail on a Binding's reply.
"""

import asyncio
import contextlib
import os
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any
from urllib.request import getproxies
from weakref import WeakValueDictionary

import aiohttp
import orjson
import structlog
from kubernetes_asyncio import config
from kubernetes_asyncio.client import ApiClient, Configuration
from kubernetes_asyncio.config import incluster_config, kube_config

from extender.kube.fields import Json
from extender.kube.outline import ItemSplitter, salvage

log = structlog.get_logger()

# Below kube-scheduler's httpTimeout, so that it hears why a bind failed.
REQUEST_TIMEOUT = 8.0
CONNECTIONS = 512
CALLS_PER_NAMESPACE = 64
"""An admission webhook can make one namespace's calls hang, and the rest need connections too."""
UNREACHABLE = 0
JSON = "application/json"
ACCOUNT_FOLDER = Path(incluster_config.SERVICE_TOKEN_FILENAME).parent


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
    def __init__(self, api: ApiClient, namespace: str) -> None:
        self.namespace = namespace
        """That of our pod, or of the kubeconfig's context."""
        self._api: Any = api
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

    async def json_patch(self, path: str, steps: list[Json]) -> Json:
        return await self._call("PATCH", path, body=steps, media="application/json-patch+json")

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
        async with self._open("GET", path, query, None, timeout) as response:
            async for chunk in response.content.iter_any():
                for item in splitter.feed(chunk):
                    await take(salvage(item))
        return _reply_in(splitter.envelope)

    async def watch(
        self, path: str, query: Mapping[str, str], silence: float
    ) -> AsyncGenerator[Any, None]:
        """The events of one watch request. Raises Silence after `silence` quiet seconds."""
        query = {**query, "watch": "true"}
        async with self._open("GET", path, query, None, (REQUEST_TIMEOUT, silence)) as response:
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
                self._open(method, path, query, body, timeout, media) as response,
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
        timeout: float | tuple[float, float],
        media: str = JSON,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            response = await self._api.call_api(
                path,
                method,
                query_params=list((query or {}).items()),
                header_params={"Accept": JSON, "Content-Type": media},
                body=body,
                auth_settings=["BearerToken"],
                _preload_content=False,
                _request_timeout=timeout,
            )
            async with response:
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
async def connect(kubeconfig: Path | None, context: str | None = None) -> AsyncIterator[KubeClient]:
    """Use the given file, else $KUBECONFIG, else the pod's own account, else ~/.kube/config."""
    configuration = Configuration()
    configuration.connection_pool_maxsize = CONNECTIONS
    loader, namespace = None, "default"
    # Looking for a proxy costs each request two trips to a thread, so do it only if one is set.
    configuration.trust_env = bool(getproxies().keys() & {"http", "https"})
    files = str(kubeconfig or os.environ.get("KUBECONFIG", ""))
    in_cluster = not files and not context and "KUBERNETES_SERVICE_HOST" in os.environ
    files = files or "~/.kube/config"
    try:
        if in_cluster:
            config.load_incluster_config(configuration)
            with contextlib.suppress(FileNotFoundError):  # A hand-made volume may lack it.
                namespace = (ACCOUNT_FOLDER / "namespace").read_text().strip()
        elif any(Path(file).expanduser().is_file() for file in files.split(os.pathsep)):
            loader = await config.load_kube_config(
                files, context, client_configuration=configuration, persist_config=False
            )
        else:
            raise FileNotFoundError("no such file; name one with --kubeconfig")
        api = ApiClient(configuration)
    except Exception as error:  # The loader lets whatever a malformed file causes escape.
        source = "in-cluster credentials" if in_cluster else f"kubeconfig {files}"
        raise CredentialsError(f"{source}: {' '.join(str(error).split())}") from error
    api.user_agent = "kube-placement-extender"
    renewal = asyncio.create_task(_renew_token(loader, configuration))
    try:
        chosen = loader.current_context["context"] if loader and loader.current_context else {}
        yield KubeClient(api, chosen.get("namespace") or namespace)
    finally:
        renewal.cancel()
        await api.close()


async def _renew_token(
    loader: kube_config.KubeConfigLoader | None, configuration: Configuration
) -> None:
    # Only a kubeconfig's tokens need this: the library re-reads an in-cluster one by itself.
    while loader and "BearerToken" in configuration.api_key:
        try:
            return await kube_config.refresh_token(loader, configuration)
        except Exception as error:  # An exec plugin can fail in any way, and recover.
            log.warning("cannot renew the API token", error=str(error))
    return None
