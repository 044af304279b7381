"""What a plan needs to know beyond the scheduler's caches: budgets, workloads and readiness."""

from collections.abc import Iterator
from dataclasses import dataclass
from http import HTTPStatus

from extender.kube.client import ApiError, KubeClient
from extender.kube.fields import Fields
from extender.kube.resources import NODES, PODS, Resource
from extender.kube.selectors import Selector, read_selector
from extender.kube.store import key_of
from extender.pods.cluster.pod import REBUILD, Pod

BUDGETS = Resource("PodDisruptionBudget", "policy/v1", "poddisruptionbudgets")
STATEFUL_SETS = Resource("StatefulSet", "apps/v1", "statefulsets")
LIST_TIMEOUT = 60.0


async def list_all(client: KubeClient, resource: Resource, namespace: str = "") -> list[Fields]:
    """Nothing, if the kind is not installed."""
    try:
        listing = await client.get(resource.path(f"{namespace}/"), timeout=LIST_TIMEOUT)
    except ApiError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
        return []
    return Fields(listing).children("items")


def is_ready(pod_or_node: Fields) -> bool:
    conditions = pod_or_node.child("status").children("conditions")
    return any((each.text("type"), each.text("status")) == ("Ready", "True") for each in conditions)


@dataclass(frozen=True, slots=True)
class Budget:
    key: str
    selector: Selector
    allowed: int
    """How many of its pods may stop now."""
    never_allows: bool
    """Not even when all of its pods are healthy."""


@dataclass(frozen=True, slots=True)
class Member:
    """One ordinal of a StatefulSet, whether or not it has a pod."""

    key: str
    stateful_set: Fields

    @property
    def template(self) -> Fields:
        return self.stateful_set.child("spec").child("template")

    @property
    def ordinal(self) -> int:
        return int(self.key.rpartition("-")[2])

    @property
    def _ordinals(self) -> range:
        spec = self.stateful_set.child("spec")
        first = spec.child("ordinals").integer("start")
        return range(first, first + spec.integer("replicas"))

    @property
    def is_wanted(self) -> bool:
        """Whether its StatefulSet would make its pod again."""
        deleting = self.stateful_set.child("metadata").has("deletionTimestamp")
        return self.ordinal in self._ordinals and not deleting

    @property
    def predecessors(self) -> Iterator[str]:
        """The pods that must be Ready before the StatefulSet makes this one."""
        if self.stateful_set.child("spec").text("podManagementPolicy") != "Parallel":
            name = key_of(self.stateful_set.data)
            yield from (f"{name}-{at}" for at in range(self._ordinals.start, self.ordinal))

    @property
    def may_be_rebuilt(self) -> bool:
        return self.template.child("metadata").child("annotations").text(REBUILD) == "true"


class Survey:
    def __init__(self, client: KubeClient) -> None:
        self._client = client
        self.not_ready: set[str] = set()
        """Nodes."""
        self.unseen: list[str] = []
        """The kinds that we may not list."""
        self._budgets: dict[str, list[Budget]] = {}
        self._stateful_sets: dict[str, Fields] = {}
        """By UID."""
        self._by_claim_prefix: dict[str, Fields] = {}
        self._pods: dict[str, dict[str, Fields]] = {}

    async def fill(self) -> None:
        self.not_ready = {key_of(n.data) for n in await self._list(NODES) if not is_ready(n)}
        for raw in await self._list(BUDGETS):
            if (spec := raw.child("spec")).has("selector"):
                status = raw.child("status")
                never = 0 < status.integer("expectedPods") <= status.integer("desiredHealthy")
                selector = read_selector(spec.child("selector"))
                budget = Budget(
                    key_of(raw.data), selector, status.integer("disruptionsAllowed"), never
                )
                self._budgets.setdefault(budget.key.partition("/")[0], []).append(budget)
        for raw in await self._list(STATEFUL_SETS):
            self._stateful_sets[raw.child("metadata").text("uid")] = raw
            self._by_claim_prefix |= dict.fromkeys(_claim_prefixes(raw), raw)

    def budgets_of(self, pod: Pod) -> list[Budget]:
        return [b for b in self._budgets.get(pod.namespace, ()) if b.selector.matches(pod.labels)]

    def member_of(self, claim: str) -> Member | None:
        """The member for which a StatefulSet would make a claim of this name."""
        prefix, _, ordinal = claim.rpartition("-")
        raw = self._by_claim_prefix.get(prefix)
        return Member(f"{key_of(raw.data)}-{ordinal}", raw) if raw and ordinal.isdigit() else None

    def as_member(self, pod: Pod) -> Member | None:
        raw = self._stateful_sets.get(pod.owner)
        return Member(pod.key, raw) if raw and pod.key.rpartition("-")[2].isdecimal() else None

    def claim_template(self, claim: str) -> Fields:
        """For a claim that has a member."""
        prefix = claim.rpartition("-")[0]
        raw = self._by_claim_prefix[prefix]
        return raw.child("spec").children("volumeClaimTemplates")[
            list(_claim_prefixes(raw)).index(prefix)
        ]

    async def manifest(self, pod: Pod) -> Fields:
        """Empty if it has gone."""
        if pod.namespace not in self._pods:
            listed = await list_all(self._client, PODS, pod.namespace)
            self._pods[pod.namespace] = {key_of(each.data): each for each in listed}
        return self._pods[pod.namespace].get(pod.key, Fields({}))

    async def _list(self, resource: Resource) -> list[Fields]:
        try:
            return await list_all(self._client, resource)
        except ApiError as error:
            if error.status != HTTPStatus.FORBIDDEN:
                raise
            self.unseen.append(resource.plural)
            return []


def _claim_prefixes(stateful_set: Fields) -> Iterator[str]:
    namespace, _, name = key_of(stateful_set.data).partition("/")
    for template in stateful_set.child("spec").children("volumeClaimTemplates"):
        yield f"{namespace}/{template.child('metadata').text('name')}-{name}"
