"""Finds the Deployments that run the extender, and reads how each starts it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from itertools import pairwise
from pathlib import PurePosixPath

from extender.kube.client import ApiError, KubeClient
from extender.kube.fields import Fields
from extender.kube.resources import CONFIG_MAPS, DEPLOYMENTS
from extender.pods.framework.findings import kubectl

PRODUCT = "kube-placement-extender"
OUR_LABEL = ("app.kubernetes.io/name", PRODUCT)
DEMO_MARKER = "default/extender-demo"
"""A ConfigMap by which `extender demo --keep` marks its cluster."""
APPLY = "kubectl apply -k manifests"
INSTALL = "helm install placement manifests/chart -n storage-system --create-namespace"


@dataclass(frozen=True, slots=True)
class File:
    name: str = ""
    content: str = ""
    unseen: str = ""
    """Why its content is not known."""


@dataclass(frozen=True, slots=True)
class Serving:
    """What an extender's settings come to."""

    names: frozenset[str] = frozenset()
    lease: str = ""
    port: int = 0
    """0 if the settings are not known."""
    tls: bool = False
    providers: frozenset[str] = frozenset()
    fault: str = ""
    """Why it cannot start with them."""
    skipped: tuple[str, ...] = ()
    """What this command makes of each setting that only a newer release understands."""


@dataclass(frozen=True, slots=True)
class Installation:
    deployment: Fields
    flags: Sequence[str]
    environment: dict[str, str]
    settings: File
    extender_image: str
    image: str
    """kube-scheduler's, if that is in the same pod."""
    scheduler_container: str
    scheduler_config: File
    serving: Serving = field(default_factory=Serving)

    @property
    def namespace(self) -> str:
        return self.deployment.child("metadata").text("namespace")

    @property
    def name(self) -> str:
        return self.deployment.child("metadata").text("name")

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def service_account(self) -> str:
        return _pod_of(self.deployment).text("serviceAccountName") or "default"

    @property
    def replicas(self) -> int:
        return self.deployment.child("spec").integer("replicas")

    @property
    def release(self) -> str:
        annotations = self.deployment.child("metadata").child("annotations")
        return annotations.text("meta.helm.sh/release-name")

    def reinstall(self, *values: str) -> str:
        """The command that puts back what we ship, with these of the chart's values."""
        if not self.release:
            return APPLY
        words = [f"helm upgrade {self.release} manifests/chart -n {self.namespace}"]
        managers = self.deployment.child("metadata").children("managedFields")
        if any((m.text("manager"), m.text("operation")) == ("helm", "Apply") for m in managers):
            words.append("--force-conflicts")  # Helm 4 stops at what was changed by hand.
        return " ".join([*words, "--reset-then-reuse-values", *(f"--set {v}" for v in values)])

    def kubectl(self, verb: str, *words: str) -> str:
        return kubectl(*verb.split(), "-n", self.namespace, f"deployment/{self.name}", *words)


async def find_installations(client: KubeClient, namespace: str) -> tuple[list[Installation], str]:
    """The main one first; or else why none can be seen. `namespace` is the second place to look."""
    refusal = ""
    for scope in ("", f"{namespace}/"):
        try:
            for query in ({"labelSelector": "=".join(OUR_LABEL)}, None):
                listed = Fields(await client.get(DEPLOYMENTS.path(scope), query)).children("items")
                ours = [(each, extender) for each in listed if (extender := _extender_in(each))]
                if found := [await _read(client, *each) for each in ours]:
                    return sorted(found, key=_precedence), ""
            break
        except ApiError as error:
            if error.status not in (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
                raise
            refusal = refusal or str(error)
    return [], refusal


def _precedence(installation: Installation) -> tuple[bool, bool, str]:
    return not installation.replicas, "canary" in installation.name, installation.key


def _pod_of(deployment: Fields) -> Fields:
    return deployment.child("spec").child("template").child("spec")


def _words(container: Fields) -> list[str]:
    return [*container.texts("command"), *container.texts("args")]


def _extender_in(deployment: Fields) -> Fields | None:
    labelled = OUR_LABEL in deployment.child("metadata").text_map("labels").items()
    pod = _pod_of(deployment)
    for container in (*pod.children("containers"), *pod.children("initContainers")):
        words, image = _words(container), container.text("image").rpartition("/")[2]
        serves = "serve" in words and {"ironcore", "proxmox"}.isdisjoint(words)
        if (serves and labelled) or (PRODUCT in image and (serves or not words)):
            return container
    return None


async def _read(client: KubeClient, deployment: Fields, extender: Fields) -> Installation:
    words = _words(extender)
    variables = [v for v in extender.children("env") if v.text("name").startswith("EXTENDER_")]
    environment = {each.text("name"): each.text("value") for each in variables}
    named = environment.pop("EXTENDER_CONFIG", "")
    settings = await _mounted(client, deployment, extender, _flag(words, "--config") or named)
    indirect = extender.has("envFrom") or any(each.has("valueFrom") for each in variables)
    if indirect or any("$(" in each for each in (*words, *environment.values())):
        settings = File(settings.name, settings.content, "the kubelet fills some of them in")
    schedulers = (
        each
        for each in _pod_of(deployment).children("containers")
        if any("kube-scheduler" in word for word in (each.text("image"), *_words(each)[:1]))
    )
    scheduler = next(schedulers, Fields({}))
    reader, config = scheduler, _flag(_words(scheduler), "--config")
    if config and config == _flag(words, "--scheduler-config-pipe"):
        reader, config = extender, _flag(words, "--scheduler-config-file")
    return Installation(
        deployment,
        words[words.index("serve") + 1 :] if words else [],
        environment,
        settings,
        extender.text("image"),
        scheduler.text("image"),
        scheduler.text("name"),
        await _mounted(client, deployment, reader, config),
    )


def _flag(words: list[str], name: str) -> str:
    parts = (part for word in words for part in word.split("=", 1))
    return next((value for flag, value in pairwise(parts) if flag == name), "")


async def _mounted(client: KubeClient, deployment: Fields, container: Fields, path: str) -> File:
    if not path:
        return File()
    namespace, file = deployment.child("metadata").text("namespace"), PurePosixPath(path)
    volumes = {each.text("name"): each for each in _pod_of(deployment).children("volumes")}
    for mount in container.children("volumeMounts"):
        volume, folder = volumes.get(mount.text("name")), mount.text("mountPath")
        if not volume or not file.is_relative_to(folder):
            continue
        inner = str(mount.text("subPath") / file.relative_to(folder))
        if annotation := _annotation_at(volume, inner):
            metadata = deployment.child("spec").child("template").child("metadata")
            return File(f"annotation {annotation}", metadata.child("annotations").text(annotation))
        if not (source := volume.child("configMap")):
            continue
        keys = {item.text("path"): item.text("key") for item in source.children("items")}
        name = f"ConfigMap {source.text('name')}"
        try:
            found = await client.get(CONFIG_MAPS.path(f"{namespace}/{source.text('name')}"))
        except ApiError as error:
            if error.status not in (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
                raise
            return File(name, unseen=str(error))
        return File(name, Fields(found).child("data").text(keys.get(inner, inner)))
    return File(path, unseen="it does not come from a ConfigMap or an annotation")


def _annotation_at(volume: Fields, path: str) -> str:
    """The pod's annotation that a downward API volume shows at this path, if any."""
    for item in volume.child("downwardAPI").children("items"):
        source = item.child("fieldRef").text("fieldPath")
        match = re.fullmatch(r"metadata\.annotations\['(.+)'\]", source)
        if match and item.text("path") == path:
            return match[1]
    return ""
