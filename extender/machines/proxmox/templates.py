"""Where Proxmox will clone a template to."""

from extender.engine.nodes import Mask
from extender.engine.plugins import Plugin, PluginResult
from extender.machines.proxmox.errors import Refused
from extender.machines.proxmox.inventory import Guest, Inventory, Node
from extender.machines.proxmox.request import Request
from extender.machines.proxmox.snapshot import ClusterSnapshot

_LINKING_STORAGES = {"btrfs", "cifs", "dir", "glusterfs", "lvmthin", "nfs", "rbd", "zfs", "zfspool"}
"""The types that can make a linked clone. Plain LVM and iSCSI cannot."""


def template_of(request: Request, inventory: Inventory) -> Guest | None:
    """Raises Refused."""
    if not request.template:
        return None
    template = inventory.guests.get(request.template)
    if not template or template.is_container:
        cause = "is a container" if template else "does not exist, or the API token lacks VM.Audit"
        raise Refused(f"template {request.template} {cause}")
    return template


def can_link(template: Guest, snapshot: ClusterSnapshot, storage: str) -> bool:
    """Whether a linked clone ends up on that storage. It always stays on its template's."""
    there = snapshot.inventory.storages_on.get(template.node, {}).get(storage)
    all_there = snapshot.readings.template_drives.sizes.keys() == {storage}
    return bool(template.template and all_there and there and there.plugintype in _LINKING_STORAGES)


class Cloning(Plugin[Request]):
    def __init__(self, snapshot: ClusterSnapshot, template: Guest) -> None:
        self._snapshot = snapshot
        self._template = template
        self._drives = snapshot.readings.template_drives
        self._at_home = snapshot.inventory.storages_on.get(template.node, {})

    def assess(self, request: Request, offered: Mask) -> PluginResult:
        result, require = PluginResult(), self._snapshot.require
        add, name = result.filters.append, f"template {self._template.vmid}"
        home = self._snapshot.inventory.nodes.get(self._template.node)
        if not home or not home.online:
            why = f"{name} is on {self._template.node}, which is offline"
            add(require(lambda _: False, "template", why))
            return result
        local, doubt = self._local_drive(), self._doubt()
        if local or doubt:
            cause = local or f"{doubt}, so its storage is taken to be local"
            why = f"{name} can be cloned only on {home.node}: {cause}"
            add(require(lambda node: node is home, "template", why))
            result.notes = lambda: [] if local else [why]
        add(require(lambda node: node.arch == home.arch, "template", f"not {home.arch}, as {name}"))
        add(require(self._has_its_storages, "template", f"a storage of {name} is not available"))
        return result

    def _local_drive(self) -> str:
        for drive, name in self._drives.storages.items():
            if not name:
                return f"its {drive} is a device of that node"
            if name in self._at_home and not self._at_home[name].shared:
                return f"its {drive} is on local storage {name}"
        return ""

    def _doubt(self) -> str:
        if self._drives.problem:
            return f"its configuration cannot be read ({self._drives.problem})"
        hidden = (name for name in self._drives.storages.values() if name not in self._at_home)
        return next((f"the API token cannot see whether {name} is shared" for name in hidden), "")

    def _has_its_storages(self, node: Node) -> bool:
        there = self._snapshot.inventory.storages_on[node.node]
        visible = self._at_home.keys() & self._drives.storages.values()
        return all(name in there and there[name].status == "available" for name in visible)
