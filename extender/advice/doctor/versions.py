"""Kubernetes versions, as images and API servers give them."""

import re

from extender.kube.client import KubeClient
from extender.kube.fields import Fields

Version = tuple[int, ...]
"""The major, the minor and perhaps the patch. Empty if unknown."""


def _version_in(text: str) -> Version:
    match = re.match(r"v?(1)\.(\d+)\.(\d+)", text)
    return tuple(map(int, match.groups())) if match else ()


def of_image(image: str) -> Version:
    return _version_in(image.partition("@")[0].rpartition(":")[2])


async def of_cluster(client: KubeClient) -> Version:
    return _version_in(Fields(await client.get("/version")).text("gitVersion"))


def shown(version: Version) -> str:
    return ".".join(map(str, version))
