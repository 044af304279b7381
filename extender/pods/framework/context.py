"""What the pod pipeline and its plugins share."""

import itertools
import operator
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager

from prometheus_client import CollectorRegistry, Counter, Gauge

from extender.engine.budget import WaitBudget
from extender.engine.deadlines import Deadlines
from extender.engine.ledger import Ledger
from extender.engine.nodes import NodeIndex
from extender.engine.plugins import PluginResult
from extender.engine.signals import Clock, Signals
from extender.kube.cache import Cache
from extender.kube.client import KubeClient
from extender.kube.events import EventPoster, Notice
from extender.kube.faults import Faults
from extender.kube.informer import Pacing
from extender.kube.resources import CLAIMS, NODES, PODS, Resource
from extender.pods.cluster.assumed import AssumedPods
from extender.pods.cluster.claims import Claim, read_claim
from extender.pods.cluster.deferred import DeferredWork, WorkLimit
from extender.pods.cluster.in_flight import InFlight
from extender.pods.cluster.model import LiveModel, Model
from extender.pods.cluster.node_labels import NodeLabels
from extender.pods.cluster.nodes import read_node
from extender.pods.cluster.pod import Pod, read_pod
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
        self.pods.uid_of = self.claims.uid_of = operator.attrgetter("uid")
        self.nodes = self.cache.watch(NODES, read_node)
        self.node_labels = NodeLabels(self.nodes)
        live = LiveModel(self.pods, self.nodes, self.index, self.signals, clock)
        self.model: Model = live
        self.assumed = AssumedPods(
            self.pods, self.index, self.signals, self.deadlines, clock, options.hold_timeout
        )
        self.in_flight: Model = InFlight(live, self.pods, self.assumed)

    def is_ours(self, pod: Pod) -> bool:
        """Whether it asks for a profile that calls the extender."""
        return pod.scheduler in self.options.scheduler_names

    def cached(self, pod: Pod) -> Pod | None:
        """The watch's record of this very pod, and not of another with its name."""
        cached = self.pods.get(pod.key)
        return cached if cached and cached.uid == pod.uid else None

    def work_for(self, pod: Pod, reads: PluginResult | None = None) -> WorkLimit:
        """`reads` is told what the work depends on."""
        return WorkLimit(self.deferred, reads or PluginResult(), pod.namespace)

    def guard(self, subject: Pod | Claim) -> AbstractContextManager[None]:
        """Reports whatever the work on it raises, and goes on after that."""
        return self.faults.guard(_resource_of(subject), subject.key, subject.uid)

    def warn(self, subject: Pod | Claim, reason: str, message: str, dedupe_key: str = "") -> None:
        resource = _resource_of(subject)
        self.events.warn(Notice(resource, subject.key, subject.uid, reason, message, dedupe_key))

    def gauge(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        Gauge(name, meaning, registry=self.metrics).set_function(read)

    def counter(self, name: str, meaning: str, **label: Iterable[str]) -> Counter:
        """The label's given values are there at 0, so that a rate shows their first count."""
        counter = Counter(name, meaning, list(label), registry=self.metrics)
        for value in itertools.chain(*label.values()):
            counter.labels(value)
        return counter


def _resource_of(subject: Pod | Claim) -> Resource:
    return PODS if isinstance(subject, Pod) else CLAIMS
