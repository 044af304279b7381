"""A stand-in Proxmox VE API with the real one's quirks, and our server in front of it."""

import asyncio
import contextlib
import itertools
import re

import aiohttp
from aiohttp import web

from extender.cli.proxmox.serve import service_of
from extender.cli.proxmox.settings import ProxmoxSettings
from extender.server.placements import make_placements_app
from tests.support.world import ManualClock

MIB, GIB = 2**20, 2**30
TOKEN = "placer@pve!test=not-a-real-secret"
_FIGURES = ("cpu", "maxcpu", "mem", "maxmem")
_DRIVE = r"(ide|sata|scsi|virtio|efidisk|tpmstate)\d"


class StandInProxmox:
    def __init__(self):
        self.rows = [{"type": "sdn", "id": "sdn/pve1/zone"}, {"type": "pool", "pool": "web"}]
        self.privileges = {"Sys.Audit", "VM.Audit", "Datastore.Audit"}
        self.token, self.first_id, self.id_limit, self.url = TOKEN, 100, 1_000_000, None
        self.configs, self.hidden_storages = {}, set()
        self.version, self.zfs_caches, self.ha_rules = 9, {}, []
        self.calls = []
        self.before_reply = None
        """Awaited with each request, once its reply is made. It may return another."""

    def node(self, name, mib=64 * 1024, cpus=16, disk_gib=1000, **fields):
        """Unless `mem` says otherwise, the host itself uses next to none of its memory."""
        figures = {"cpu": 0.1, "maxcpu": cpus, "mem": 1, "maxmem": mib * MIB}
        self.rows.append({"type": "node", "node": name, "status": "online"} | figures | fields)
        self.storage(name, "local", 9999, content="iso,backup,vztmpl", plugintype="dir")
        if disk_gib:
            self.storage(name, "local-lvm", disk_gib)

    def update(self, node, **fields):
        self._row(type="node", node=node).update(fields)

    def storage(self, node, name, gib, **fields):
        row = {"type": "storage", "node": node, "storage": name, "status": "available", "shared": 0}
        sizes = {"maxdisk": (gib + 1) * GIB, "disk": GIB, "content": "rootdir,images"}
        kind = {"plugintype": "rbd" if fields.get("shared") else "lvmthin"}
        self.rows.append(row | sizes | kind | fields)

    def guest(self, vmid, node, mib=None, cpus=1, status="running", kind="qemu", **fields):
        """Without a size it has no statistics yet, as for ten seconds after it is created."""
        self.destroy(vmid)
        row = {
            "type": kind,
            "id": f"{kind}/{vmid}",
            "node": node,
            "vmid": vmid,
            "status": "unknown",
        }
        if mib is not None:
            row |= {"status": status, "maxmem": mib * MIB, "maxcpu": cpus, "template": ""}
        if kind == "lxc":
            row |= {"vmid": str(vmid), "maxdisk": str(8 * GIB)}
        self.rows.append(row | fields)
        if mib is None:
            self.rows[-1].pop("name", None)
        disk = f"local-lvm:disk-0,size={self.rows[-1].get('maxdisk', 0)}"
        self.configs[vmid] = {"rootfs" if kind == "lxc" else "scsi0": disk}

    def ha_rule(self, name, *vmids, **fields):
        """With `nodes` it is a node affinity rule, and with `affinity` a resource affinity rule."""
        kinds = ("ct" if self._row(vmid=str(vmid)) else "vm" for vmid in vmids)
        resources = ",".join(f"{kind}:{vmid}" for kind, vmid in zip(kinds, vmids, strict=True))
        kind = (
            {"type": "node-affinity", "strict": 0}
            if "nodes" in fields
            else {"type": "resource-affinity"}
        )
        rule = {
            "rule": name,
            "resources": resources,
            "order": len(self.ha_rules) + 1,
            "digest": "0",
        }
        self.ha_rules.append(rule | kind | fields)

    def template(self, vmid, node, tags="", **drives):
        self.guest(vmid, node, 512, status="stopped", template=1, tags=tags)
        self.configs[vmid] = {"name": "template", "template": 1, "cores": 1, **drives}

    def build(self, answer, mib=1024, cpus=1, template=None, **fields):
        """Creates or clones, and starts. It fails where qemu-server would."""
        node, vmid = answer["node"], answer["vmid"]
        assert not self._row(vmid=vmid), f"VM {vmid} already exists"
        assert cpus <= self._row(type="node", node=node)["maxcpu"], "too many vcpus"
        if template and (source := self._row(vmid=template))["node"] != node:
            drives = (v for k, v in self.configs[template].items() if re.match(_DRIVE, k))
            for name in {
                answer["storage"],
                *re.findall(r"^(?:file=)?([\w-]+):", "\n".join(drives), re.M),
            }:
                assert self._row(storage=name, node=source["node"])["shared"], f"{name} is local"
                assert self._row(storage=name, node=node), f"{name} is not on {node}"
        if template and not answer["fullClone"]:
            self._check_linked_clone(template, answer["storage"])
        tags = self._row(vmid=template)["tags"] if template else ""
        self.guest(vmid, node, mib, cpus, **{"tags": tags} | fields)

    def _check_linked_clone(self, template, expected_storage):
        """It takes no `storage`, and stays on its template's."""
        assert self._row(vmid=template)["template"], "a VM that is no template is cloned in full"
        for key, drive in self.configs[template].items():
            if re.match(_DRIVE, key) and "media=cdrom" not in drive:
                name = re.search(r"([\w-]+):", drive)[1]
                assert name == expected_storage, f"the linked clone's {key} is on {name}"
                assert self._row(storage=name)["plugintype"] not in ("lvm", "iscsi"), (
                    "not supported"
                )

    def _row(self, **fields):
        return next((row for row in self.rows if fields.items() <= row.items()), None)

    def destroy(self, vmid):
        self.rows = [row for row in self.rows if int(row.get("vmid", 0)) != vmid]

    def _visible(self):
        for row in self.rows:
            needed = {"qemu": "VM.Audit", "lxc": "VM.Audit", "storage": "Datastore.Audit"}
            if row["type"] == "node" and "Sys.Audit" not in self.privileges:
                yield {key: value for key, value in row.items() if key not in _FIGURES}
            elif row["type"] == "node" and row["status"] != "online":
                yield {key: value for key, value in row.items() if key not in ("cpu", "mem")}
            elif row.get("storage") in self.hidden_storages:
                continue
            elif row["type"] not in needed or needed[row["type"]] in self.privileges:
                yield row

    def _reply(self, request):
        taken = {int(row["vmid"]) for row in self.rows if "vmid" in row}
        if request.headers.get("Authorization") != f"PVEAPIToken={self.token}":
            return web.Response(status=401, reason="invalid token value!")
        if request.path == "/api2/json/cluster/resources":
            return web.json_response({"data": list(self._visible())})
        if request.path == "/api2/json/cluster/options":
            limits = {"lower": str(self.first_id), "upper": str(self.id_limit)}
            return web.json_response({"data": {"keyboard": "en-us", "next-id": limits}})
        if request.path == "/api2/json/access/permissions":
            granted = dict.fromkeys(self.privileges, 1)
            return web.json_response({"data": {request.query["path"]: granted}})
        if found := re.fullmatch(r"/api2/json/nodes/(.+)/(?:qemu|lxc)/(\d+)/config", request.path):
            return self._config(found[1], int(found[2]))
        if found := re.fullmatch(r"/api2/json/nodes/(.+)/rrddata", request.path):
            return self._statistics(found[1], request.query)
        if request.path == "/api2/json/cluster/ha/rules":
            if self.version < 9:
                return web.Response(
                    status=501, reason="Method 'GET /cluster/ha/rules' not implemented"
                )
            return web.json_response({"data": self.ha_rules})
        assert request.path == "/api2/json/cluster/nextid"
        if (asked := request.query.get("vmid")) and int(asked) in taken:
            errors = {"vmid": f"VM {asked} already exists"}
            return web.json_response({"data": None, "errors": errors}, status=400)
        free = next(n for n in itertools.count(self.first_id) if n not in taken)
        if not asked and free >= self.id_limit:
            reason = f"unable to get any free VMID in range [{self.first_id}, {self.id_limit}]"
            return web.json_response({"data": None}, status=500, reason=reason)
        return web.json_response({"data": asked or str(free)})

    def _statistics(self, node, query):
        """A row a minute, of which the last is not filled in yet. The ARC is there from 9.0."""
        assert query["timeframe"] == "hour"
        arc = {"arcsize": float(self.zfs_caches.get(node, 0))} if self.version >= 9 else {}
        rows = [{"time": 60 * minute, "memused": 1.5, **arc} for minute in range(59)]
        return web.json_response({"data": [*rows, {"time": 3540}]})

    def _config(self, node, vmid):
        if self._row(type="node", node=node)["status"] != "online":
            return web.Response(status=595, reason="No route to host")
        if vmid not in self.configs:
            return web.Response(
                status=403, reason=f"Permission check failed (/vms/{vmid}, VM.Audit)"
            )
        return web.json_response({"data": self.configs[vmid]})

    async def _handle(self, request):
        self.calls.append(request.path_qs.removeprefix("/api2/json/cluster/"))
        reply = self._reply(request)
        instead = self.before_reply and await self.before_reply(request)
        return instead if isinstance(instead, web.Response) else reply

    def stall_next_inventory(self):
        """Returns two events: that it has been made, and one to set for it to be sent."""
        made, proceed = asyncio.Event(), asyncio.Event()

        async def stall(request):
            if request.path.endswith("resources"):
                self.before_reply = None
                made.set()
                await proceed.wait()

        self.before_reply = stall
        return made, proceed

    async def serve(self, aiohttp_server, **options):
        app = web.Application()
        app.add_routes([web.get("/{path:.*}", self._handle)])
        self.server = await aiohttp_server(app, **options)
        self.url = str(self.server.make_url(""))
        return self


