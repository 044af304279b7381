import shutil
import ssl

import aiohttp
import pytest

from extender.sandbox import objects
from extender.sandbox.objects import GIB
from extender.sandbox.outcomes import placed
from tests.support.certificates import certificates


async def healthz(url, trusting, presenting):
    context = ssl.create_default_context(cafile=trusting / "ca.crt")
    if presenting:
        context.load_cert_chain(presenting / "client.crt", presenting / "client.key")
    async with (
        aiohttp.ClientSession() as session,
        session.get(f"{url}/healthz", ssl=context) as reply,
    ):
        return reply.status


async def test_mutual_tls_admits_the_scheduler_and_follows_rotation(cluster, tmp_path):
    old, new, live = (
        certificates(tmp_path / "old"),
        certificates(tmp_path / "new"),
        tmp_path / "live",
    )
    shutil.copytree(old, live)
    files = {"cert": "server.crt", "key": "server.key", "client-ca": "ca.crt"}
    await cluster.start(*(f"--tls-{k}-file={live / v}" for k, v in files.items()), scheduler=False)
    url = cluster.extender.url.replace("http:", "https:")
    tls = {
        "caFile": f"{old}/ca.crt",
        "certFile": f"{old}/client.crt",
        "keyFile": f"{old}/client.key",
    }
    cluster.plane.start_scheduler(
        url, lambda c: c["extenders"][0].update(enableHTTPS=True, tlsConfig=tls)
    )
    await cluster.add_nodes(3, 10)
    await cluster.storage.add_volume("data", GIB, ["n2"])
    await cluster.api.create(objects.pod("p", "data"))
    assert await placed(cluster.api, "p") == "n2"

    for stranger in (None, new):
        with pytest.raises(aiohttp.ClientError):
            await healthz(url, old, stranger)
    async with aiohttp.request("POST", f"{cluster.extender.probe_url}/bind") as reply:
        assert reply.status == 404

    shutil.copy(new / "server.crt", live)
    assert await healthz(url, old, old) == 200, "half a rotation changes nothing"
    shutil.copytree(new, live, dirs_exist_ok=True)
    assert await healthz(url, new, new) == 200
    for stranger in (None, old):
        with pytest.raises(aiohttp.ClientError):
            await healthz(url, new, stranger)
