"""A stand-in for HwameiStor's CSI node plugin, which runs on each node.

A replica is a folder on its node, and no data is copied between nodes. A volume can be mounted only
where its LocalVolume has a replica, so a pod that is sent to the wrong node does not start.
"""

import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import orjson

from extender.sandbox.objects import LVM_DRIVER

REPLICAS = Path("/var/lib/replicas")
SOCKET = Path(f"/var/lib/kubelet/plugins_registry/{LVM_DRIVER}.sock")

csi, csi_grpc = grpc.protos_and_services("tests/nodes/harness/csi.proto")
registration, registration_grpc = grpc.protos_and_services("tests/nodes/harness/registration.proto")


class Registration(registration_grpc.RegistrationServicer):
    def GetInfo(self, request, context):
        return registration.PluginInfo(
            type="CSIPlugin", name=LVM_DRIVER, supported_versions=["1.0.0"]
        )

    def NotifyRegistrationStatus(self, request, context):
        return registration.Nothing()


class NodeService(csi_grpc.NodeServicer):
    def NodeGetInfo(self, request, context):
        return csi.NodeInfo(node_id=socket.gethostname())

    def NodeGetCapabilities(self, request, context):
        return csi.Nothing()

    def NodePublishVolume(self, request, context):
        if socket.gethostname() not in replica_nodes(request.volume_id):
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "this node has no replica")
        replica, target = REPLICAS / request.volume_id, Path(request.target_path)
        replica.mkdir(parents=True, exist_ok=True)
        if not is_mounted(target):
            subprocess.run(["mount", "--mkdir", "--bind", replica, target], check=True)
        return csi.Nothing()

    def NodeUnpublishVolume(self, request, context):
        target = Path(request.target_path)
        if is_mounted(target):
            subprocess.run(["umount", target], check=True)
        if target.exists():
            target.rmdir()
        return csi.Nothing()


def replica_nodes(volume):
    found = subprocess.check_output(["kubectl", "get", "localvolume", volume, "--output=json"])
    return [each["hostname"] for each in orjson.loads(found)["spec"]["config"]["replicas"]]


def is_mounted(folder):
    return subprocess.run(["mountpoint", "--quiet", folder]).returncode == 0


if __name__ == "__main__":
    server = grpc.server(ThreadPoolExecutor())
    registration_grpc.add_RegistrationServicer_to_server(Registration(), server)
    csi_grpc.add_NodeServicer_to_server(NodeService(), server)
    SOCKET.parent.mkdir(parents=True, exist_ok=True)
    server.add_insecure_port(f"unix://{SOCKET}")
    server.start()
    server.wait_for_termination()
