"""Events, posted in the background."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime

import structlog
from cachetools import TTLCache

from extender.kube.client import ApiError, KubeClient
from extender.kube.resources import EVENTS, Resource

log = structlog.get_logger()

BACKLOG = 5000
MESSAGE_LENGTH = 1024
INTERVAL = 0.1
REPEAT_AFTER = 600.0
"""One object gets the same reason and gist no more often than this."""


@dataclass(frozen=True, slots=True)
class Notice:
    resource: Resource
    key: str
    uid: str
    reason: str
    message: str
    gist: str = ""
    """When this changes, the message is news."""
    type: str = "Warning"


class EventPoster:
    """Best effort: every notice is logged too, so one that cannot be posted is not lost."""

    def __init__(
        self,
        client: KubeClient,
        clock: Callable[[], float],
        reporter: str = "kube-placement-extender",
    ) -> None:
        self._reporter = reporter
        self.muted = False
        self._recent: TTLCache[tuple[str, str], str] = TTLCache(100_000, REPEAT_AFTER, clock)
        self._client = client
        self._backlog: asyncio.Queue[Notice] = asyncio.Queue(BACKLOG)

    def is_news(self, uid: str, reason: str, gist: str) -> bool:
        return self._recent.get((uid, reason)) != gist

    def warn(self, notice: Notice) -> None:
        if self.muted or not self.is_news(notice.uid, notice.reason, notice.gist):
            return
        self._recent[notice.uid, notice.reason] = notice.gist
        log.warning(notice.message, reason=notice.reason, kind=notice.resource.kind, key=notice.key)
        if not self._backlog.full():
            self._backlog.put_nowait(notice)

    async def run(self) -> None:
        while True:
            notice = await self._backlog.get()
            try:
                await self._post(notice)
            except ApiError as error:
                log.warning("cannot post an Event", key=notice.key, error=str(error))
            await asyncio.sleep(INTERVAL)

    async def _post(self, notice: Notice) -> None:
        namespace, _, name = notice.key.partition("/")
        now = datetime.now(UTC).isoformat(timespec="seconds")
        event = {
            "metadata": {"generateName": f"{name}-"},
            "involvedObject": {
                "apiVersion": notice.resource.api_version,
                "kind": notice.resource.kind,
                "namespace": namespace,
                "name": name,
                "uid": notice.uid,
            },
            "type": notice.type,
            "reason": notice.reason,
            "message": notice.message[:MESSAGE_LENGTH],
            "action": "Scheduling",
            "source": {"component": self._reporter},
            "reportingComponent": self._reporter,
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        await self._client.create(EVENTS.path(f"{namespace}/"), event)
