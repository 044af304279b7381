"""What the demo shows. Each row is what the API server says, beside whether that is right."""

import asyncio
import re
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass

from extender.sandbox import objects
from extender.sandbox.api import Api
from extender.sandbox.objects import GIB
from extender.sandbox.outcomes import Outcome, decided, placed
from extender.sandbox.process import SandboxError
from extender.sandbox.provisioner import Provisioner

NODES = {"node-a": 100 * GIB, "node-b": 100 * GIB, "node-c": 500 * GIB}
ZONES = {"node-a": "east", "node-b": "west", "node-c": "east"}
SSD_POOL = 100 * GIB
LAYOUT = "HDD pools of 100Gi on node-a and node-b and 500Gi on node-c; SSD pools of 100Gi on each"


@dataclass(frozen=True, slots=True)
class Row:
    pod: str
    situation: str
    result: str
    right: bool


async def play(api: Api, storage: Provisioner) -> AsyncIterator[Row]:
    await _set_up(api, storage)
    for scene in (_placements, _policies, _wake_up, _burst):
        async for row in scene(api, storage):
            yield row


async def _set_up(api: Api, storage: Provisioner) -> None:
    await api.create(objects.storage_class("hdd"), objects.storage_class("ssd", poolClass="SSD"))
    for name, size in NODES.items():
        await storage.add_node(name, objects.zoned_node(name, ZONES[name]), HDD=size, SSD=SSD_POOL)
    await storage.add_volume("db", 10 * GIB, ["node-b"])
    await storage.add_volume("logs", 10 * GIB, ["node-a"])
    await storage.add_volume("mirror", 10 * GIB, ["node-a", "node-c"], published="node-a")
    await storage.add_volume("moving", 10 * GIB, ["node-c"], migrating=True)
    await storage.add_snapshot("nightly", "logs")
    await storage.add_snapshot("hourly", "db", ready=False)
    await api.create(
        objects.claim("restore", "10Gi", dataSource=objects.snapshot_source("nightly")),
        objects.claim("early", "10Gi", dataSource=objects.snapshot_source("hourly")),
        objects.claim("clone", "10Gi", dataSource=objects.clone_source("db")),
        objects.claim("large", "300Gi"),
        objects.claim("huge", "2Ti"),
    )


def _describe(outcome: Outcome) -> str:
    if outcome.node:
        return outcome.node
    ours = re.findall(r"node\(s\) refused (?:by )?(.*?)(?=, \d+ node|\. |\.$)", outcome.refusal)
    return f"waits: {'; '.join(ours) or outcome.refusal}"


async def _placements(api: Api, _storage: Provisioner) -> AsyncIterator[Row]:
    cases = {
        "db": ("volume on node-b", "node-b"),
        "mirror": ("on a and c, attached to a", "node-a"),
        "restore": ("from a snapshot on node-a", "node-a"),
        "clone": ("clone of db", "node-b"),
        "large": ("new, 300Gi", "node-c"),
        "huge": ("new, 2Ti", "not enough free space"),
        "moving": ("volume is migrating", "is migrating"),
        "early": ("snapshot not ready", "is not ready"),
    }
    # Not `app`, or the policies would also apply to workloads that a reader tries on the demo.
    await api.create(*(objects.pod(name, name, labels={"demo": name}) for name in cases))
    async for row in _judge(api, cases):
        yield row


async def _policies(api: Api, _storage: Provisioner) -> AsyncIterator[Row]:
    await api.create(
        objects.policy("same-zone", ("topology-distance", "node", "zone")),
        objects.offer(
            "api-db", ["same-zone"], objects.target(demo="api"), objects.target(demo="db")
        ),
        objects.pod("cache", annotations={"policies": "same-zone", "peers": "demo=mirror"}),
        objects.pod("torn", "logs", annotations={"policies": "same-zone", "peers": "demo=db"}),
    )
    cases = {
        "cache": ("policy: near mirror", "node-a"),
        "torn": ("on a; policy: in db's zone", "topology-distance"),
    }
    async for row in _judge(api, cases):
        yield row
    await api.create(objects.pod("api", labels={"demo": "api"}))
    async for row in _judge(api, {"api": ("offer: in db's zone", "node-b")}):
        yield row


async def _judge(api: Api, cases: dict[str, tuple[str, str]]) -> AsyncIterator[Row]:
    """Each case is a situation, and the right node or words from the reason why there is none."""
    for name, outcome in (await decided(api, cases)).items():
        situation, expected = cases[name]
        right = outcome.node == expected if expected in NODES else expected in outcome.refusal
        yield Row(name, situation, _describe(outcome), right)


async def _wake_up(api: Api, _storage: Provisioner) -> AsyncIterator[Row]:
    situation = "its snapshot becomes ready"
    await api.patch("VolumeSnapshot", "hourly/status", {"status": {"readyToUse": True}})
    try:
        node = await placed(api, "early", timeout=30)
    except SandboxError as error:
        yield Row("early", situation, str(error), right=False)
    else:
        yield Row("early", situation, f"woken, then {node}", right=node == "node-b")


async def _burst(api: Api, storage: Provisioner) -> AsyncIterator[Row]:
    names = [f"burst-{number}" for number in range(12)]
    await api.create(*(objects.claim(name, "30Gi", "ssd") for name in names))
    await asyncio.gather(*(api.create(objects.pod(name, name)) for name in names))
    per_node = Counter(outcome.node for outcome in (await decided(api, names)).values())
    waiting = per_node.pop("", 0)
    spread = ", ".join(f"{count} on {node}" for node, count in sorted(per_node.items()))
    result = f"{spread}; {waiting} wait; {len(storage.overfills)} overfills"
    right = per_node == dict.fromkeys(NODES, 3) and not storage.overfills
    yield Row("burst-*", "12 of 30Gi SSD at once", result, right)
