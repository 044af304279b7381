"""etcd, kube-apiserver, kube-scheduler and the extender, as processes on loopback."""

import os
import re
import secrets
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import cached_property
from importlib import resources
from pathlib import Path
from typing import Self

import aiohttp
import orjson
import yaml

from extender.sandbox.api import Api, Json, Rejected
from extender.sandbox.process import Process, SandboxError, free_port

# These wait for controllers and kubelets, which do not run here.
DISABLED_ADMISSION = "ServiceAccount,TaintNodesByCondition,StorageObjectInUseProtection"
# The scheduling features that 1.34 has behind gates, and that 1.35 to 1.37 turn on by default.
NEWER_GATES = (
    "NominatedNodeNameForExpectation",
    "ClearingNominatedNodeNameAfterBinding",
    "DRAExtendedResource",
    "StorageCapacityScoring",
)


def newer_gates_everywhere() -> bool:
    """Whether the environment asks for `NEWER_GATES` on every control plane."""
    value = os.environ.get("EXTENDER_SANDBOX_NEWER_GATES", "")
    if value not in ("", "0", "1"):
        raise SandboxError(f"EXTENDER_SANDBOX_NEWER_GATES must be 0 or 1, not {value!r}")
    return value == "1"


def shipped_scheduler_config() -> Json:
    file = resources.files("extender") / "scheduler-config.yaml"
    config: Json = yaml.safe_load(file.read_bytes())
    return config


class Extender(Process):
    def __init__(self, kubeconfig: Path, folder: Path, flags: Sequence[str]) -> None:
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.probe_url = f"http://127.0.0.1:{free_port()}"
        flags = [f"--probe-listen={self.probe_url.removeprefix('http://')}", *flags]
        command = [sys.executable, "-m", "extender", "serve", f"--kubeconfig={kubeconfig}"]
        super().__init__(
            f"extender-{port}", [*command, f"--listen=127.0.0.1:{port}", *flags], folder
        )

    async def is_ready(self) -> bool:
        try:
            async with aiohttp.request("GET", f"{self.probe_url}/readyz") as response:
                return response.ok
        except aiohttp.ClientError:
            return False

    async def launch(self) -> None:
        self.start()
        await self.wait_until(self.is_ready)


