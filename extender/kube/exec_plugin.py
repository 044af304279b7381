"""Runs a kubeconfig's `exec` credential plugin as kubectl does.

kubernetes-asyncio's runner ignores `provideClusterInfo`, `interactiveMode` and `installHint`, and
hides what the plugin asks of the person.
"""

import asyncio
import base64
import json
import math
import os
from datetime import datetime
from pathlib import Path

from extender.kube.fields import Fields, Json

_EXTENSION = "client.authentication.k8s.io/exec"
_CLUSTER_FIELDS = (
    "server",
    "tls-server-name",
    "insecure-skip-tls-verify",
    "certificate-authority-data",
    "proxy-url",
    "disable-compression",
)


async def run(entry: Json, cluster: Json) -> tuple[Json, float]:
    """What the plugin issues, as the fields of a kubeconfig's user, and when that expires."""
    plugin = Fields(entry, "exec")
    version, interactive = plugin.required_text("apiVersion"), _is_interactive(plugin)
    spec: Json = {"interactive": interactive}
    if plugin.flag("provideClusterInfo"):
        spec["cluster"] = _cluster_info(Fields(cluster, "cluster"))
    request = {"kind": "ExecCredential", "apiVersion": version, "spec": spec}
    output = await _output(plugin, request, interactive)
    try:
        reply = Fields(json.loads(output), "the plugin's output")
    except json.JSONDecodeError as error:
        raise ValueError(f"the exec plugin did not print JSON: {error}") from error
    if (found := reply.text("apiVersion")) != version:
        raise ValueError(f"the exec plugin answered with apiVersion {found!r}, not {version}")
    status = reply.child("status")
    issued = {"token": status.text("token")}
    if status.text("clientCertificateData"):
        for part in ("Certificate", "Key"):
            pem = status.required_text(f"client{part}Data")
            issued[f"client-{part.lower()}-data"] = base64.b64encode(pem.encode()).decode()
    if not any(issued.values()):
        raise ValueError("the exec plugin issued neither a token nor a certificate")
    expiry = status.text("expirationTimestamp")
    return issued, datetime.fromisoformat(expiry).timestamp() if expiry else math.inf


def _is_interactive(plugin: Fields) -> bool:
    mode = plugin.text("interactiveMode") or "IfAvailable"
    if mode not in ("Never", "IfAvailable", "Always"):
        raise ValueError(f"exec.interactiveMode is {mode}, not Never, IfAvailable or Always")
    if mode == "Always" and not os.isatty(0):
        raise ValueError("exec.interactiveMode is Always, but standard input is not a terminal")
    return mode != "Never" and os.isatty(0)


def _cluster_info(cluster: Fields) -> Json:
    info = {key: cluster.data[key] for key in _CLUSTER_FIELDS if cluster.data.get(key)}
    if file := cluster.text("certificate-authority"):
        info["certificate-authority-data"] = base64.b64encode(Path(file).read_bytes()).decode()
    extensions = {each.text("name"): each.data for each in cluster.children("extensions")}
    return info | {"config": extensions.get(_EXTENSION, {}).get("extension")}


async def _output(plugin: Fields, request: Json, interactive: bool) -> bytes:
    """The plugin shares our standard error, where it shows a login prompt or why it failed."""
    command = plugin.required_text("command")
    variables = {each.required_text("name"): each.text("value") for each in plugin.children("env")}
    try:
        process = await asyncio.create_subprocess_exec(
            command,
            *plugin.texts("args"),
            env={**os.environ, **variables, "KUBERNETES_EXEC_INFO": json.dumps(request)},
            stdin=None if interactive else asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
        )
    except FileNotFoundError as error:
        hint = plugin.text("installHint")
        raise ValueError(f"the exec plugin {command} is not installed. {hint}") from error
    try:
        output, _ = await process.communicate()
    finally:
        if process.returncode is None:  # We were cancelled.
            process.kill()
            await process.wait()
    if process.returncode:
        raise ValueError(f"the exec plugin {command} failed with exit code {process.returncode}")
    return output
