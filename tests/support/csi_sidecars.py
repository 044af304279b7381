"""The stand-in CSI driver with two more of its sidecars' jobs: expansion, and Immediate classes."""

from extender.sandbox.background import request_of, unless_gone
from extender.sandbox.csi import CsiDriver

NO_SPACE = "rpc error: code = ResourceExhausted desc = no enough space left on VG"


class FullCsiDriver(CsiDriver):
    def __init__(self, api, lateness):
        super().__init__(api, lateness)
        self.immediate = {}
        """By class: the pools that its allowedTopologies admit. The emptiest gets the volume."""
        self._sizes_tried = set()

    def _on_claim(self, change, claim):
        spec, attempt = claim["spec"], (claim["metadata"]["uid"], request_of(claim))
        pools = self.immediate.get(spec.get("storageClassName"))
        if change == "DELETED" or not (pools or spec.get("volumeName") in self._made):
            super()._on_claim(change, claim)
        elif attempt not in self._sizes_tried:
            self._sizes_tried.add(attempt)
            if spec.get("volumeName"):
                self._spawn(self._expand(claim))
            else:
                self._spawn(self._create(claim, max(pools, key=lambda pool: pool.free)))

    async def _expand(self, claim):
        """As external-resizer does, it reports a failure in a condition of the claim."""
        name, size = claim["spec"]["volumeName"], request_of(claim)
        pool, capacity = self._made[name], {"capacity": {"storage": str(size)}}
        if (extra := size - pool.volumes[name]) <= 0:
            return
        if extra > pool.free:
            failure = {"type": "ControllerResizeError", "status": "True", "message": NO_SPACE}
            await self._patch_claim(claim, {"status": {"conditions": [failure]}}, "/status")
            return
        pool.volumes[name] = size
        self._measure(pool)
        with unless_gone():
            await self._api.patch("PersistentVolume", name, {"spec": capacity})
        await self._patch_claim(claim, {"status": capacity}, "/status")