class Placer:
    """Our routes, in this process, with a clock that the test steps."""

    def __init__(self, client, clock, service):
        self.client, self.clock, self.service = client, clock, service
        self._numbers = itertools.count()

    async def post(self, name=None, mib=1024, cores=1, query=None, **fields):
        body = {"name": name or f"new{next(self._numbers)}", "cores": cores, "memoryMiB": mib}
        response = await self.client.post("/placements", json=body | fields, params=query)
        return response.status, await response.json()

    async def place(self, *arguments, **fields):
        status, body = await self.post(*arguments, **fields)
        assert status == 200, body
        return body

    async def node(self, *arguments, **fields):
        return (await self.place(*arguments, **fields))["node"]

    async def refusal(self, *arguments, status=409, **fields):
        found, body = await self.post(*arguments, **fields)
        assert found == status, body
        return body

    async def fits(self, mib=1, **fields):
        status, body = await self.post(mib=mib, query={"dryRun": "true"}, **fields)
        assert status in (200, 409), body
        return status == 200

    async def has_room_for_exactly(self, mib, **fields):
        return (not mib or await self.fits(mib, **fields)) and not await self.fits(
            mib + 1, **fields
        )

    async def states(self):
        listed = await (await self.client.get("/placements")).json()
        return {each["name"]: each["state"] for each in listed["placements"]}


@contextlib.asynccontextmanager
async def placer_for(aiohttp_client, bearer_token="", **settings):
    clock = ManualClock()
    async with service_of(ProxmoxSettings(**{"token": TOKEN} | settings), clock) as service:
        app = make_placements_app(service, bearer_token)
        client = await aiohttp_client(app, connector=aiohttp.TCPConnector(limit=0))
        yield Placer(client, clock, service)
