"""`make bench`."""

import argparse
import asyncio
import statistics
import tempfile
from pathlib import Path

from extender.sandbox import crds
from extender.sandbox.control_plane import ControlPlane
from extender.sandbox.programs import find_programs
from tests.bench import wake
from tests.support.cluster import borrowed


async def main(rounds):
    programs = await find_programs(None, print)
    with tempfile.TemporaryDirectory() as folder, ControlPlane(programs, Path(folder)) as plane:
        await plane.start()
        async with plane.api() as api:
            await crds.install(api)
        async with borrowed(plane) as cluster:
            results = await wake.measure(cluster, rounds)
    for name, times in results.items():
        print(f"{name}: median {statistics.median(times):.0f} ms, worst {max(times):.0f} ms")


parser = argparse.ArgumentParser(description="Wake-up latency behind a real kube-scheduler.")
parser.add_argument("--rounds", type=int, default=15)
asyncio.run(main(parser.parse_args().rounds))
