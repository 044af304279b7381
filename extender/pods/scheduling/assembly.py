"""Puts the pod service together. Nothing else names a storage driver."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from extender.engine.signals import Clock
from extender.kube.client import KubeClient
from extender.pods.context import Context
from extender.pods.drivers.hwameistor.driver import HwameiStor
from extender.pods.drivers.published.driver import Published
from extender.pods.options import Options
from extender.pods.rules import Rule
from extender.pods.scheduling.service import PodService
from extender.pods.volumes.case import VolumeCase
from extender.pods.volumes.driver import Driver
from extender.pods.volumes.plugin import VolumePlugin
from extender.pods.volumes.rules import RULES
from extender.pods.volumes.storage import Storage

DriverType = Callable[[Storage], Driver[Any]]

DRIVERS: Sequence[DriverType] = [HwameiStor, Published]
"""A claim goes to the first that owns its provisioner, and to a generic one last."""


def assemble(
    client: KubeClient,
    options: Options,
    clock: Clock = time.monotonic,
    *,
    drivers: Sequence[DriverType] = DRIVERS,
    rules: Sequence[Rule[VolumeCase]] = RULES,
) -> PodService:
    context = Context(client, options, clock)
    storage = Storage(context)
    return PodService(context, VolumePlugin(storage, [each(storage) for each in drivers], rules))
