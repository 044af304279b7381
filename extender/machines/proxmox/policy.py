"""What the operator chose for one cluster."""

from dataclasses import dataclass

FILTERS = ("NodeName", "CPUOvercommit", "MemoryOvercommit", "NodeRegex")
PLUGINS = {"filters": FILTERS, "scores": ("NodeResource",), "vmids": ("Range", "Regex")}
"""The k8s-proxmox scheduler's names, by the section of its configuration file."""


@dataclass(frozen=True, slots=True)
class Policy:
    hold_timeout: float
    cpu_overcommit: float
    memory_overcommit: float | None
    memory_adjustment: int | None
    """If unset, each of these two limits applies only to the strategy that it came with."""
    disk_overcommit: float
    allowed_nodes: tuple[str, ...]
    maintenance_nodes: tuple[str, ...]
    vmid_rest: float
    disabled: frozenset[str]
    """k8s-proxmox's plugins. All but the two limits concern least-loaded alone."""
