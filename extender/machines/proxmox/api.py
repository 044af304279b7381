"""The calls that we make to Proxmox. They only read."""

import contextlib
import ssl
from http import HTTPStatus
from typing import Any

import aiohttp
import orjson
from yarl import URL

from extender.kube.fields import Fields, Json
from extender.machines.proxmox.errors import Unavailable, lacking
from extender.machines.proxmox.ha_rules import HaRule, read_ha_rules
from extender.machines.proxmox.id_patterns import FIRST_ID, LAST_ID
from extender.machines.proxmox.inventory import LARGEST, Guest, Inventory, read_inventory

CALL_TIMEOUT = 15.0
LARGEST_REPLY = 64 * 2**20
RECENT_MINUTES = 5
_RANGE_FULL = "unable to get any free VMID"


class ProxmoxApi:
    """A call raises Unavailable, unless it says what it does instead."""

    def __init__(
        self, session: aiohttp.ClientSession, url: URL, token: str, tls: ssl.SSLContext
    ) -> None:
        self._session = session
        self._url = url
        self._headers = {"Authorization": f"PVEAPIToken={token}"}
        self._tls = tls

    async def inventory(self) -> Inventory:
        return read_inventory(self._data(*await self._get("cluster/resources")))

    async def next_id(self) -> int | None:
        """The lowest free id in the datacenter's range, if it has one. It reserves nothing."""
        response, body = await self._get("cluster/nextid")
        if not response.ok and _RANGE_FULL in f"{response.reason} {body!r}":
            return None
        found = str(self._data(response, body))
        if not (found.isdecimal() and len(found) < 10 and int(found) >= FIRST_ID):
            raise Unavailable(
                f"the reply to /cluster/nextid is not a vmid from {FIRST_ID} to {LAST_ID}: "
                f"{found[:40]!r}"
            )
        return int(found)

    async def id_limit(self) -> int:
        """The first id above the datacenter's range, or above all ids if Proxmox shows none."""
        with contextlib.suppress(Unavailable, ValueError):
            options = Fields(self._data(*await self._get("cluster/options")))
            return int(str(options.child("next-id").data.get("upper")))
        return LAST_ID + 1

    async def may_hide_guests(self) -> bool:
        """False if it does not say: one that fails to answer needs no further calls."""
        with contextlib.suppress(Unavailable, ValueError):
            by_path = Fields(self._data(*await self._get("access/permissions", path="/vms")))
            return not by_path.child("/vms").data.get("VM.Audit")  # 1 if it propagates.
        return False

    async def config(self, guest: Guest) -> Json:
        found = self._data(*await self._get(f"nodes/{guest.node}/{guest.type}/{guest.vmid}/config"))
        if not isinstance(found, dict):
            raise Unavailable(f"the configuration of {guest.vmid} is not an object")
        return found

    async def zfs_cache(self, node: str) -> int | None:
        """Its latest size. None if Proxmox does not say, as before 9.0."""
        with contextlib.suppress(Unavailable, ValueError, TypeError, AttributeError):
            rows = self._data(*await self._get(f"nodes/{node}/rrddata", timeframe="hour"))
            # There is a row for each minute, and the last few may not be filled in yet.
            for row in reversed(rows[-RECENT_MINUTES:]):
                if (size := row.get("arcsize")) is not None:
                    return int(min(float(size), LARGEST))
        return None

    async def ha_rules(self) -> dict[str, HaRule]:
        response, body = await self._get("cluster/ha/rules")
        if response.status == HTTPStatus.NOT_IMPLEMENTED:
            raise Unavailable("this Proxmox has no HA rules; they need version 9.0")
        if response.status == HTTPStatus.FORBIDDEN:
            raise Unavailable(f"cannot read the HA rules: {lacking('Sys.Audit on /')}")
        return read_ha_rules(self._data(response, body))

    async def is_taken(self, vmid: int) -> bool:
        """Unlike the inventory, this knows of guests that the token may not see."""
        response, body = await self._get("cluster/nextid", vmid=vmid)
        if response.status == HTTPStatus.BAD_REQUEST:
            return True
        self._data(response, body)
        return False

    async def _get(self, call: str, **query: int | str) -> tuple[aiohttp.ClientResponse, bytearray]:
        body = bytearray()
        try:
            async with self._session.get(
                self._url / call,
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
