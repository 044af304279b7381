"""Finds the cluster and the user that kubectl would."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from kubernetes_asyncio.config import incluster_config
from yarl import URL

from extender.kube.fields import Fields, Json
from extender.kube.kubectl_yaml import documents_in

ACCOUNT_FOLDER = Path(incluster_config.SERVICE_TOKEN_FILENAME).parent
OWN_FILE = "~/.kube/config"
_PATHS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")
_CONFLICTS = (
    ("certificate-authority", "certificate-authority-data"),
    ("certificate-authority", "insecure-skip-tls-verify"),
    ("certificate-authority-data", "insecure-skip-tls-verify"),
    ("client-certificate", "client-certificate-data"),
    ("client-key", "client-key-data"),
    ("token", "username"),
    ("tokenFile", "username"),
    ("exec", "auth-provider"),
)
_NEEDS = {
    "client-certificate": ("client-key", "client-key-data"),
    "client-certificate-data": ("client-key", "client-key-data"),
    "as-uid": ("as",),
    "as-groups": ("as",),
    "as-user-extra": ("as",),
}


@dataclass(frozen=True, slots=True)
class Target:
    """With the entries as a kubeconfig has them, but no relative path and no empty value."""

    cluster: Json
    user: Json
    namespace: str
    user_file: Path | None = None
    """The kubeconfig that has the user's entry."""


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
    user_files: dict[str, Path] = {}
    for file in files:
        documents = documents_in(file.read_bytes(), file.name)
        config = Fields(documents[0].value if documents else {}, file.name)
        context = context or str(config.data.get("current-context") or "")
        for kind, by_name in entries.items():
            for name, entry in _entries_in(config, kind).items():
                by_name.setdefault(name, _anchored(entry, file.absolute().parent))
        user_files = dict.fromkeys(entries["user"], file) | user_files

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
    user_name = str(chosen.get("user"))
    user = entries["user"].get(user_name, {})
    _check(cluster, user)
    return Target(cluster, user, str(chosen.get("namespace", "default")), user_files.get(user_name))


def _entries_in(config: Fields, kind: str) -> dict[str, Fields]:
    entries = {}
    for each in config.children(f"{kind}s"):
        if (name := str(each.data.get("name"))) in entries:
            raise ValueError(f"one file has two {kind}s named {name}")
        entries[name] = each.child(kind)
    return entries


def _check(cluster: Json, user: Json) -> None:
    """Refuses what kubectl refuses, where we would otherwise drop one of two fields."""
    given = {key for key, value in (cluster | user).items() if value}
    Fields(cluster, "cluster").flag("insecure-skip-tls-verify")  # The string "false" is an error.
    for one, other in _CONFLICTS:
        if {one, other} <= given:
            raise ValueError(f"{one} and {other} are both set; remove one")
    for field, needed in _NEEDS.items():
        if field in given and given.isdisjoint(needed):
            raise ValueError(f"{field} is set without {' or '.join(needed)}")


def _anchored(entry: Fields, folder: Path) -> Json:
    """A path is relative to the file that has it. So is a command with a slash."""
    found = {key: value for key, value in entry.data.items() if value not in (None, "")}
    found |= {key: str(folder / entry.text(key)) for key in _PATHS if key in found}
    if os.sep in (command := entry.child("exec").text("command")):
        found["exec"] = {**found["exec"], "command": str(folder / command)}
    return found
