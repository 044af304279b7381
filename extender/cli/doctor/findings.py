"""What a check reports."""

import shlex
from dataclasses import dataclass
from typing import Literal

INSTALL = "kubectl apply -k manifests"

Level = Literal["failure", "warning"]


@dataclass(frozen=True, slots=True)
class Finding:
    message: str
    fix: str
    level: Level = "failure"


def kubectl(*words: str) -> str:
    return shlex.join(["kubectl", *words])
