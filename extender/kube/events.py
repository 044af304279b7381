"""Events, posted in the background."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime

import structlog
from cachetools import TTLCache

from extender.kube.client import KubeClient
from extender.kube.fair_queue import FairQueue
from extender.kube.resources import EVENTS, Resource

log = structlog.get_logger()

BACKLOG = 20_000
BACKLOG_PER_NAMESPACE = 5000
NAME_LENGTH = 58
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
    dedupe_key: str = ""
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
        self._backlog = FairQueue[Notice](BACKLOG_PER_NAMESPACE, BACKLOG)
        self._work = asyncio.Event()

    def should_post(self, uid: str, reason: str, dedupe_key: str) -> bool:
        return self._recent.get((uid, reason)) != dedupe_key

    def warn(self, notice: Notice) -> None:
        if self.post(notice):
            kind = notice.resource.kind
            log.warning(notice.message, reason=notice.reason, kind=kind, key=notice.key)

    def post(self, notice: Notice) -> bool:
        """For a caller that logs it. Returns whether it was news."""
        uid = notice.uid or notice.key
        if self.muted or not self.should_post(uid, notice.reason, notice.dedupe_key):
            return False
        self._recent[uid, notice.reason] = notice.dedupe_key
        self._backlog.put(notice.key.rpartition("/")[0], notice)
        self._work.set()
        return True

    async def run(self) -> None:
        while True:
            await self._work.wait()
            self._work.clear()
            while self._backlog:
                notice = self._backlog.pop()
                try:
                    await self._post(notice)
                except Exception as error:
                    log.warning("cannot post an Event", key=notice.key, error=str(error))
                await asyncio.sleep(INTERVAL)

    async def _post(self, notice: Notice) -> None:
        namespace, _, name = notice.key.rpartition("/")
        now = datetime.now(UTC).isoformat(timespec="seconds")
        event = {
            "metadata": {"generateName": f"{name[:NAME_LENGTH].rstrip('.')}-"},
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
        await self._client.create(EVENTS.path(f"{namespace or 'default'}/"), event)
