"""The clusters behind one front, with a time limit, metrics and replies as JSON."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from datetime import UTC, datetime
from functools import partial

import structlog
from prometheus_client import CollectorRegistry, Counter, Gauge

from extender.kube.fields import Json
from extender.machines.proxmox.answer import Answer
from extender.machines.proxmox.cluster import Cluster
from extender.machines.proxmox.errors import BadField, Refused, Unavailable
from extender.machines.proxmox.placement import Placement, Stage
from extender.machines.proxmox.request import Request

log = structlog.get_logger()

DEFAULT_CLUSTER = "default"
# With the request's own arrival and one last wait for the state file, this stays under a minute.
TIME_LIMIT = 40.0
SURVEY_INTERVAL = 10.0
"""Proxmox refreshes its figures this often."""


@contextlib.asynccontextmanager
async def _in_time() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(TIME_LIMIT):
            yield
    except TimeoutError:
        raise Unavailable(f"Proxmox or the state file took over {TIME_LIMIT:g} s") from None


def _holds(cluster: Cluster) -> int:
    latest = cluster.reader.latest
    return sum(each.stage is not Stage.BUILT for each in latest.placements) if latest else 0


def _listed(cluster: str, placement: Placement) -> Json:
    def when(moment: float) -> str:
        return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")

    return {
        "name": placement.name,
        "cluster": cluster,
        "node": placement.node,
        "vmid": placement.vmid,
        "storage": placement.storage,
        "state": placement.stage.value,
        "createdAt": when(placement.created),
        "heldUntil": None if placement.stage is Stage.BUILT else when(placement.expires),
        "needs": placement.needs,
    }


class ProxmoxService:
    def __init__(self, clusters: Sequence[Cluster]) -> None:
        self._clusters = {each.name: each for each in clusters}
        self.metrics = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, ["cluster", *labels], registry=self.metrics)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(name, meaning, ["cluster"], registry=self.metrics)

        self._placed = counter("extender_placements", "New placements.")
        self._refusals = counter(
            "extender_refusals", "Refusals in which a rule had a part.", "rule"
        )
        holds = gauge("extender_holds", "Placements that held room at the last reading.")
        readable = gauge("extender_cluster_readable", "1 if the last reading succeeded.")
        for each in clusters:
            self._placed.labels(each.name)
            holds.labels(each.name).set_function(partial(_holds, each))
            readable.labels(each.name).set_function(partial(lambda c: not c.reader.problem, each))

    def not_ready(self) -> str:
        """One dead cluster must not take the others out of service."""
        problems = {name: each.reader.problem for name, each in self._clusters.items()}
        if not all(problems.values()):
            return ""
        return "; ".join(f"cluster {name}: {problem}" for name, problem in problems.items())

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for cluster in self._clusters.values():
                tasks.create_task(self._follow(cluster))

    async def place(self, request: Request, *, dry_run: bool) -> Answer:
        cluster = self._cluster(request.cluster)
        try:
            async with _in_time():
                answer = await cluster.place(request, dry_run=dry_run)
        except Refused as refused:
            if not dry_run:
                log.info("refused", cluster=cluster.name, name=request.name, cause=str(refused))
                for rule in {each.rule for each in refused.verdicts if not each.passes}:
                    self._refusals.labels(cluster.name, rule).inc()
            raise
        if not answer.is_repeat and not dry_run:
            self._placed.labels(cluster.name).inc()
            where = {"node": answer.node, "vmid": answer.vmid, "storage": answer.storage}
            log.info("placed", cluster=cluster.name, name=request.name, **where)
        return answer

    async def release(self, name: str, cluster: str | None) -> None:
        chosen = self._cluster(cluster)
        async with _in_time():
            if await chosen.release(name):
                log.info("released", cluster=chosen.name, name=name)

    async def placements(self, cluster: str | None) -> list[Json]:
        chosen = [self._cluster(cluster)] if cluster else list(self._clusters.values())
        async with _in_time():
            found = await asyncio.gather(*(each.placements() for each in chosen))
        return [_listed(c.name, one) for c, many in zip(chosen, found, strict=True) for one in many]

    def _cluster(self, name: str | None) -> Cluster:
        only = next(iter(self._clusters)) if len(self._clusters) == 1 else DEFAULT_CLUSTER
        if cluster := self._clusters.get(name or only):
            return cluster
        raise BadField("cluster", f"must be one of {', '.join(self._clusters)}")

    async def _follow(self, cluster: Cluster) -> None:
        reported = ""
        while True:
            with contextlib.suppress(Unavailable):
                await cluster.refresh()
            if (problem := cluster.reader.problem) and problem != reported:
                log.warning("cannot read the cluster", cluster=cluster.name, cause=problem)
            reported = problem
            await asyncio.sleep(SURVEY_INTERVAL)
