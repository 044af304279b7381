"""What we read of /cluster/ha/rules, which Proxmox has from 9.0."""

import re
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, TypeAdapter, ValidationError

from extender.engine.messages import first_fault
from extender.machines.proxmox.errors import Unavailable


def _vmids(resources: Any) -> list[str]:
    """From `vm:100,ct:101`."""
    return [each.rpartition(":")[2] for each in re.findall(r"[^;,\s]+", str(resources))]


def _priorities(nodes: Any) -> dict[str, str]:
    """From `pve1:2,pve2`."""
    pairs = (each.partition(":") for each in re.findall(r"[^;,\s]+", str(nodes)))
    return {node: priority or "0" for node, _, priority in pairs}


class HaRule(BaseModel, frozen=True):
    rule: str
    """Its name."""
    type: str
    resources: Annotated[frozenset[int], BeforeValidator(_vmids)] = frozenset()
    nodes: Annotated[dict[str, int], BeforeValidator(_priorities)] = {}
    strict: bool = False
    affinity: str = ""
    disable: bool = False
    errors: Any = None
    """Set if it conflicts with another rule or cannot be met. HA then ignores it."""

    @property
    def is_node_affinity(self) -> bool:
        return self.type == "node-affinity"

    @property
    def keeps_together(self) -> bool:
        return self.type == "resource-affinity" and self.affinity == "positive"

    @property
    def keeps_apart(self) -> bool:
        return self.type == "resource-affinity" and self.affinity == "negative"


_RULES = TypeAdapter(list[HaRule])


def read_ha_rules(rows: Any) -> dict[str, HaRule]:
    """By name. Raises Unavailable."""
    try:
        return {each.rule: each for each in _RULES.validate_python(rows)}
    except ValidationError as error:
        path, cause = first_fault(error)
        where = f"{path[1]} of a rule in " if len(path) > 1 else ""
        raise Unavailable(f"cannot read {where}/cluster/ha/rules: {cause}") from error
