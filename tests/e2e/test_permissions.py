"""A missing permission is a plain error, which ends when the permission is granted."""

import contextlib

import aiohttp

from extender.sandbox import objects
from extender.sandbox.control_plane import Extender
from extender.sandbox.outcomes import placed
from tests.support.doctor import failures
from tests.support.kubectl import denied
from tests.support.waiting import eventually

CSI = ["csidrivers", "csistoragecapacities"]


async def start_unready(plane, cause):
    """Starts an extender, and waits until /readyz fails with exactly this cause."""
    extender = Extender(plane.their_kubeconfig, plane.folder, [])
    plane.processes.append(extender)
    extender.start()

    async def names_the_cause():
        with contextlib.suppress(aiohttp.ClientError):
            async with aiohttp.request("GET", f"{extender.probe_url}/readyz") as reply:
                assert reply.status == 503
                return await reply.text() == f"the extender is not ready: it {cause}\n"

    await eventually(names_the_cause, f"/readyz to say that it {cause}")
    return extender


async def test_it_is_not_ready_until_it_may_patch_the_status_of_pods(cluster, run):
    plane, cause = cluster.plane, "may not patch pods/status"
    await cluster.add_nodes(1, 100)
    with denied(plane, "patch", ["pods/status"], "scheduler"):
        assert sum(cause in each["message"] for each in await failures(run)) == 1
        extender = await start_unready(plane, cause)
        call = {"Pod": objects.pod("p"), "NodeNames": ["n0"]}
        async with aiohttp.request("POST", f"{extender.url}/filter", json=call) as reply:
            assert cause in (await reply.json())["Error"]
    await eventually(extender.is_ready)
    plane.start_scheduler(extender.url)
    await cluster.submit([objects.claim("data", "1Gi")])
    assert await placed(cluster.api, "data") == "n0"


async def test_the_csi_kinds_are_needed_unless_every_driver_is_ignored(cluster, run, tmp_path):
    plane, settings = cluster.plane, tmp_path / "settings.yaml"
    settings.write_text('ignoredDrivers: "*"')
    cause = "may not " + ", ".join(f"{verb} {kind}" for verb in ("list", "watch") for kind in CSI)
    capacity = ("capacity", f"--kubeconfig={plane.their_kubeconfig}")
    with denied(plane, "list", CSI, "scheduler"):
        assert sum("list csidrivers" in each["message"] for each in await failures(run)) == 1
        refused = await run(*capacity)
        assert (refused.returncode, refused.stdout) == (1, "")
        assert 'cannot list resource "csi' in refused.stderr
        assert "Traceback" not in refused.stderr
        extender = await start_unready(plane, cause)

        assert (await run(*capacity, f"--config={settings}")).returncode == 0
        assert await (await plane.start_extender(f"--config={settings}")).is_ready()
    await eventually(extender.is_ready)
