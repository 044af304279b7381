"""Whether the manifests, the image and this command come from the same release."""

import re
from collections.abc import Iterator, Sequence

from extender import __version__
from extender.advice.installations import OUR_LABEL, Installation
from extender.kube.fields import Fields
from extender.pods.framework.findings import Finding

VERSION_ANNOTATION = "scheduling.extender/manifests-version"
FIRST_RELEASE = "0.1.0"
"""Its manifests state no version."""
_REPORTING_CONTAINER = "prepare"
_VERSION = re.compile(r"\d{1,9}\.\d{1,9}\.\d{1,9}")


def mismatches(installation: Installation, pods: Sequence[Fields]) -> Iterator[Finding]:
    if not (manifests := _of_manifests(installation)):
        return
    image = installation.extender_image
    # A tag can be reused, so what the image says of itself counts first.
    found = _reported_by(pods, image) or {_of_tag(image)}
    if wrong := sorted(found - {manifests, ""}):
        message = (
            f"version mismatch: the manifests of {installation.key} are {manifests}, but its image "
            f"{image} is {wrong[0]}. Build and push the image of {__version__}, and install that"
        )
        yield Finding(message, installation.reinstall("image.tag="))
    elif manifests != __version__:
        message = (
            f"version mismatch: {installation.key} is {manifests} and this command is "
            f"{__version__}, so its answers may differ. Upgrade the older one"
        )
        fix = (
            installation.reinstall() if _order(manifests) < _order(__version__) else "pip install ."
        )
        yield Finding(message, fix, "warning")


def may_know_more(installation: Installation) -> bool:
    """Whether it is a newer release than this command, or has shown that its settings work."""
    if _order(_of_manifests(installation)) > _order(__version__):
        return True
    tag = installation.extender_image.partition("@")[0].rpartition(":")[2].removeprefix("v")
    deployment, status = installation.deployment, installation.deployment.child("status")
    if _VERSION.fullmatch(tag) and _order(tag) > _order(__version__):
        return True
    counts = {status.integer(key) for key in ("replicas", "updatedReplicas", "readyReplicas")}
    current = status.integer("observedGeneration") == deployment.child("metadata").integer(
        "generation"
    )
    # A ConfigMap can have been edited since the pods started.
    in_template = not installation.settings.name.startswith("ConfigMap")
    return current and in_template and len(counts) == 1 and counts != {0}


def not_understood(installation: Installation, skipped: Sequence[str]) -> str:
    return (
        f"this command ({__version__}) ignores what it does not understand in the settings of "
        f"{installation.key}, so its answers may differ: {'; '.join(skipped)}"
    )


def _order(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d{1,9}", version)]


def _of_manifests(installation: Installation) -> str:
    """Empty for a Deployment that someone wrote themselves."""
    deployment = installation.deployment
    annotations = deployment.child("spec").child("template").child("metadata").child("annotations")
    shipped = OUR_LABEL in deployment.child("metadata").text_map("labels").items()
    return annotations.text(VERSION_ANNOTATION) or (FIRST_RELEASE if shipped else "")


def _of_tag(image: str) -> str:
    """Empty unless the tag could be one of our releases, and not the user's own numbering."""
    tag = image.partition("@")[0].rpartition(":")[2].removeprefix("v")
    return tag if _VERSION.fullmatch(tag) and _order(tag) <= _order(__version__) else ""


def _reported_by(pods: Sequence[Fields], image: str) -> set[str]:
    """The init container leaves `extender --version` as its termination message."""
    reported = set()
    for pod in pods:
        declared = pod.child("spec").children("initContainers")
        if (_REPORTING_CONTAINER, image) not in (
            (c.text("name"), c.text("image")) for c in declared
        ):
            continue
        for status in pod.child("status").children("initContainerStatuses"):
            message = status.child("state").child("terminated").text("message").strip()
            if status.text("name") == _REPORTING_CONTAINER and _VERSION.match(message):
                reported.add(message[:40])
    return reported
