import asyncio
import os
import signal
from pathlib import Path

import orjson
import pytest
import yaml
from yarl import URL

from extender.sandbox import crds, objects, scenes
from extender.sandbox.objects import GIB
from extender.sandbox.outcomes import placed
from extender.sandbox.pools import Disks, Pool, disk_node, storage_node
from extender.sandbox.provisioner import Provisioner
from tests.support.cluster import Cluster
from tests.support.waiting import eventually

UPSTREAM_CRDS = Path(__file__).parents[3] / "shared" / "upstream" / "crds"


async def test_it_starts_without_hwameistor_picks_it_up_and_survives_an_api_restart(bare_plane):
    async with bare_plane.api() as api:
        cluster = Cluster(bare_plane, api, Provisioner(api))
        await cluster.start()
        await api.create(objects.node("diskless"), objects.pod("plain"))
        assert await placed(api, "plain") == "diskless"

        await crds.install(api)
        await cluster.add_nodes(3, 100)
        await cluster.storage.add_volume("before", GIB, ["n1"])
        await api.create(objects.pod("before", "before"))
        assert await placed(api, "before") == "n1"

    bare_plane.api_server.kill()
    await bare_plane.start_api_server()
    async with bare_plane.api() as api:
        storage = Provisioner(api)
        await storage.add_node("late", HDD=GIB)
        await storage.add_volume("after", GIB, ["late"])
        await api.create(objects.pod("after", "after"))
        assert await placed(api, "after", timeout=120) == "late"
    assert cluster.extender.exit_status() is None


async def test_sigterm_lets_a_call_in_flight_finish_and_every_log_line_is_json(cluster):
    await cluster.start(scheduler=False)
    extender = cluster.extender
    body = orjson.dumps({"Pod": objects.pod("p"), "NodeNames": ["a"]})
    reader, writer = await asyncio.open_connection("127.0.0.1", URL(extender.url).port)
    head = b"POST /filter HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\nContent-Length: %d\r\n\r\n"
    writer.write(head % len(body))
    assert b"100 Continue" in await reader.readuntil(b"\r\n\r\n")

    os.kill(extender.pid, signal.SIGTERM)

    async def stopped_listening():
        try:
            (await asyncio.open_connection("127.0.0.1", URL(extender.url).port))[1].close()
        except ConnectionError:
            return True
        return False

    await eventually(stopped_listening)
    writer.write(body)
    reply = await reader.read()
    writer.close()
    assert orjson.loads(reply.partition(b"\r\n\r\n")[2])["NodeNames"] == ["a"]
    await eventually(lambda: extender.exit_status() is not None)
    assert extender.exit_status() == 0
    lines = [orjson.loads(line) for line in extender.log.read_text().splitlines()]
    assert all(line.keys() >= {"event", "level", "time"} for line in lines)
    assert lines[-1]["event"] == "stopping"


@pytest.mark.skipif(not UPSTREAM_CRDS.is_dir(), reason="no copy of upstream's CRDs is at hand")
async def test_the_objects_that_we_build_are_valid_under_upstream_s_crds(bare_plane):
    definitions = [
        yaml.safe_load(file.read_text()) for file in sorted(UPSTREAM_CRDS.glob("*.yaml"))
    ]
    for definition in definitions:
        definition.pop("status", None)
    async with bare_plane.api() as api:
        await crds.install(
            api, [*definitions, *map(crds.definition, ["LocalVolumeMigrate", "LVMNode"])]
        )
        misspelt = objects.merged(objects.local_volume("v", GIB, ["a"]), {"spec": {"pool": "x"}})
        with pytest.raises(crds.Rejected, match="unknown field"):
            await api.create(misspelt)

        async with Provisioner(api).running() as storage:
            await Cluster(bare_plane, api, storage).start()
            rows = [row async for row in scenes.play(api, storage)]
        await api.create(
            storage_node("thin", {"HDD": Pool(GIB, thin_size=GIB, thin_volumes={"v": GIB})}),
            disk_node("raw", {"NVMe": Disks([GIB, GIB], {"v": 0})}),
            objects.disk_volume("v", GIB, "raw"),
            objects.local_volume("v", GIB, ["thin"], thin=True, group="g", placed=False),
            objects.local_snapshot("s", "v", GIB, ["thin"], thin=True),
            objects.snapshot_content("s", "handle"),
            objects.volume_group("g", ["claim"], ["thin"]),
        )
    assert rows
    assert [row for row in rows if not row.right] == []
