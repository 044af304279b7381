"""Connections through a SOCKS5 proxy, such as `ssh -D` makes."""

from typing import Any

import aiohttp
from aiohttp.connector import Connection
from aiohttp_socks import ProxyConnectionError, ProxyConnector, ProxyError, ProxyTimeoutError
from yarl import URL

DEFAULT_PORT = 1080


class SocksConnector(ProxyConnector):
    """Lets the proxy resolve the server's name, as Go does, and fails with aiohttp's errors."""

    def __init__(self, proxy: URL, limit: int) -> None:
        super().__init__(
            host=str(proxy.host),
            port=proxy.explicit_port or DEFAULT_PORT,
            username=proxy.user,
            password=proxy.password,
            rdns=True,
            limit=limit,
        )

    async def connect(self, *args: Any, **kwargs: Any) -> Connection:
        try:
            return await super().connect(*args, **kwargs)
        except (ProxyError, ProxyConnectionError, ProxyTimeoutError, EOFError) as error:
            raise aiohttp.ClientConnectionError(f"SOCKS proxy: {error}") from error
