"""A stand-in kubelet: runs a pod's containers as processes, on loopback.

It changes only what a container would have had to itself: paths, ports, and how the service
account's token gets there. It restarts nothing by itself.
"""

import base64
import os
import re
import subprocess
import sys
import sysconfig

import aiohttp
import orjson
import yaml

from extender.sandbox.process import Process, free_port
from tests.support.kubectl import kubectl
from tests.support.waiting import eventually

LONG_AGO = "2020-01-01T00:00:00Z"
"""So that a ready pod counts as available without waiting out minReadySeconds."""


class RunningPod:
    def __init__(self, plane, api, pod):
        self.plane, self.api, self.spec = plane, api, pod["spec"]
        self.namespace, self.name = pod["metadata"]["namespace"], pod["metadata"]["name"]
        self.annotations = pod["metadata"].get("annotations", {})
        self.root = plane.folder / self.name
        self.ports = {port: free_port() for port in (8888, 8889, 10259)}
        self.processes = {}

    async def start(self):
        """Returns once every container passes its readiness probe, and the pod's status says so."""
        await self.launch()
        for container in self.spec["containers"]:
            name = container["name"]
            await self.processes[name].wait_until(lambda n=name: self.passes(n, "readinessProbe"))
        await self.report(
            phase="Running",
            conditions=[{"type": "Ready", "status": "True", "lastTransitionTime": LONG_AGO}],
            containerStatuses=[container_status(name, ready=True) for name in self.processes],
        )
        return self

    async def launch(self):
        """Runs the init containers to their end, and starts the others."""
        account = ("create", "token", self.spec["serviceAccountName"], "-n", self.namespace)
        self.root.mkdir()
        token = kubectl(self.plane, *account).strip()
        self.kubeconfig = self.plane.write_kubeconfig(self.root / "kubeconfig", token=token)
        for container in self.spec.get("initContainers", []):
            await self.mount(container)
            self._run_in(container["command"])
            ended = {"exitCode": 0, "message": (self.root / "termination-log").read_text()}
            status = container_status(container["name"], state={"terminated": ended}, ready=True)
            await self.report(initContainerStatuses=[status])
        for container in self.spec["containers"]:
            await self.mount(container)
            process = Process(container["name"], self._command(container), self.root)
            self.processes[container["name"]] = process
            self.plane.processes.append(process)
            process.start()
        return self

    def container(self, name):
        return next(each for each in self.spec["containers"] if each["name"] == name)

    def restart(self, name):
        self.processes[name].kill()
        self.processes[name].start()

    def run_pre_stop_hook(self, name):
        self._run_in(self.container(name)["lifecycle"]["preStop"]["exec"]["command"])

    async def report(self, **status):
        await self.api.patch("Pod", f"{self.name}/status", {"status": status}, self.namespace)

    def stop(self):
        for process in self.processes.values():
            process.kill()

    def _run_in(self, command):
        path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
        subprocess.run(list(map(self._localised, command)), env={"PATH": path}, check=True)

    def _localised(self, text):
        text = re.sub(r"(?:127\.0\.0\.1)?:(888[89])\b", self._address, text)
        text = re.sub("/(etc|run)/", rf"{self.root}\g<0>", text)
        return text.replace("/dev/termination-log", f"{self.root}/termination-log")

    def _address(self, match):
        return f"127.0.0.1:{self.ports[int(match[1])]}"

    async def mount(self, container):
        """Fills its volumes, or brings them up to date."""
        volumes = {each["name"]: each for each in self.spec["volumes"]}
        for mount in container["volumeMounts"]:
            folder = self.root / mount["mountPath"].lstrip("/")
            folder.mkdir(parents=True, exist_ok=True)
            for name, content in (await self._files_of(volumes[mount["name"]])).items():
                if name == "scheduler-config.yaml":
                    config = yaml.safe_load(content)
                    config["clientConnection"]["kubeconfig"] = str(self.kubeconfig)
                    content = orjson.dumps(config).decode()
                (folder / ".next").write_text(content)
                (folder / ".next").replace(folder / name)

    async def _files_of(self, volume):
        core = f"/api/v1/namespaces/{self.namespace}"
        if secret := volume.get("secret"):
            found = await self.api.call("GET", f"{core}/secrets/{secret['secretName']}")
            return {name: base64.b64decode(text).decode() for name, text in found["data"].items()}
        files = {
            item["path"]: self.annotations[item["fieldRef"]["fieldPath"].split("'")[1]]
            for item in volume.get("downwardAPI", {}).get("items", [])
        }
        if config_map := volume.get("configMap"):
            files = (await self.api.call("GET", f"{core}/configmaps/{config_map['name']}"))["data"]
        return {name: self._localised(content) for name, content in files.items()}

    def _command(self, container):
        words = [*container.get("command", []), *container.get("args", [])]
        words = [self._localised(word) for word in words]
        variables = [f"{each['name']}={each['value']}" for each in container.get("env", [])]
        if "command" not in container:  # The image's entry point.
            extender = [sys.executable, "-m", "extender", *words]
            return ["env", f"KUBECONFIG={self.kubeconfig}", *variables, *extender]
        return [
            *("env", *variables, self.plane.programs / words[0], *words[1:]),
            *("--bind-address=127.0.0.1", f"--secure-port={self.ports[10259]}"),
            f"--authentication-kubeconfig={self.kubeconfig}",
            f"--authorization-kubeconfig={self.kubeconfig}",
            *self.plane.gate_flags,
        ]

    async def passes(self, name, kind):
        """Tries one of a container's probes, once."""
        probe = self.container(name)[kind]
        get = probe["httpGet"]
        url = f"{get['scheme'].lower()}://127.0.0.1:{self.ports[get['port']]}{get['path']}"
        timeout = aiohttp.ClientTimeout(probe["timeoutSeconds"])
        try:
            async with aiohttp.ClientSession(timeout=timeout) as session:
                return (await session.get(url, ssl=False)).ok
        except (aiohttp.ClientError, TimeoutError):
            return False


def container_status(name, **fields):
    return {"name": name, "image": "x", "imageID": "", "ready": False, "restartCount": 0, **fields}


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
