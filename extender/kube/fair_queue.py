"""A queue in which tenants take turns."""

from collections import deque
from typing import Generic, TypeVar

T = TypeVar("T")


class FairQueue(Generic[T]):
    def __init__(self, each: int, total: int) -> None:
        """The limits are on one tenant's items, and on everyone's."""
        self._each = each
        self._total = total
        self._size = 0
        self._lanes: dict[str, deque[T]] = {}

    def __len__(self) -> int:
        return self._size

    def put(self, tenant: str, item: T) -> bool:
        """Whether there was room for it."""
        if self._size >= self._total or len(self._lanes.get(tenant, ())) >= self._each:
            return False
        self._lanes.setdefault(tenant, deque()).append(item)
        self._size += 1
        return True

    def pop(self) -> T:
        tenant = next(iter(self._lanes))
        lane = self._lanes.pop(tenant)
        item = lane.popleft()
        if lane:
            self._lanes[tenant] = lane
        self._size -= 1
        return item
