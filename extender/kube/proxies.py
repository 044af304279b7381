"""Which proxy leads to an API server, by Go's rules: aiohttp's own lack address ranges."""

import contextlib
import ipaddress
from collections.abc import Mapping

from yarl import URL


def proxy_for(server: URL, environ: Mapping[str, str]) -> str | None:
    def variable(name: str) -> str:
        return environ.get(name.upper()) or environ.get(name, "")

    proxy = variable(f"{server.scheme}_proxy")
    exempt = f"localhost,127.0.0.0/8,::1,{variable('no_proxy')}".lower().split(",")
    if not proxy or any(_covers(each.strip(), server) for each in exempt):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _covers(entry: str, server: URL) -> bool:
    host = server.host or ""
    entry = entry.removesuffix(f":{server.port}")
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip("[]"), strict=False)
    if entry.startswith((".", "*.")):
        return host.endswith(entry.removeprefix("*"))
    return entry in ("*", host) or (bool(entry) and host.endswith(f".{entry}"))
