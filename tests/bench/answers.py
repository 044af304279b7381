"""How long the commands take on 1,000 nodes, fed by a stand-in API server."""

import contextlib
import statistics
import subprocess
import sys
import time

import orjson

from extender.sandbox import objects
from tests.bench.helpers import start_fake_api
from tests.support.random_clusters import HOST, REQUIRED, stateful_set


def _release(folder, replicas):
    term = {"labelSelector": {"matchLabels": {"app": "db"}}, "topologyKey": HOST}
    pod = objects.pod("db", labels={"app": "db"}, affinity={"podAntiAffinity": {REQUIRED: [term]}})
    file = folder / f"release-{replicas}.json"
    file.write_bytes(orjson.dumps(stateful_set(pod, replicas, objects.claim("data", "100Gi"))))
    return file


async def measure(folder, rounds):
    commands = {
        "explain": ["explain", "p1"],
        "fit, 10 pods": ["fit", "-f", _release(folder, 10)],
        "fit, 1,000 pods": ["fit", "-f", _release(folder, 1000)],
        "drain": ["drain", "n1"],
        "pending, 1,000 pods": ["pending", "-A"],
        "capacity": ["capacity"],
    }
    with contextlib.ExitStack() as stack:
        kubeconfig, _ = await start_fake_api(stack, folder, 1000, 10_000, 30_000, 1000)

        def seconds(words):
            start = time.perf_counter()
            command = [sys.executable, "-m", "extender", *words, f"--kubeconfig={kubeconfig}"]
            # drain exits 1 when its plan has an obstacle, which is an answer too.
            done = subprocess.run(command, check=words[0] != "drain", capture_output=True)
            assert done.stdout, done.stderr
            return time.perf_counter() - start

        return {
            name: statistics.median(seconds(words) for _ in range(rounds))
            for name, words in commands.items()
        }
