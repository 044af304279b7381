"""What a check of doctor's reports."""

import shlex
from dataclasses import dataclass
from http import HTTPStatus
from typing import Literal

from extender.kube.client import ApiError, KubeClient
from extender.kube.fields import Fields

Level = Literal["failure", "unchecked", "warning"]
"""The gravest first, which is also their alphabetical order."""

AS_ADMINISTRATOR = "extender doctor --context ADMINISTRATOR"


@dataclass(frozen=True, slots=True)
class Finding:
    message: str
    fix: str
    level: Level = "failure"


def unchecked(what: str, fix: str = AS_ADMINISTRATOR) -> Finding:
    return Finding(what, fix, "unchecked")


def kubectl(*words: str) -> str:
    return shlex.join(["kubectl", *words])


def replace_class(name: str) -> str:
    """The command that changes a StorageClass, which cannot be edited in place."""
    file, fetch = shlex.quote(f"{name}.yaml"), kubectl("get", "storageclass", name, "-o", "yaml")
    return f"{fetch} > {file} && ${{EDITOR:-vi}} {file} && kubectl replace --force -f {file}"


async def list_if_any(client: KubeClient, path: str, field: str) -> list[Fields]:
    try:
        return Fields(await client.get(path)).children(field)
    except ApiError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            return []
        raise
