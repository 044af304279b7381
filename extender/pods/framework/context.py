"""What the pod pipeline and its plugins share."""

import time

from prometheus_client import CollectorRegistry

from extender.engine.budget import WaitBudget
from extender.engine.deadlines import Deadlines
from extender.engine.ledger import Ledger
from extender.engine.nodes import NodeIndex
from extender.engine.signals import Clock, Signals
from extender.kube.cache import Cache
from extender.kube.client import KubeClient
from extender.kube.events import EventPoster
from extender.kube.faults import Faults
from extender.kube.informer import Pacing
from extender.kube.resources import CLAIMS, NODES, PODS
from extender.pods.cluster.assumed import AssumedPods
from extender.pods.cluster.claims import read_claim
from extender.pods.cluster.deferred import DeferredWork
from extender.pods.cluster.in_flight import InFlight
from extender.pods.cluster.model import LiveModel, Model
from extender.pods.cluster.node_labels import NodeLabels
from extender.pods.cluster.nodes import read_node
from extender.pods.cluster.pod import read_pod
from extender.pods.framework.options import Options


class Context:
    def __init__(self, client: KubeClient, options: Options, clock: Clock) -> None:
        self.client = client
        self.options = options
        self.clock = clock
        self.unix_time = time.time
        self.signals = Signals()
        self.index = NodeIndex()
        self.ledger = Ledger(self.index, self.signals, clock)
        self.wait_budget = WaitBudget(clock, options.wait_budget)
        self.deferred = DeferredWork(self.wait_budget, self.signals)
        self.metrics = CollectorRegistry()
        self.events = EventPoster(client, clock)
        self.events.muted = True
        self.faults = Faults(self.events, self.metrics)
        self.deadlines = Deadlines(clock, self.faults.shield)
        pacing = Pacing.within(options.max_cache_age)
        self.cache = Cache(client, self.signals.emit, pacing, clock, self.faults)
        self.acting = False
        """Whether to do anything unasked: we lead, and the caches are current."""
        self.pods = self.cache.watch(PODS, read_pod)
        self.claim_annotations: list[str] = []
        """The keys that claims keep. A driver adds its own when it is made."""
        self.claims = self.cache.watch(CLAIMS, lambda raw: read_claim(raw, self.claim_annotations))
        self.nodes = self.cache.watch(NODES, read_node)
        self.node_labels = NodeLabels(self.nodes)
        live = LiveModel(self.pods, self.nodes, self.index, self.signals, clock)
        self.model: Model = live
        self.assumed = AssumedPods(
            self.pods, self.index, self.signals, self.deadlines, clock, options.hold_timeout
        )
        self.in_flight: Model = InFlight(live, self.pods, self.assumed)
        self.node_verdicts = self.model.nodes.verdicts
