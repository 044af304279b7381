"""Which namespaces a pod affinity term covers."""

from collections.abc import Iterable, Mapping

from extender.engine.rules import Blocked
from extender.pods.cluster.deferred import LIMIT, WorkLimit
from extender.pods.cluster.terms import Term

NAME_LABEL = "kubernetes.io/metadata.name"


class Namespaces:
    """The methods raise Blocked if the answer depends on labels that have not been read."""

    def __init__(self) -> None:
        self.labels: dict[str, Mapping[str, str]] | None = None
        """Only the commands read them. A missing namespace has just the label with its name."""

    def can_judge(self, term: Term) -> bool:
        requirements = term.namespace_selector.requirements if term.namespace_selector else ()
        return self.labels is not None or all(each.key == NAME_LABEL for each in requirements)

    def covers(self, term: Term, namespace: str) -> bool:
        if namespace in term.namespaces or not term.namespace_selector:
            return namespace in term.namespaces
        if not self.can_judge(term):
            why = "a pod affinity term selects namespaces by labels, which the extender lacks"
            raise Blocked(LIMIT.refusal(f"node(s) refused: {why}"))
        labels = (self.labels or {}).get(namespace, {NAME_LABEL: namespace})
        return term.namespace_selector.matches(labels)

    def of(self, term: Term, with_pods: Iterable[str], work: WorkLimit) -> frozenset[str] | None:
        """Those of the term's namespaces that matter. None means all."""
        if not (selector := term.namespace_selector):
            return term.namespaces
        if not selector.requirements:
            return None
        names = {*with_pods, *(self.labels or ())}
        work.spend(len(names) * len(selector.requirements), "namespace selectors")
        return term.namespaces.union(name for name in names if self.covers(term, name))
