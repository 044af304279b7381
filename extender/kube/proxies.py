"""Which proxy leads to an API server, by Go's rules: aiohttp's own lack address ranges."""

import contextlib
import ipaddress
from collections.abc import Mapping

from yarl import URL

SOCKS_SCHEMES = ("socks5", "socks5h")
"""Go lets the proxy resolve the server's name with either."""
_SCHEMES = ("http", "https", *SOCKS_SCHEMES)


def parse_proxy(text: str, source: str) -> URL:
    """Raises ValueError, which does not repeat the address: it may hold a password."""
    with contextlib.suppress(ValueError):
        if (url := URL(text)).scheme in _SCHEMES and url.host:
            return url
    raise ValueError(f"{source} must be an http://, https:// or socks5:// address")


def proxy_for(server: URL, environ: Mapping[str, str]) -> URL | None:
    def variable(name: str) -> str:
        return environ.get(name.upper()) or environ.get(name, "")

    proxy = variable(f"{server.scheme}_proxy")
    exempt = f"localhost,127.0.0.0/8,::1,{variable('no_proxy')}".lower().split(",")
    if not proxy or any(_covers(each.strip(), server) for each in exempt):
        return None
    address = proxy if "://" in proxy else f"http://{proxy}"
    return parse_proxy(address, f"${server.scheme.upper()}_PROXY")


def _covers(entry: str, server: URL) -> bool:
    host = server.host or ""
    entry = entry.removesuffix(f":{server.port}")
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip("[]"), strict=False)
    if entry.startswith((".", "*.")):
        return host.endswith(entry.removeprefix("*"))
    return entry in ("*", host) or (bool(entry) and host.endswith(f".{entry}"))
