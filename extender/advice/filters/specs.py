"""What those filters read of a pod and a node."""

import functools
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import orjson

from extender.kube.fields import Fields
from extender.kube.quantity import parse_quantity
from extender.kube.selectors import Requirement, Selector, read_selector
from extender.pods.affinity import REQUIRED
from extender.pods.nodes import Taint, tolerates
from extender.pods.pod import controller_of
from extender.pods.sharing import shared
from extender.pods.volumes.volume import LARGEST_FIGURE

Amounts = Mapping[str, int]
"""By resource. CPU is in thousandths."""

_WISHES = ("tolerations", "nodeSelector", "affinity", "topologySpreadConstraints")
_ANY_ADDRESS = "0.0.0.0"


@dataclass(frozen=True, slots=True)
class Term:
    """Which pods a pod affinity term or a spread constraint counts, and by which label of nodes."""

    selector: Selector | None
    """None matches no pod."""
    namespaces: frozenset[str]
    namespace_selector: Selector | None
    key: str


@dataclass(frozen=True, slots=True)
class Port:
    number: int
    protocol: str
    address: str

    def clashes_with(self, other: "Port") -> bool:
        overlap = self.address == other.address or _ANY_ADDRESS in (self.address, other.address)
        return overlap and (self.number, self.protocol) == (other.number, other.protocol)


@dataclass(frozen=True, slots=True)
class PodSpec:
    namespace: str
    labels: Mapping[str, str]
    requests: Amounts
    ports: tuple[Port, ...]
    repels: tuple[Term, ...]
    """Its required anti-affinity."""
    wishes_json: bytes
    gates: tuple[str, ...]
    owner: str
    """The UID of its controller."""
    owner_kind: str
    finished: bool
    has_devices: bool

    @property
    def wishes(self) -> Fields:
        """The parts of its spec that matter only when it is placed. Few pods' are ever decoded."""
        return Fields(orjson.loads(self.wishes_json), "spec")

    def term(self, term: Fields) -> Term:
        return _read_term(term, self.namespace, self.labels)

    def tolerates(self, taint: Taint) -> bool:
        return any(tolerates(each, taint) for each in self.wishes.children("tolerations"))


def read_pod_spec(pod: Fields) -> PodSpec:
    metadata, spec = pod.child("metadata"), pod.child("spec")
    namespace, labels = metadata.text("namespace"), shared(metadata.text_map("labels"))
    repelling = spec.child("affinity").child("podAntiAffinity").children(REQUIRED)
    owners = (each for each in metadata.children("ownerReferences") if each.flag("controller"))
    mirrored = metadata.child("annotations").has("kubernetes.io/config.mirror")
    return PodSpec(
        namespace,
        labels,
        _requests(spec),
        tuple(_ports(spec)),
        tuple(_read_term(each, namespace, labels) for each in repelling),
        _one_copy(orjson.dumps({key: spec.data[key] for key in _WISHES if spec.has(key)})),
        tuple(each.text("name") for each in spec.children("schedulingGates")),
        controller_of(metadata),
        "Node" if mirrored else next((each.text("kind") for each in owners), ""),
        pod.child("status").text("phase") in ("Succeeded", "Failed"),
        bool(spec.children("resourceClaims")),
    )


@functools.lru_cache(maxsize=4096)
def _one_copy(text: bytes) -> bytes:
    return text


def read_amounts(amounts: Fields) -> Counter[str]:
    """A file may give bare numbers."""
    read: Counter[str] = Counter()
    for name, value in amounts.data.items():
        text = str(value) if type(value) in (int, float) else amounts.text(name) or "0"
        read[name] = min(max(parse_quantity(text, 1000 if name == "cpu" else 1), 0), LARGEST_FIGURE)
    return read


def _asked(holder: Fields) -> Counter[str]:
    """A limit without a request is the request too."""
    resources = holder.child("resources")
    limits, requests = (read_amounts(resources.child(key)) for key in ("limits", "requests"))
    return Counter({**limits, **requests})


def _is_sidecar(container: Fields) -> bool:
    return container.text("restartPolicy") == "Always"


def _requests(spec: Fields) -> Amounts:
    running: Counter[str] = Counter()
    starting: Counter[str] = Counter()
    for container in spec.children("initContainers"):
        starting |= running + _asked(container)
        if _is_sidecar(container):
            running += _asked(container)
    for container in spec.children("containers"):
        running += _asked(container)
    summed, whole = running | starting, spec.child("resources")
    limits, requests = (read_amounts(whole.child(key)) for key in ("limits", "requests"))
    total = Counter({**limits, **summed, **requests}) + read_amounts(spec.child("overhead"))
    return {**total, "pods": 1}


def _ports(spec: Fields) -> Iterator[Port]:
    sidecars = filter(_is_sidecar, spec.children("initContainers"))
    for container in (*sidecars, *spec.children("containers")):
        for port in container.children("ports"):
            own = port.integer("containerPort") if spec.flag("hostNetwork") else 0
            if number := port.integer("hostPort") or own:
                yield Port(
                    number, port.text("protocol") or "TCP", port.text("hostIP") or _ANY_ADDRESS
                )


def _read_term(term: Fields, namespace: str, labels: Mapping[str, str]) -> Term:
    selector = None
    if term.has("labelSelector"):
        by_own_labels = (
            Requirement(key, operator, frozenset([labels[key]]))
            for field, operator in (("matchLabelKeys", "In"), ("mismatchLabelKeys", "NotIn"))
            for key in term.texts(field)
            if key in labels
        )
        selector = Selector(
            read_selector(term.child("labelSelector")).requirements.union(by_own_labels)
        )
    namespaces = frozenset(term.texts("namespaces"))
    if term.has("namespaceSelector"):
        wider = read_selector(term.child("namespaceSelector"))
        return Term(selector, namespaces, wider, term.text("topologyKey"))
    return Term(selector, namespaces or frozenset([namespace]), None, term.text("topologyKey"))
