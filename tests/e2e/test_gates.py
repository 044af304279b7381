"""The newer feature gates reach both kube-scheduler and the API server, and only when asked for."""

import pytest

from extender.sandbox import objects
from extender.sandbox.control_plane import NEWER_GATES, ControlPlane
from extender.sandbox.objects import SELECTED_NODE
from extender.sandbox.outcomes import placed
from extender.sandbox.process import SandboxError
from tests.support.gates import NEWER, both_ways
from tests.support.waiting import eventually


@both_ways
async def test_a_pod_is_nominated_during_provisioning_only_with_the_newer_gates(cluster, request):
    newer = request.node.callspec.params["plane"] == NEWER
    if not newer and cluster.plane.version > (1, 34):
        pytest.skip("this Kubernetes nominates by default")
    await cluster.add_nodes(3, 100)
    cluster.storage.working.clear()
    await cluster.start()
    await cluster.submit([objects.claim("p", "1Gi")])

    async def selected_node():
        return (await cluster.annotations())["p"].get(SELECTED_NODE)

    async def nominated_node():
        return (await cluster.api.get("Pod", "p"))["status"].get("nominatedNodeName")

    node = await eventually(selected_node)
    assert await nominated_node() == (node if newer else None)
    assert await cluster.metric("extender_nominations_total") == 0

    cluster.storage.working.set()
    assert await placed(cluster.api, "p") == node
    assert await nominated_node() is None, "the API server clears it on binding"


def test_the_variable_turns_the_gates_on_for_any_control_plane(tmp_path, monkeypatch):
    def flags_with(value):
        monkeypatch.setenv("EXTENDER_SANDBOX_NEWER_GATES", value)
        return ControlPlane(tmp_path, tmp_path).gate_flags

    assert flags_with("1") == [f"--feature-gates={gate}=true" for gate in NEWER_GATES]
    assert flags_with("0") == flags_with("") == []
    with pytest.raises(SandboxError, match="must be 0 or 1, not 'yes'"):
        flags_with("yes")
