"""A stand-in kubelet: runs a pod's containers as processes, on loopback.

It changes only what a container would have had to itself: paths, ports, and how the service
account's token gets there.
"""

import base64
import re
import sys

import aiohttp
import orjson
import yaml

from extender.sandbox.process import Process, free_port
from tests.support.kubectl import kubectl
from tests.support.waiting import eventually


class RunningPod:
    def __init__(self, plane, api, pod):
        self.plane, self.api, self.spec = plane, api, pod["spec"]
        self.namespace, self.name = pod["metadata"]["namespace"], pod["metadata"]["name"]
        self.root = plane.folder / self.name
        self.ports = {port: free_port() for port in (8888, 8889, 10259)}
        self.processes = {}

    async def start(self):
        """Returns once every container passes its readiness probe, and the pod's status says so."""
        account = ("create", "token", self.spec["serviceAccountName"], "-n", self.namespace)
        self.root.mkdir()
        token = kubectl(self.plane, *account).strip()
        kubeconfig = self.plane.write_kubeconfig(self.root / "kubeconfig", token=token)
        for container in self.spec["containers"]:
            await self._mount(container)
            process = Process(container["name"], self._command(container, kubeconfig), self.root)
            self.processes[container["name"]] = process
            self.plane.processes.append(process)
            process.start()
        for container in self.spec["containers"]:
            probe = container["readinessProbe"]["httpGet"]
            await self.processes[container["name"]].wait_until(lambda p=probe: self._passes(p))
        await self.report(phase="Running", conditions=[{"type": "Ready", "status": "True"}])
        return self

    async def report(self, **status):
        await self.api.patch("Pod", f"{self.name}/status", {"status": status}, self.namespace)

    def stop(self):
        for process in self.processes.values():
            process.kill()

    def _localised(self, text):
        text = re.sub(r"(?:127\.0\.0\.1)?:(888[89])\b", self._address, text)
        return text.replace("/etc/", f"{self.root}/etc/")

    def _address(self, match):
        return f"127.0.0.1:{self.ports[int(match[1])]}"

    async def _mount(self, container):
        volumes = {each["name"]: each for each in self.spec["volumes"]}
        core = f"/api/v1/namespaces/{self.namespace}"
        for mount in container["volumeMounts"]:
            volume, folder = volumes[mount["name"]], self.root / mount["mountPath"].lstrip("/")
            if folder.exists():
                continue
            folder.mkdir(parents=True)
            if secret := volume.get("secret"):
                found = await self.api.call("GET", f"{core}/secrets/{secret['secretName']}")
                for name, content in found["data"].items():
                    (folder / name).write_bytes(base64.b64decode(content))
            else:
                path = f"{core}/configmaps/{volume['configMap']['name']}"
                for name, content in (await self.api.call("GET", path))["data"].items():
                    (folder / name).write_text(self._localised(content))

    def _command(self, container, kubeconfig):
        words = [*container.get("command", []), *container.get("args", [])]
        words = [self._localised(word) for word in words]
        variables = [f"{each['name']}={each['value']}" for each in container.get("env", [])]
        if "command" not in container:  # The image's entry point.
            extender = [sys.executable, "-m", "extender", *words]
            return ["env", f"KUBECONFIG={kubeconfig}", *variables, *extender]
        file = self.root / "etc/extender/scheduler-config.yaml"
        config = yaml.safe_load(file.read_text())
        config["clientConnection"]["kubeconfig"] = str(kubeconfig)
        file.write_bytes(orjson.dumps(config))
        return [
            *("env", *variables, self.plane.programs / words[0], *words[1:]),
            *("--bind-address=127.0.0.1", f"--secure-port={self.ports[10259]}"),
            f"--authentication-kubeconfig={kubeconfig}",
            f"--authorization-kubeconfig={kubeconfig}",
            *self.plane.gate_flags,
        ]

    async def _passes(self, probe):
        url = f"{probe['scheme'].lower()}://127.0.0.1:{self.ports[probe['port']]}{probe['path']}"
        try:
            async with aiohttp.ClientSession() as session, session.get(url, ssl=False) as response:
                return response.ok
        except aiohttp.ClientError:
            return False


async def first_pod(plane, api, namespace):
    """Of those that the real controllers make there."""
    pods = await eventually(lambda: api.items("Pod", namespace), f"a pod in {namespace}")
    return RunningPod(plane, api, pods[0])


def start_controllers(plane):
    controllers = "deployment,replicaset,resourcequota,garbagecollector"
    flags = [f"--kubeconfig={plane.kubeconfig}", f"--controllers={controllers}"]
    program = plane.programs / "kube-controller-manager"
    command = [program, *flags, "--secure-port=0", "--leader-elect=false"]
    process = Process(program.name, command, plane.folder)
    plane.processes.append(process)
    process.start()
