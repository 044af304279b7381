"""Label selectors, from a LabelSelector object or from kubectl's text."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from extender.kube.fields import Fields

_NAME = r"[A-Za-z0-9](?:[-\w.]{0,61}[A-Za-z0-9])?"
_KEY = rf"(?:[a-z0-9](?:[-a-z0-9.]{{0,251}}[a-z0-9])?/)?{_NAME}"
_TERM = re.compile(
    rf"(?P<negated>!\s*)?(?P<key>{_KEY})"
    rf"(?:\s*(?P<sign>==|!=|=|>|<)\s*(?P<value>{_NAME})?"
    r"|\s+(?P<word>in|notin)\s*\((?P<values>[^()]*)\))?",
    re.ASCII,
)
_OPERATORS = {
    "=": "In",
    "==": "In",
    "in": "In",
    "!=": "NotIn",
    "notin": "NotIn",
    ">": "Gt",
    "<": "Lt",
}
MOST_LABELS = 1000
"""On one object. Decoded, they take ten times the memory that the API server allows for them."""
MOST_TERMS = 1000
MOST_VALUES = 10_000
_INTEGER = re.compile(r"[+-]?\d{1,19}", re.ASCII)


@dataclass(frozen=True, slots=True)
class Requirement:
    key: str
    operator: str
    values: frozenset[str] = frozenset()

    @property
    def problem(self) -> str:
        """Why Kubernetes would reject it, if so."""
        if self.operator in ("In", "NotIn"):
            return "" if self.values else f"{self.operator} on {self.key} needs values"
        if self.operator in ("Exists", "DoesNotExist"):
            return f"{self.operator} on {self.key} takes no values" if self.values else ""
        if self.operator in ("Gt", "Lt"):
            one_integer = len(self.values) == 1 and _INTEGER.fullmatch(min(self.values))
            return "" if one_integer else f"{self.operator} on {self.key} needs one integer"
        return f"operator {self.operator!r} is not In, NotIn, Exists or DoesNotExist"

    def __str__(self) -> str:
        """As kubectl takes it."""
        values = ",".join(sorted(self.values))
        if self.operator in ("In", "NotIn") and len(self.values) > 1:
            return f"{self.key} {self.operator.lower()} ({values})"
        sign = {"In": "=", "NotIn": "!=", "Gt": ">", "Lt": "<"}.get(self.operator, "")
        return "!" * (self.operator == "DoesNotExist") + self.key + sign + values

    def matches(self, labels: Mapping[str, str]) -> bool:
        value = labels.get(self.key)
        match self.operator:
            case "In":
                return value in self.values
            case "NotIn":
                return value not in self.values
            case "Exists":
                return value is not None
            case "DoesNotExist":
                return value is None
        if self.problem or not value or not _INTEGER.fullmatch(value):
            return False
        bound = int(min(self.values))
        return int(value) > bound if self.operator == "Gt" else int(value) < bound


@dataclass(frozen=True, slots=True)
class Selector:
    """With no requirements, it selects everything."""

    requirements: frozenset[Requirement]

    def __str__(self) -> str:
        return ",".join(sorted(map(str, self.requirements)))

    @property
    def size(self) -> int:
        """The work of one match."""
        return 1 + len(self.requirements)

    @property
    def problem(self) -> str:
        return min((each.problem for each in self.requirements if each.problem), default="")

    def matches(self, labels: Mapping[str, str]) -> bool:
        """An invalid requirement rules nothing out, so that its `problem` gets noticed."""
        return all(each.matches(labels) or each.problem for each in self.requirements)


Topology = tuple[Selector, ...]
"""The nodes that match any of them."""


def read_labels(anything: Fields) -> Mapping[str, str]:
    metadata = anything.child("metadata")
    metadata.limit("labels", MOST_LABELS)
    return metadata.text_map("labels")


def read_requirement(expression: Fields) -> Requirement:
    expression.limit("values", MOST_VALUES)
    values = frozenset(expression.texts("values"))
    return Requirement(expression.text("key"), expression.text("operator"), values)


def read_selector(selector: Fields) -> Selector:
    selector.limit("matchLabels", MOST_TERMS)
    selector.limit("matchExpressions", MOST_TERMS)
    labels = selector.text_map("matchLabels")
    exact = (Requirement(key, "In", frozenset([value])) for key, value in labels.items())
    expressions = map(read_requirement, selector.children("matchExpressions"))
    return Selector(frozenset([*exact, *expressions]))


def read_topology(terms: Iterable[Fields], key: str = "matchExpressions") -> Topology:
    """An expression without an operator, as in a TopologySelectorTerm, means In."""
    return tuple(
        Selector(frozenset(replace(r, operator=r.operator or "In") for r in requirements))
        for requirements in (map(read_requirement, term.children(key)) for term in terms)
    )


def parse_selector(text: str) -> Selector:
    """Raises ValueError."""
    terms = (" ".join(term.split()) for term in re.findall(r"(?:\([^()]*\)|[^,])+", text))
    return Selector(frozenset(_parse_term(term) for term in terms if term))


def _parse_term(term: str) -> Requirement:
    match = _TERM.fullmatch(term)
    spelling = match and (match["sign"] or match["word"])
    if not match or (match["negated"] and spelling):
        raise ValueError(f"{term[:80]!r} is not like app=db, app!=db, app, !app or app in (a, b)")
    if not spelling:
        return Requirement(match["key"], "DoesNotExist" if match["negated"] else "Exists")
    if match["sign"]:
        values = {match["value"] or ""}
    else:
        values = {value.strip() for value in match["values"].split(",")} - {""}
    if bad := [each for each in values if each and not re.fullmatch(_NAME, each, re.ASCII)]:
        raise ValueError(f"{min(bad)[:80]!r} is not a label value")
    requirement = Requirement(match["key"], _OPERATORS[spelling], frozenset(values))
    if requirement.problem:
        raise ValueError(requirement.problem)
    return requirement
