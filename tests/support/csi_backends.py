"""Stand-ins for the back ends of CSI drivers whose figure is not one node's free space.

They publish nothing by themselves: the test writes each figure, as late as it likes.
"""

import math

from extender.sandbox import csi, objects
from extender.sandbox.background import StandIn, request_of, selected_node
from extender.sandbox.objects import GIB, merged

HOST = "kubernetes.io/hostname"
THIN = math.inf


class Backends(StandIn):
    def __init__(self, api):
        super().__init__(api)
        self.failed = []
        self._classes, self._busy = {}, set()
        self._listeners["PersistentVolumeClaim"] = self._on_claim

    async def add(self, name, driver, pools, maximum=None, labels=None, **parameters):
        """A class, with its nodes and a figure of 100Gi for each.

        `pools` has each node's list of free GiB, one for each volume group. Nodes may share a list.
        """
        self._classes[name] = driver, pools
        await self._api.create(csi.csi_driver(driver), csi.csi_class(name, driver, **parameters))
        for node in pools:
            figure = csi.figure(f"{name}-{node}", name, {HOST: node}, 100 * GIB)
            await self._api.create(
                objects.node(node, labels=labels), merged(figure, {"maximumVolumeSize": maximum})
            )

    def _on_claim(self, _change, claim):
        uid, node = claim["metadata"]["uid"], selected_node(claim)
        if not node:
            self._busy.discard(uid)
        elif uid not in self._busy:
            self._busy.add(uid)
            self._spawn(self._create(claim, node))

    async def _create(self, claim, node):
        name, size = claim["spec"]["storageClassName"], request_of(claim)
        driver, pools = self._classes[name]
        if not (fitting := [free for free in pools[node] if free >= size / GIB]):
            self.failed.append(claim["metadata"]["name"])
            await self._send_back(claim)
            return
        pools[node][pools[node].index(min(fitting))] -= size / GIB
        volume = f"pvc-{claim['metadata']['uid']}"
        await self._bind(
            claim, csi.local_persistent_volume(volume, size, name, {HOST: node}, driver)
        )
