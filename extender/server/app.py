"""The routes."""

import time
from functools import partial

from aiohttp import web
from prometheus_client import Histogram

from extender.pods.metrics.collector import ClusterMetrics
from extender.pods.scheduling.service import PodService
from extender.server.probes import BeforeScrape, probe_routes
from extender.server.replies import host_scores, relative_scores
from extender.server.verbs import FORESEEN, Answer, Verbs, error_reply

LATENCY_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10)
BEFORE_SCRAPE = web.AppKey[BeforeScrape]("before scrape")
"""For another listener that serves the same metrics."""


def make_app(service: PodService, max_body_size: int) -> web.Application:
    latency = Histogram(
        "extender_verb_seconds",
        "Time to answer a verb.",
        ["verb"],
        buckets=LATENCY_BUCKETS,
        registry=service.context.metrics,
    )

    def timed(verb: str, answer: Answer, suffix: str = "") -> web.RouteDef:
        histogram = latency.labels(verb)

        async def handle(request: web.Request) -> web.StreamResponse:
            began = time.perf_counter()
            try:
                return await verbs.serve(answer, request)
            except FORESEEN as error:
                return error_reply(request, error)
            finally:
                histogram.observe(time.perf_counter() - began)

        return web.post(f"/{verb}{suffix}", handle)

    verbs = Verbs(service)
    app = web.Application(client_max_size=max_body_size)
    app[BEFORE_SCRAPE] = ClusterMetrics(service).before_scrape
    app.add_routes(
        [
            timed("filter", verbs.filter),
            timed("prioritize", partial(verbs.prioritize, host_scores)),
            timed("prioritize", partial(verbs.prioritize, relative_scores), "/relative"),
            timed("preempt", verbs.preempt),
            timed("bind", verbs.bind),
            *probe_routes(service.not_ready, service.context.metrics, app[BEFORE_SCRAPE]),
        ]
    )
    return app
