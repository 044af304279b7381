import asyncio
import itertools

import pytest

from extender.sandbox import crds, objects
from extender.sandbox.api import Rejected
from extender.sandbox.control_plane import ControlPlane, newer_gates_everywhere
from extender.sandbox.programs import find_programs
from tests.support.cluster import borrowed
from tests.support.gates import NEWER
from tests.support.installed import site_with
from tests.support.kubectl import install
from tests.support.terminal import terminal
from tests.support.waiting import eventually


@pytest.fixture(scope="session")
def programs():
    return asyncio.run(find_programs(None, print))


async def set_up(plane):
    await plane.start()
    install(plane)
    async with plane.api() as api:
        await crds.install(api)
        await api.create(objects.new("PriorityClass", "urgent", value=1000))


@pytest.fixture(scope="session")
def shared_plane(programs, tmp_path_factory):
    with ControlPlane(programs, tmp_path_factory.mktemp("plane")) as plane:
        asyncio.run(set_up(plane))
        yield plane


@pytest.fixture(scope="session")
def newer_plane(programs, tmp_path_factory):
    """A second shared control plane, with the feature gates that are on from Kubernetes 1.35."""
    with ControlPlane(programs, tmp_path_factory.mktemp("newer"), newer_gates=True) as plane:
        if plane.version < (1, 34):
            pytest.skip("this Kubernetes does not have the newer feature gates")
        asyncio.run(set_up(plane))
        yield plane


@pytest.fixture
def plane(request):
    """The control plane of `cluster`. The marks in tests/support/gates.py choose the newer one."""
    newer = getattr(request, "param", None) == NEWER and not newer_gates_everywhere()
    return request.getfixturevalue("newer_plane" if newer else "shared_plane")


@pytest.fixture
async def cluster(plane):
    async with borrowed(plane) as cluster:
        yield cluster


@pytest.fixture
async def frozen_claims(cluster):
    """An admission policy keeps kube-scheduler from giving a node to any claim named frozen…."""
    group = "/apis/admissionregistration.k8s.io/v1"
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"]}
    specs = {
        "validatingadmissionpolicies": {
            "matchConstraints": {
                "resourceRules": [{**rule, "resources": ["persistentvolumeclaims"]}]
            },
            "validations": [{"expression": "!object.metadata.name.startsWith('frozen')"}],
        },
        "validatingadmissionpolicybindings": {"policyName": "p", "validationActions": ["Deny"]},
    }
    for plural, spec in specs.items():
        await cluster.api.call(
            "POST", f"{group}/{plural}", {"metadata": {"name": "p"}, "spec": spec}
        )
    await cluster.api.create(objects.claim("frozen-probe", "1Gi"))
    probes = itertools.count()

    async def enforced():
        try:
            touch = {"metadata": {"labels": {"probe": str(next(probes))}}}
            await cluster.api.patch("PersistentVolumeClaim", "frozen-probe", touch)
        except Rejected:
            return True

    async def thaw():
        for plural in specs:
            await cluster.api.call("DELETE", f"{group}/{plural}")

    await eventually(enforced, "the admission policy")
    yield thaw
    await thaw()


@pytest.fixture
async def bare_plane(programs, tmp_path):
    """A control plane of the test's own, with no CRDs."""
    with ControlPlane(programs, tmp_path) as plane:
        await plane.start()
        install(plane)
        yield plane


@pytest.fixture
def run(cluster):
    return terminal(cluster.plane)


@pytest.fixture
async def site(programs, tmp_path):
    async with site_with(programs, tmp_path) as site:
        yield site
