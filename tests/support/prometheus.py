"""A real Prometheus on loopback, from the PATH."""

import contextlib
import shutil

import aiohttp
import orjson
import pytest
from yarl import URL

from extender.sandbox.process import Process, free_port
from tests.support.waiting import eventually

needs_prometheus = pytest.mark.skipif(
    not shutil.which("prometheus"), reason="prometheus is not on the PATH"
)


@contextlib.asynccontextmanager
async def scraping(metrics_url, folder):
    """Yields a function that returns a query's labels and values. It raises on a bad query."""
    target = {"targets": [URL(metrics_url).authority]}
    job = {"job_name": "extender", "scrape_interval": "1s", "static_configs": [target]}
    (folder / "prometheus.json").write_bytes(orjson.dumps({"scrape_configs": [job]}))
    address = f"127.0.0.1:{free_port()}"
    command = [
        "prometheus",
        f"--config.file={folder / 'prometheus.json'}",
        f"--storage.tsdb.path={folder / 'tsdb'}",
        f"--web.listen-address={address}",
    ]
    process = Process("prometheus", command, folder)

    async def is_ready():
        process.check()
        with contextlib.suppress(aiohttp.ClientConnectionError):
            async with aiohttp.request("GET", f"http://{address}/-/ready") as response:
                return response.ok

    async def query(expression):
        url = f"http://{address}/api/v1/query"
        async with aiohttp.request("POST", url, data={"query": expression}) as response:
            assert response.ok, await response.text()
            found = (await response.json())["data"]["result"]
        return [(each["metric"], float(each["value"][1])) for each in found]

    process.start()
    try:
        await eventually(is_ready, "Prometheus to be ready")
        yield query
    finally:
        process.kill()
