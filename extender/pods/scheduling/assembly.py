"""Puts the pod service together. Nothing else names a storage driver."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from extender.engine.rules import Rule
from extender.engine.signals import Clock
from extender.kube.client import KubeClient
from extender.pods.drivers.csi_capacity.driver import CsiCapacity
from extender.pods.drivers.hwameistor.driver import HwameiStor
from extender.pods.drivers.local_path.driver import LocalPath
from extender.pods.framework.context import Context
from extender.pods.framework.options import Options
from extender.pods.scheduling.service import PodService
from extender.pods.volumes.cycle_state import CycleState
from extender.pods.volumes.driver import Driver
from extender.pods.volumes.plugin import VolumePlugin
from extender.pods.volumes.rules import RULES
from extender.pods.volumes.storage import Storage

DriverType = Callable[[Storage], Driver[Any]]

DRIVERS: Sequence[DriverType] = [HwameiStor, CsiCapacity, LocalPath]
"""A claim goes to the first that owns its provisioner, and to a generic one last."""


def assemble(
    client: KubeClient,
    options: Options,
    clock: Clock = time.monotonic,
    *,
    drivers: Sequence[DriverType] = DRIVERS,
    rules: Sequence[Rule[CycleState]] = RULES,
) -> PodService:
    context = Context(client, options, clock)
    storage = Storage(context)
    return PodService(context, VolumePlugin(storage, [each(storage) for each in drivers], rules))
