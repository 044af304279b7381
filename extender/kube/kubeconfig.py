"""Finds the cluster and the user that kubectl would."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import yaml
from kubernetes_asyncio.config import incluster_config
from yarl import URL

from extender.kube.fields import Fields, Json

ACCOUNT_FOLDER = Path(incluster_config.SERVICE_TOKEN_FILENAME).parent
OWN_FILE = "~/.kube/config"
_PATHS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")


@dataclass(frozen=True, slots=True)
class Target:
    """With the entries as a kubeconfig has them, but no relative path and no empty value."""

    cluster: Json
    user: Json
    namespace: str


def in_cluster() -> Target:
    host, port = (os.environ[f"KUBERNETES_SERVICE_{each}"] for each in ("HOST", "PORT"))
    server, namespace = URL.build(scheme="https", host=host, port=int(port)), "default"
    if (file := ACCOUNT_FOLDER / "namespace").exists():  # A hand-made volume may lack it.
        namespace = file.read_text().strip()
    return Target(
        {"server": str(server), "certificate-authority": str(ACCOUNT_FOLDER / "ca.crt")},
        {"tokenFile": str(ACCOUNT_FOLDER / "token")},
        namespace,
    )


def from_files(paths: Iterable[str], context: str | None) -> Target:
    """The first file to name a context, or to have an entry of some name, wins."""
    files = [file for path in paths if path and (file := Path(path).expanduser()).exists()]
    if not files:
        raise FileNotFoundError("no such file; name one with --kubeconfig")
    entries: dict[str, dict[str, Json]] = {"cluster": {}, "user": {}, "context": {}}
    for file in files:
        config = Fields(yaml.safe_load(file.read_bytes()) or {}, file.name)
        context = context or str(config.data.get("current-context") or "")
        for kind, by_name in entries.items():
            for each in config.children(f"{kind}s"):
                entry = _anchored(each.child(kind), file.absolute().parent)
                by_name.setdefault(str(each.data.get("name")), entry)

    def named(kind: str, name: object) -> Json:
        if str(name) not in entries[kind]:
            raise ValueError(f"there is no {kind} {name}")
        return entries[kind][str(name)]

    if not context:
        raise ValueError("no current-context is set; name one with --context")
    chosen = named("context", context)
    cluster = named("cluster", chosen.get("cluster"))
    if "server" not in cluster:
        raise ValueError(f"cluster {chosen['cluster']} has no server")
    user = entries["user"].get(str(chosen.get("user")), {})
    return Target(cluster, user, str(chosen.get("namespace", "default")))


def _anchored(entry: Fields, folder: Path) -> Json:
    """A path is relative to the file that has it. So is a command with a slash."""
    found = {key: value for key, value in entry.data.items() if value not in (None, "")}
    found |= {key: str(folder / entry.text(key)) for key in _PATHS if key in found}
    if os.sep in (command := entry.child("exec").text("command")):
        found["exec"] = {**found["exec"], "command": str(folder / command)}
    return found
