"""The metrics that describe a World's cluster."""

from extender.pods.metrics.collector import ClusterMetrics
from extender.pods.metrics.pacer import Pacer
from extender.sandbox.objects import GIB


class Scraper:
    def __init__(self, world):
        self.world = world
        self.collector = ClusterMetrics(world.service)

    async def survey(self, pacer=None):
        await self.collector.survey(pacer or Pacer(self.world.clock))
        assert not self.world.metric("extender_object_failures_total", kind="none")
        return self

    def values(self, name, unit=1):
        """By the values of the labels, or by the value of the only one."""
        (family,) = (each for each in self.collector.collect() if each.name == f"extender_{name}")
        found = {tuple(each.labels.values()): each.value / unit for each in family.samples}
        return {key[0] if len(key) == 1 else key: value for key, value in found.items()}

    def gib(self, name):
        return self.values(name, GIB)


async def surveyed(world):
    return await Scraper(world).survey()
