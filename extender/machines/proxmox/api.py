"""The only two calls that we make to Proxmox."""

import ssl
from http import HTTPStatus
from typing import Any

import aiohttp
import orjson
from yarl import URL

from extender.machines.proxmox.errors import Unavailable
from extender.machines.proxmox.inventory import Inventory, read_inventory

CALL_TIMEOUT = 15.0
LARGEST_REPLY = 64 * 2**20


class ProxmoxApi:
    """Every call raises Unavailable."""

    def __init__(
        self, session: aiohttp.ClientSession, url: URL, token: str, tls: ssl.SSLContext
    ) -> None:
        self._session = session
        self._url = url
        self._headers = {"Authorization": f"PVEAPIToken={token}"}
        self._tls = tls

    async def inventory(self) -> Inventory:
        return read_inventory(self._data(*await self._get("resources")))

    async def next_id(self) -> int:
        """The lowest id that no guest has, within the datacenter's range. It reserves nothing."""
        found = str(self._data(*await self._get("nextid")))
        if not (found.isdecimal() and len(found) < 10):
            raise Unavailable(f"the reply to /cluster/nextid is not a vmid: {found[:40]!r}")
        return int(found)

    async def is_taken(self, vmid: int) -> bool:
        """Unlike the inventory, this knows of guests that the token may not see."""
        response, body = await self._get("nextid", vmid=vmid)
        if response.status == HTTPStatus.BAD_REQUEST:
            return True
        self._data(response, body)
        return False

    async def _get(self, name: str, **query: int) -> tuple[aiohttp.ClientResponse, bytearray]:
        body = bytearray()
        try:
            async with self._session.get(
                self._url / "cluster" / name,
                params=query,
                headers=self._headers,
                ssl=self._tls,
                allow_redirects=False,  # The token is meant for this server alone.
                timeout=aiohttp.ClientTimeout(total=CALL_TIMEOUT),
            ) as response:
                async for chunk in response.content.iter_any():
                    body += chunk
                    if len(body) > LARGEST_REPLY:
                        raise Unavailable(f"{self._url} sent over {LARGEST_REPLY >> 20} MiB")
        except aiohttp.ClientConnectorCertificateError as error:
            raise Unavailable(
                f"cannot verify {self._url}: {error.certificate_error}; "
                "give the cluster's CA (pve-root-ca.pem) as caFile"
            ) from error
        except TimeoutError as error:
            raise Unavailable(f"{self._url} did not answer in {CALL_TIMEOUT:g} s") from error
        except aiohttp.ClientResponseError as error:  # Its own text can hold our headers.
            raise Unavailable(f"{self._url} does not speak HTTP: {error.message}") from error
        except aiohttp.ClientError as error:
            raise Unavailable(f"cannot reach {self._url}: {error.__cause__ or error}") from error
        return response, body

    @staticmethod
    def _data(response: aiohttp.ClientResponse, body: bytearray) -> Any:
        # Proxmox gives its cause in the status line.
        answered = f"{response.url} answered {response.status} {response.reason}"
        if response.status == HTTPStatus.UNAUTHORIZED:
            raise Unavailable(f"{answered}: check the API token (USER@REALM!TOKENID=SECRET)")
        if response.status != HTTPStatus.OK:
            raise Unavailable(answered)
        try:
            return orjson.loads(body)["data"]
        except (orjson.JSONDecodeError, KeyError, TypeError) as error:
            raise Unavailable(f"{answered}, but not with Proxmox's JSON") from error
