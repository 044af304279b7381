"""`make bench`."""

import argparse
import asyncio
import tempfile
from pathlib import Path

import orjson

from extender.sandbox import crds, objects
from extender.sandbox.control_plane import ControlPlane
from extender.sandbox.programs import find_programs
from tests.bench import (
    answers,
    fairness,
    placements,
    published,
    quality,
    report,
    scale,
    violations,
    wake,
)
from tests.support.cluster import Cluster, borrowed

PARTS = [
    "churn",
    "scale",
    "answers",
    "burst",
    "published",
    "wake",
    "fairness",
    "violations",
    "quality",
    "placements",
]


async def run(arguments, folder):
    results = {}
    if "churn" in arguments.only:
        results["churn"] = await scale.churn(100_000)
    if "scale" in arguments.only:
        results["scale"] = await scale.measure(folder)
    if "answers" in arguments.only:
        results["answers"] = await answers.measure(folder, arguments.rounds)
    with ControlPlane(await find_programs(None, print), folder) as plane:
        await plane.start()
        async with plane.api() as api:
            await crds.install(api)
            if "burst" in arguments.only:
                async with borrowed(plane) as cluster:
                    results["burst"] = await placements.burst(cluster)
            if "published" in arguments.only:
                results["published"] = await published.measure(plane, arguments.rounds)
            if "wake" in arguments.only:
                async with borrowed(plane) as cluster:
                    results["wake"] = await wake.measure(cluster, 2 * arguments.rounds)
            if "fairness" in arguments.only:
                await api.create(objects.new("PriorityClass", "urgent", value=1000))
                results["tight bursts"] = await fairness.tight_bursts(plane, arguments.rounds)
                results["crowds"] = await fairness.behind_crowds(plane)
            if "violations" in arguments.only:
                async with borrowed(plane) as cluster:
                    results["violations"] = await violations.measure(
                        cluster, arguments.running, arguments.rounds
                    )
            # With no provisioner: the clock stops when the last claim has its node.
            await api.create(objects.storage_class())
            cluster = Cluster(plane, api, None)
            if "quality" in arguments.only:
                results["quality"] = await quality.measure(cluster)
            if "placements" in arguments.only:
                loads = placements.ALL_LOADS if arguments.all else placements.LOADS
                loads = {size: loads[size] for size in arguments.nodes if size in loads}
                results["placements"] = await placements.measure(cluster, loads, arguments.rounds)
    return results


parser = argparse.ArgumentParser(description="Run nothing else on the machine meanwhile.")
parser.add_argument("--only", nargs="+", choices=PARTS, help="by default quality and placements")
parser.add_argument("--all", action="store_true", help="every part, load and variant")
parser.add_argument(
    "--nodes", nargs="+", type=int, choices=placements.PODS_FOR, default=placements.PODS_FOR
)
parser.add_argument("--running", type=int, default=10_000, help="pods, for the part violations")
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument(
    "--out", type=Path, default=Path("build/bench"), help="for the JSON and the chart"
)
arguments = parser.parse_args()
arguments.only = arguments.only or (PARTS if arguments.all else ["quality", "placements"])
with tempfile.TemporaryDirectory() as scratch:
    results = asyncio.run(run(arguments, Path(scratch)))
arguments.out.mkdir(parents=True, exist_ok=True)
(arguments.out / "results.json").write_bytes(orjson.dumps(results, option=orjson.OPT_INDENT_2))
if "placements" in results:
    (arguments.out / "placements.svg").write_text(report.chart(results["placements"]))
print(report.tables(results))
if "violations" in results:
    print(f"\n{violations.table(results['violations'])}")
