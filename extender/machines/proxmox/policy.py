"""What the operator chose for one cluster."""

from dataclasses import dataclass

FILTERS = ("NodeName", "CPUOvercommit", "MemoryOvercommit", "NodeRegex")
PLUGINS = {"filters": FILTERS, "scores": ("NodeResource",), "vmids": ("Range", "Regex")}
"""The k8s-proxmox scheduler's names, by the section of its configuration file."""


@dataclass(frozen=True, slots=True)
class Policy:
    hold_timeout: float
    cpu_overcommit: float
    memory_overcommit: float
    memory_adjustment: int
    allowed_nodes: tuple[str, ...]
    maintenance_nodes: tuple[str, ...]
    vmid_rest: float
    disabled: frozenset[str]
    """Plugins of least-loaded."""
