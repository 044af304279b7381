"""Whether the kube-scheduler beside us is the one that leads."""

from collections.abc import Callable
from dataclasses import replace

from extender.kube.cache import Cache
from extender.kube.resources import LEASES


class Leadership:
    def __init__(self, cache: Cache, lease: str, host: str, on_change: Callable[[], None]) -> None:
        """Without a Lease there is no other scheduler, and we always lead."""
        self._lease = lease
        self._host = host
        self._holders = None
        if lease:
            resource = replace(LEASES, only=lease)
            self._holders = cache.watch(
                resource, lambda each: each.child("spec").text("holderIdentity")
            )
            self._holders.subscribe(lambda *_: on_change())

    @property
    def ours(self) -> bool:
        if self._holders is None:
            return True
        # kube-scheduler calls itself HOSTNAME_UUID.
        holder = self._holders.get(self._lease) or ""
        return self._host in (holder, holder.rpartition("_")[0])
