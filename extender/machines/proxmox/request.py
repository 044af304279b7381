"""What a caller asks for."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Annotated, Any, Literal

import orjson
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError
from pydantic.alias_generators import to_camel

from extender.engine.messages import first_fault
from extender.engine.spelling import suggestion
from extender.machines.proxmox.errors import BadField
from extender.machines.proxmox.id_patterns import FIRST_ID, LAST_ID, IdPattern, matcher

LARGEST_REQUEST = 64 * 2**10
APART_TAG, TOGETHER_TAG, PIN_TAG = "plb_anti_affinity_", "plb_affinity_", "plb_pin_"
"""ProxLB's."""

id_pattern = lru_cache(maxsize=8)(IdPattern)


def id_range(text: str) -> range:
    match = re.fullmatch(r"(\d{1,9})\s*-\s*(\d{1,9})", text, re.ASCII)
    if not match or not FIRST_ID <= int(match[1]) <= int(match[2]):
        raise ValueError(f"must be FIRST-LAST in rising order, from {FIRST_ID} to {LAST_ID}")
    return range(int(match[1]), int(match[2]) + 1)


def _accepted_by(read: Callable[[str], object]) -> AfterValidator:
    def check(text: str) -> str:
        read(text)
        return text

    return AfterValidator(check)


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a whole number")
    return value


def _listed(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _group_names(given: tuple[str, ...]) -> tuple[str, ...]:
    """As tags do, they ignore letter case. The whole tag will do for its name."""
    names = {each.lower().removeprefix(APART_TAG).removeprefix(TOGETHER_TAG) for each in given}
    return tuple(sorted(names))


def _plain(name: str) -> None:
    if not name.isprintable() or not name.strip("."):
        raise ValueError("must be printable, and more than dots")


# Terraform and Ansible send numbers and lists as strings.
Whole = Annotated[int, BeforeValidator(_not_a_flag)]
Name = Annotated[str, Field(min_length=1, max_length=253), _accepted_by(_plain)]
Groups = Annotated[
    tuple[Name, ...], Field(max_length=32), BeforeValidator(_listed), AfterValidator(_group_names)
]
Regex = Annotated[str, Field(max_length=256), _accepted_by(matcher)]


def _field(default: Any, metavar: str, description: str, **options: Any) -> Any:
    return Field(default, title=metavar, description=description, **options)


class Request(
    BaseModel, frozen=True, extra="forbid", alias_generator=to_camel, str_strip_whitespace=True
):
    name: Name = _field(..., "NAME", "asking again under this name gives the same answer")
    cores: Whole = _field(..., "COUNT", "per socket", ge=1, le=8192)
    memory_mib: Whole = _field(..., "MIB", "the VM's memory", alias="memoryMiB", ge=1, le=2**26)
    sockets: Whole = _field(1, "COUNT", "CPU sockets", ge=0, le=64)
    disk_gib: Whole = _field(0, "GIB", "the room for its disks", alias="diskGiB", ge=0, le=2**20)
    node: Name | None = _field(None, "NAME", "only this node")
    allowed_nodes: Annotated[tuple[Name, ...], BeforeValidator(_listed)] = _field(
        (), "NAMES", "only these nodes, instead of the cluster's allowedNodes"
    )
    node_regex: Regex | None = _field(None, "REGEX", "only nodes whose name matches")
    vmid: Whole | None = _field(None, "ID", "this vmid", ge=FIRST_ID, le=LAST_ID)
    vmid_range: Annotated[str, _accepted_by(id_range)] | None = _field(
        None, "FIRST-LAST", "else the lowest free vmid in this range"
    )
    vmid_regex: Annotated[Regex, _accepted_by(id_pattern)] | None = _field(
        None, "REGEX", "else the lowest free vmid from Proxmox's next one that matches"
    )
    template: Whole | None = _field(
        None, "ID", "only where this template can be cloned to", ge=FIRST_ID, le=LAST_ID
    )
    storage: Name | None = _field(None, "NAME", "only this storage")
    group: Name | None = _field(None, "TAG", "keep it away from the other members")
    apart: Groups = _field((), "GROUPS", "never on a node with another member")
    together: Groups = _field((), "GROUPS", "only on a node with another member, if there is one")
    ha_rules: Annotated[tuple[Name, ...], Field(max_length=32), BeforeValidator(_listed)] = _field(
        (), "RULES", "only where HA would leave it, once it has joined these HA rules"
    )
    strategy: Literal["least-loaded", "spread"] | None = _field(
        None, "NAME", "least-loaded, or spread, which is the default with a group"
    )
    cluster: Name | None = _field(None, "NAME", "one of the settings' clusters")

    @property
    def cpus(self) -> int:
        return self.cores * max(self.sockets, 1)

    @property
    def memory(self) -> int:
        return self.memory_mib << 20

    @property
    def spreads(self) -> bool:
        return self.strategy == "spread" if self.strategy else bool(self.group)

    def needs(self) -> dict[str, Any]:
        """As JSON. Two requests that mean the same have the same needs."""
        given = self.model_dump(mode="json", by_alias=True, exclude={"name", "cluster"})
        given["sockets"] = max(self.sockets, 1)
        given["allowedNodes"] = sorted(set(self.allowed_nodes))
        given["haRules"] = sorted(set(self.ha_rules))
        given["strategy"] = "spread" if self.spreads else "least-loaded"
        return {key: value for key, value in given.items() if value}


def fields_in(body: bytes) -> dict[str, Any]:
    try:
        fields = orjson.loads(body.decode("utf-8-sig"))
    except ValueError as error:
        raise BadField("", f"the request is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise BadField("", "the request must be a JSON object")
    return fields


def read_request(fields: dict[str, Any]) -> Request:
    """A field that is null or empty counts as left out. Raises BadField."""
    known = [str(each.alias) for each in Request.model_fields.values()]
    for key in fields:
        if key not in known:
            raise BadField(key[:100], f"is not a field{suggestion(key, known)}")
    try:
        return Request.model_validate({k: v for k, v in fields.items() if v not in (None, "")})
    except ValidationError as error:
        path, cause = first_fault(error)
        raise BadField(str(path[0]), str(cause)) from error