class ControlPlane:
    """Keeps all its files in `folder`. Leaving the `with` block ends every process."""

    def __init__(
        self, programs: Path, folder: Path, api_flags: Sequence[str] = (), newer_gates: bool = False
    ) -> None:
        gates = NEWER_GATES if newer_gates or newer_gates_everywhere() else ()
        self.gate_flags = [f"--feature-gates={gate}=true" for gate in gates]
        """For the API server and every kube-scheduler."""
        self.programs = programs
        self.folder = folder
        self.kubeconfig = folder / "kubeconfig"
        self.their_kubeconfig = self.kubeconfig
        """What the extender and kube-scheduler run with."""
        self.certificate = folder / "apiserver.crt"
        self.port = free_port()
        self.processes: list[Process] = []
        self._key = folder / "apiserver.key"
        self._token = secrets.token_hex(16)
        etcd_url = f"http://127.0.0.1:{free_port()}"
        self._etcd = self._program("etcd", *self._etcd_flags(etcd_url))
        self.api_server = self._program(
            "kube-apiserver", *self._api_server_flags(etcd_url), *self.gate_flags, *api_flags
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in reversed(self.processes):
            process.kill()

    @cached_property
    def version(self) -> tuple[int, ...]:
        """kube-scheduler's major and minor."""
        command = [str(self.programs / "kube-scheduler"), "--version"]
        said = subprocess.run(command, check=False, capture_output=True, text=True).stdout
        return tuple(map(int, re.findall(r"\d+", said)[:2]))

    def api(self) -> Api:
        return Api(f"https://127.0.0.1:{self.port}", self._token, self.certificate)

    async def start(self) -> None:
        self._write_credentials()
        self._etcd.start()
        await self.start_api_server()

    async def start_api_server(self) -> None:
        self.api_server.start()
        async with self.api() as api:

            async def ready() -> bool:
                self._etcd.check()
                try:
                    await api.call("GET", "/readyz")
                    await api.get("Namespace", "default")
                except (aiohttp.ClientError, Rejected):
                    return False
                return True

            await self.api_server.wait_until(ready)

    async def start_extender(self, *flags: str) -> Extender:
        extender = Extender(self.their_kubeconfig, self.folder, flags)
        self.processes.append(extender)
        await extender.launch()
        return extender

    def start_scheduler(
        self,
        extender_url: str,
        adjust: Callable[[Json], object] | None = None,
        wrapper: Sequence[str] = (),
    ) -> Process:
        """Runs with the shipped configuration, but for addresses and leader election."""
        config = shipped_scheduler_config()
        if self.version < (1, 33):
            config["podMaxBackoffSeconds"] = 1
        config["leaderElection"]["leaderElect"] = False
        config["clientConnection"]["kubeconfig"] = str(self.their_kubeconfig)
        config["extenders"][0]["urlPrefix"] = extender_url
        if adjust:
            adjust(config)
        file = self.folder / f"scheduler-{secrets.token_hex(4)}.json"
        file.write_bytes(orjson.dumps(config))
        command = [
            *wrapper,
            str(self.programs / "kube-scheduler"),
            f"--config={file}",
            "--secure-port=0",
            *self.gate_flags,
        ]
        scheduler = Process("kube-scheduler", command, self.folder)
        self.processes.append(scheduler)
        scheduler.start()
        return scheduler

    def write_kubeconfig(self, file: Path, port: int | None = None, token: str = "") -> Path:
        server = f"https://127.0.0.1:{port or self.port}"
        cluster = {"server": server, "certificate-authority": str(self.certificate)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "sandbox", "cluster": cluster}],
            "users": [{"name": "sandbox", "user": {"token": token or self._token}}],
            "contexts": [{"name": "sandbox", "context": {"cluster": "sandbox", "user": "sandbox"}}],
            "current-context": "sandbox",
        }
        file.write_bytes(orjson.dumps(config, option=orjson.OPT_INDENT_2))
        return file

    def _program(self, name: str, *flags: str) -> Process:
        process = Process(name, [self.programs / name, *flags], self.folder)
        self.processes.append(process)
        return process

    def _write_credentials(self) -> None:
        command = [
            *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "365"),
            *("-subj", "/CN=sandbox", "-addext", "subjectAltName=IP:127.0.0.1"),
            *("-keyout", str(self._key), "-out", str(self.certificate)),
        ]
        try:
            subprocess.run(command, check=True, capture_output=True, text=True)
        except FileNotFoundError as error:
            raise SandboxError("openssl is needed, and is not on the PATH") from error
        except subprocess.CalledProcessError as error:
            raise SandboxError(f"openssl failed: {error.stderr}") from error
        (self.folder / "tokens.csv").write_text(f"{self._token},admin,admin,system:masters\n")
        self.write_kubeconfig(self.kubeconfig)

    def _etcd_flags(self, url: str) -> list[str]:
        peer_url = f"http://127.0.0.1:{free_port()}"
        return [
            f"--data-dir={self.folder / 'etcd'}",
            f"--listen-client-urls={url}",
            f"--advertise-client-urls={url}",
            f"--listen-peer-urls={peer_url}",
            f"--initial-advertise-peer-urls={peer_url}",
            f"--initial-cluster=default={peer_url}",
            "--unsafe-no-fsync",
        ]

    def _api_server_flags(self, etcd_url: str) -> list[str]:
        return [
            f"--etcd-servers={etcd_url}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={self.port}",
            f"--tls-cert-file={self.certificate}",
            f"--tls-private-key-file={self._key}",
            f"--token-auth-file={self.folder / 'tokens.csv'}",
            "--authorization-mode=RBAC",
            "--service-account-issuer=sandbox",
            f"--service-account-key-file={self._key}",
            f"--service-account-signing-key-file={self._key}",
            "--service-cluster-ip-range=10.0.0.0/24",
            f"--disable-admission-plugins={DISABLED_ADMISSION}",
        ]
