"""One cluster with two real nodes serves every test. `make test-nodes` ends it: see __main__.py."""

import asyncio
import os
import subprocess

import pytest

from extender.sandbox import crds, objects
from extender.sandbox.provisioner import Provisioner
from tests.nodes.harness import control_plane, registry
from tests.nodes.harness.commands import kubectl
from tests.nodes.harness.layout import INSIDE
from tests.nodes.harness.node import Node
from tests.nodes.harness.release import NAMESPACE, Release
from tests.nodes.harness.workloads import Heartbeat


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """A failure comes with the state of our pods."""
    report = yield
    if report.failed and INSIDE in os.environ:
        get = ["kubectl", "get", "--namespace", NAMESPACE]
        for what in (["pods", "--output=wide"], ["events", "--sort-by=lastTimestamp"]):
            done = subprocess.run([*get, *what], capture_output=True, text=True)
            report.sections.append((what[0], "\n".join(done.stdout.splitlines()[-30:])))
    return report


@pytest.fixture(scope="session")
def nodes():
    """By name. They are Ready, and HwameiStor's CRDs and CSI driver are registered."""
    if INSIDE not in os.environ:
        pytest.exit("these tests run only in namespaces of their own: use `make test-nodes`", 2)
    nodes = [Node(1), Node(2)]

    async def start_cluster():
        await control_plane.start_control_plane()
        await asyncio.gather(*(node.start() for node in nodes))
        async with control_plane.admin_api() as api:
            await crds.install(api)
            driver = objects.new("CSIDriver", objects.LVM_DRIVER, spec={"attachRequired": False})
            await api.create(driver)

    async def start():
        await control_plane.create_network()
        await registry.start_registry()
        await asyncio.gather(start_cluster(), registry.build_stand_in_images())

    asyncio.run(start())
    return {node.name: node for node in nodes}


@pytest.fixture(scope="session")
def first_pods(nodes):
    """Installs the chart, and gives its pods as they were when they first became ready."""

    async def install():
        async with control_plane.admin_api() as api:
            release = Release(api)
            await release.install()
            return await release.settled()

    return asyncio.run(install())


@pytest.fixture
async def api(nodes):
    async with control_plane.admin_api() as api:
        yield api


@pytest.fixture
async def release(first_pods, api):
    """The README's installation, with a ready leader and standby."""
    release = Release(api)
    await release.restore()
    await release.settled()
    return release


@pytest.fixture
async def storage(api):
    """Stand-in HwameiStor, with the class `hdd` and no storage nodes. Removes the test's pods."""
    await api.create(objects.storage_class("hdd"))
    async with Provisioner(api).running() as storage:
        yield storage
        await kubectl("delete", "pods,persistentvolumeclaims", "--all")
    kinds = ["PersistentVolume", "StorageClass", *crds.CUSTOM_KINDS]
    await kubectl("delete", ",".join(kinds), "--all")


@pytest.fixture
async def heartbeat(api, release):
    async with Heartbeat(api).beating() as heartbeat:
        await heartbeat.placing()
        yield heartbeat
