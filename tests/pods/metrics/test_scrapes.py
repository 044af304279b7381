"""When a survey runs, and that it keeps out of the verbs' way."""

import asyncio
import gc
import sys

import pytest

from extender.pods.metrics import collector
from extender.pods.metrics.pacer import REST_PER_WORK, Pacer
from extender.sandbox import objects
from extender.server.app import make_app
from tests.support.metrics import Scraper, surveyed
from tests.support.moves import Site

FREE = 'extender_class_bytes{pool="HDD",state="free"}'


@pytest.fixture
async def free_gib(site, aiohttp_client):
    client = await aiohttp_client(make_app(site.service, 1))

    async def scrape():
        lines = (await (await client.get("/metrics")).text()).splitlines()
        return next((float(x.split()[-1]) / objects.GIB for x in lines if x.startswith(FREE)), None)

    return scrape


async def test_a_scrape_brings_fresh_figures_but_many_scrapes_make_one_survey(site, free_gib):
    assert await free_gib() == 300
    site.volume("data", ["a"], 10)
    assert await free_gib() == 300
    site.advance(collector.REUSE_SECONDS)
    assert await free_gib() == 290


async def test_only_the_leader_has_figures(site, free_gib):
    assert await free_gib() == 300
    site.context.acting = False
    assert await free_gib() is None


async def test_a_scrape_does_not_wait_for_a_long_survey_nor_show_old_figures(
    site, free_gib, monkeypatch
):
    assert await free_gib() == 300
    resume = asyncio.Event()
    monkeypatch.setattr(Pacer, "rest_if_due", lambda _: resume.wait())
    monkeypatch.setattr(collector, "SCRAPE_WAIT", 0)
    site.volume("data", ["a"], 10)
    site.advance(60)
    assert (await free_gib(), site.metric("extender_survey_age_seconds")) == (300, 60)
    site.advance(collector.OLDEST_SECONDS)
    assert await free_gib() is None
    resume.set()
    monkeypatch.setattr(collector, "SCRAPE_WAIT", 60)
    await free_gib()
    site.advance(collector.REUSE_SECONDS)
    assert await free_gib() == 290


async def test_a_part_that_fails_is_reported_and_leaves_the_others(site):
    site.pod("greedy", cpu="9")
    site.storage.pools = lambda: 1 / 0
    scraper = Scraper(site)
    await scraper.collector.survey(Pacer(site.clock))
    assert (scraper.values("class_bytes"), scraper.values("pending_pods")) == ({}, {"cpu": 1})
    assert site.metric("extender_object_failures_total", kind="none") == 1


def crowded(nodes):
    site = Site()
    for number in range(nodes):
        site.add_node(f"n{number}")
        site.volume(f"v{number}", [f"n{number}"], 1)
        site.run(f"db-{number}", f"n{number}", f"v{number}")
        site.claim(f"new{number}", 900)
        site.pod(f"waits{number}", f"new{number}")
    return site


async def test_a_survey_works_in_slices_and_rests_nine_times_as_long():
    """Time is counted in Python calls, at a microsecond each."""
    site, calls, rests = crowded(300), 0, []
    scraper = await surveyed(site)  # The first also fills caches that the verbs share.

    def count(_frame, event, _argument):
        nonlocal calls
        calls += event == "call"

    async def sleep(seconds):
        rests.append(seconds)

    gc.collect()
    sys.setprofile(count)
    try:
        await scraper.survey(Pacer(lambda: calls / 1e6, sleep))
    finally:
        sys.setprofile(None)
    assert len(rests) > 20
    assert max(rests) / REST_PER_WORK < 0.005
    assert sum(rests) == pytest.approx(9 * calls / 1e6, rel=0.1)


async def test_the_cluster_may_change_at_every_rest():
    site, numbers = crowded(30), iter(range(10_000))

    async def churn(_seconds):
        number = next(numbers)
        site.add_node(f"late{number}")
        site.pod(f"late{number}", cpu="9")
        if number < 30:
            for kind, prefix in [("Node", "n"), ("LocalStorageNode", "n"), ("Pod", "waits")]:
                site.delete(kind, f"{prefix}{number}")
        site.context.index.forget_unused()

    ticks = iter(range(10**6))
    scraper = await Scraper(site).survey(Pacer(lambda: next(ticks), churn))
    assert next(numbers) > 30
    assert scraper.gib("class_bytes")["HDD", "used"] == 30
    assert set(scraper.values("pending_pods")) == {"cpu"}
