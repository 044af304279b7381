"""Which namespaces a pod affinity term covers."""

from collections.abc import Iterable, Mapping

from extender.pods.cluster.terms import Term
from extender.pods.deferred import WorkLimit

NAME_LABEL = "kubernetes.io/metadata.name"


class Namespaces:
    def __init__(self) -> None:
        self.labels: dict[str, Mapping[str, str]] = {}
        """A namespace that is missing here has only the label with its name."""

    def covers(self, term: Term, namespace: str) -> bool:
        if namespace in term.namespaces or not term.namespace_selector:
            return namespace in term.namespaces
        return term.namespace_selector.matches(self.labels.get(namespace, {NAME_LABEL: namespace}))

    def of(self, term: Term, with_pods: Iterable[str], work: WorkLimit) -> frozenset[str] | None:
        """None means all. Raises Blocked."""
        if not (selector := term.namespace_selector):
            return term.namespaces
        if not selector.requirements:
            return None
        names = {*with_pods, *self.labels}
        work.spend(len(names) * len(selector.requirements), "namespace selectors")
        return term.namespaces.union(name for name in names if self.covers(term, name))
