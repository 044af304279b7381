"""A node: containerd, kubelet and the stand-in CSI plugin, in namespaces of their own."""

import contextlib
import resource
from pathlib import Path

import orjson

from extender.sandbox.api import Rejected
from tests.nodes.harness import control_plane
from tests.nodes.harness.commands import run
from tests.nodes.harness.layout import (
    CONTROL_PLANE_ADDRESS,
    HARNESS,
    KUBERNETES_SERVICE_ADDRESS,
    LOGS,
    REGISTRY,
    STATE,
)
from tests.nodes.harness.registry import PAUSE_IMAGE

CONTAINERD = """
version = 2
disabled_plugins = [
    "io.containerd.internal.v1.opt",
    "io.containerd.snapshotter.v1.aufs",
    "io.containerd.snapshotter.v1.btrfs",
    "io.containerd.snapshotter.v1.devmapper",
    "io.containerd.snapshotter.v1.zfs",
]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause_image}"
disable_apparmor = true
restrict_oom_score_adj = true  # Root may lack CAP_SYS_RESOURCE.
cni = {{bin_dir = "/usr/lib/cni", conf_dir = "{folder}/cni"}}
registry.mirrors."{registry}".endpoint = ["http://{registry}"]
registry.mirrors."registry.k8s.io".endpoint = ["http://{registry}"]
"""

KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"x509": {"clientCAFile": str(control_plane.CA)}},
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "cgroupDriver": "cgroupfs",
    "resolvConf": "",
    "clusterDNS": [KUBERNETES_SERVICE_ADDRESS],  # There is no DNS. This spares each pod a warning.
    "volumePluginDir": "/var/lib/flex-volumes",
    # It is to change nothing about the machine,
    "protectKernelDefaults": True,
    "makeIPTablesUtilChains": False,
    "oomScoreAdj": 0,
    "maxOpenFiles": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
    # and is not to mind the machine's swap, or how full it is.
    "failSwapOn": False,
    "evictionHard": {"memory.available": "0%", "nodefs.available": "0%", "imagefs.available": "0%"},
    "imageGCHighThresholdPercent": 100,
}


class Node:
    def __init__(self, number):
        self.name = f"node-{number}"
        self.address = f"{CONTROL_PLANE_ADDRESS.rpartition('.')[0]}.{10 + number}"
        self._pod_range = f"10.244.{number}.0/24"
        self._folder = STATE / self.name
        self._init = None

    async def start(self):
        await self._connect()
        await self._configure()
        logs = LOGS / self.name
        logs.mkdir()
        self._init = control_plane.start(
            self.name,
            *("nsenter", f"--net=/run/netns/{self.name}"),
            *(HARNESS / "isolate.sh", self.name),
            *(HARNESS / "node.sh", self._folder, logs, self.address),
        )
        await self._init.wait_until(self._is_ready)

    async def run(self, *command):
        """Runs a command on the node, as ssh would."""
        pid = self._init.pid
        first_process = Path(f"/proc/{pid}/task/{pid}/children").read_text().strip()
        return await run("nsenter", "--all", f"--target={first_process}", *command)

    async def _connect(self):
        """The bridge's end of the cable has the node's name."""
        outside = f"""
            netns add {self.name}
            link add {self.name} type veth peer eth0 netns {self.name}
            link set {self.name} master {control_plane.BRIDGE} up
            route add {self._pod_range} via {self.address}
        """
        inside = f"""
            link set lo up
            link set eth0 up
            address add {self.address}/24 dev eth0
            route add default via {CONTROL_PLANE_ADDRESS}
        """
        await run("ip", "-batch", "-", stdin=outside)
        await run("ip", "-netns", self.name, "-batch", "-", stdin=inside)

    async def _configure(self):
        folder = self._folder
        (folder / "cni").mkdir(parents=True)
        addresses = {"type": "host-local", "subnet": self._pod_range}
        bridge = {"type": "bridge", "isDefaultGateway": True, "ipam": addresses}
        network = {"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]}
        (folder / "cni/pods.conflist").write_bytes(orjson.dumps(network))
        (folder / "containerd.toml").write_text(
            CONTAINERD.format(folder=folder, pause_image=PAUSE_IMAGE, registry=REGISTRY)
        )
        (folder / "kubelet.json").write_bytes(orjson.dumps(KUBELET))
        subject = f"/CN=system:node:{self.name}/O=system:nodes"
        await control_plane.write_kubeconfig(folder / "kubeconfig", subject)

    async def _is_ready(self):
        """It takes pods, and kubelet has registered the CSI plugin."""
        async with control_plane.admin_api() as api:
            with contextlib.suppress(Rejected):
                node = await api.get("Node", self.name)
                csi = await api.call("GET", f"/apis/storage.k8s.io/v1/csinodes/{self.name}")
                return not node["spec"].get("taints") and bool(csi["spec"]["drivers"])
        return False
