"""The Grafana dashboard: its layout, its ConfigMap, and its queries on a real Prometheus."""

import asyncio
import contextlib
import itertools
import math
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import msgspec
import orjson
import pytest
import yaml

from extender.pods.volumes.move_records import MOVES, Step
from extender.sandbox import objects
from extender.sandbox.api import Api
from extender.sandbox.objects import GIB
from extender.sandbox.pools import Pool, storage_node
from extender.sandbox.process import SandboxError
from tests.support.kubectl import MANIFESTS
from tests.support.prometheus import needs_prometheus, scraping
from tests.support.tools import CHART, HELM_3, HELM_4, documents, helm
from tests.support.waiting import eventually

TEXT = (MANIFESTS / "monitoring/dashboard.json").read_text()
DASHBOARD = orjson.loads(TEXT)
PANELS = {each["title"]: each for each in DASHBOARD["panels"] if each["type"] != "row"}
GRAFANA_VARIABLES = {"$__rate_interval": "2m", "$__range": "5m", "$__interval": "1s"}


def test_it_asks_its_questions_in_order_and_no_panel_covers_another():
    assert [each["title"] for each in DASHBOARD["panels"] if each["type"] == "row"] == [
        "Is placement working?",
        "Who waits, and why?",
        "Where is the room?",
        "When does it run out?",
    ]
    cells = [
        (x, y)
        for at in (each["gridPos"] for each in DASHBOARD["panels"])
        for x in range(at["x"], at["x"] + at["w"])
        for y in range(at["y"], at["y"] + at["h"])
    ]
    assert len(set(cells)) == len(cells) == 24 * (max(y for _, y in cells) + 1)
    assert {each["datasource"]["uid"] for each in PANELS.values()} == {"${datasource}"}
    assert [each["name"] for each in DASHBOARD["templating"]["list"]] == ["datasource"]


@pytest.mark.parametrize("package", [HELM_3, HELM_4])
def test_the_chart_ships_it_on_request(package):
    def shipped(*flags):
        text = helm(
            "template", "placement", CHART, "--kube-version=1.34.3", *flags, package=package
        )
        return [each for each in documents(text) if each["metadata"]["name"].endswith("-dashboard")]

    assert shipped() == []
    (config_map,) = shipped("--set=dashboard.enabled=true", "--set=dashboard.labels.team=storage")
    labels = config_map["metadata"]["labels"]
    assert (labels["grafana_dashboard"], labels["team"]) == ("1", "storage")
    assert list(config_map["data"].values()) == [TEXT]


@pytest.fixture
async def demo(programs, tmp_path):
    """A client of `extender demo --keep`, and the address of its metrics."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "extender", "demo", f"--bin-dir={programs}", "--keep"),
        stdout=subprocess.PIPE,
        env={**os.environ, "TMPDIR": str(tmp_path)},
    )
    try:
        output = (await process.stdout.readuntil(b"get pods")).decode()
        config = yaml.safe_load(Path(re.search(r"KUBECONFIG=(\S+)", output)[1]).read_text())
        cluster, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
        async with Api(cluster["server"], user["token"], cluster["certificate-authority"]) as api:
            yield api, re.search(r"can scrape (\S+)", output)[1]
    finally:
        if process.returncode is None:
            process.send_signal(signal.SIGINT)
        await process.wait()


async def add_troubles(api):
    """What the demo lacks: a thin pool, a dead node, a migration and a step of a move."""
    thin = Pool(100 * GIB, thin_size=50 * GIB, thin_data_percent="85.00")
    await api.create(objects.node("node-f"), storage_node("node-f", {"NVMe": thin}))
    await api.create(objects.local_volume("leaving", GIB, ["node-f"], migrating=True))
    await api.delete("Node", "node-c")
    volume = (await api.get("PersistentVolumeClaim", "db"))["spec"]["volumeName"]
    record = msgspec.json.encode([Step("drain", "migrate", "node-b", "node-a")]).decode()
    await api.patch("PersistentVolume", volume, {"metadata": {"annotations": {MOVES: record}}})


async def look_at(query):
    """Each panel's values by legend, and the queries that found nothing."""
    shown, empty = {title: {} for title in PANELS}, []
    for title, panel in PANELS.items():
        for target in panel["targets"]:
            expression = re.sub(r"\$\w+", lambda m: GRAFANA_VARIABLES[m[0]], target["expr"])
            legend = re.sub(r"{{(\w+)}}", r"{\1}", target["legendFormat"])
            found = [each for each in await query(expression) if not math.isnan(each[1])]
            shown[title] |= {legend.format(**labels): value for labels, value in found}
            if not found:
                empty.append(expression)
    return shown, empty


@needs_prometheus
async def test_every_panel_finds_data_in_the_demo(demo, tmp_path):
    (api, metrics_url), numbers = demo, itertools.count()
    await add_troubles(api)
    shown, empty = {}, ["no query has been answered"]

    async def all_have_data():
        nonlocal shown, empty
        name = f"new-{next(numbers)}"  # Rates and trends need something to happen.
        await api.create(objects.claim(name, "8Mi"), objects.pod(name, name))
        shown, empty = await look_at(query)
        return not empty

    async with scraping(metrics_url, tmp_path) as query:
        with contextlib.suppress(SandboxError):
            await eventually(all_have_data)
    assert empty == []
    assert shown["Leader"] == {"": 1}
    assert shown["Waiting pods by cause"]["capacity"] >= 3
    assert shown["Room that waiting pods ask for"]["SSD"] == 3 * 30 * GIB
    assert list(shown["Stranded pods, by dead node"]) == ["node-c"]
    assert shown["Moves"] == {"drain from node-b": 1, "migrating volumes": 1}
    assert shown["Free, by class"]["SSD"] == 20 * GIB
    assert shown["Out of reach, by class"]["SSD"] == 10 * GIB
    assert shown["Largest claim that fits, by StorageClass"]["ssd"] == 10 * GIB
    assert shown["Fullest pools"]["node-a SSD"] == 0.9
    assert shown["Thin pools: real space written"] == {"node-f NVMe thin": 0.85}
    assert list(shown["Time until full, by class"]) == ["HDD"]
