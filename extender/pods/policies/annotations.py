"""The annotations with which a pod asks for constraints."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from cachetools import LRUCache
from yaml import MarkedYAMLError

from extender.engine.spelling import suggestion
from extender.kube.selectors import Selector, parse_selector
from extender.pods.cluster.deferred import Steps, WorkLimit
from extender.pods.cluster.pod import ANNOTATION_PREFIX
from extender.pods.policies.records import PolicyRule
from extender.pods.policies.underlay.finalizers import OUR_PREFIX
from extender.yaml12 import LimitError, TextLoader

T = TypeVar("T")

POLICIES = f"{ANNOTATION_PREFIX}policies"
RULES = f"{ANNOTATION_PREFIX}rules"
PEERS = f"{ANNOTATION_PREFIX}peers"
KEYS = (POLICIES, RULES, PEERS)

# Anyone who can create a pod writes these, and parsing them holds up every other pod.
MAX_LENGTH = 8192
MAX_BRACKETS = 100
MAX_DEPTH = 5
WORK_PER_CHARACTER = 10
REMEMBERED_CHARACTERS = 2**22
RULE_FIELDS = ("name", "request", "limit")
EXAMPLE = "[{name: topology-distance, request: node, limit: zone}]"


@dataclass(frozen=True, slots=True)
class PodAnnotations:
    policies: tuple[str, ...]
    rules: tuple[PolicyRule, ...]
    peers: Selector | None


_Texts = tuple[str, ...]


class AnnotationReader:
    def __init__(self) -> None:
        self._read: LRUCache[_Texts, tuple[PodAnnotations | str, int]] = LRUCache(
            REMEMBERED_CHARACTERS, getsizeof=lambda outcome: 100 + outcome[1]
        )
        """The annotations or what is wrong with them, and the length of their texts."""

    def read(self, annotations: Mapping[str, str], work: WorkLimit) -> PodAnnotations:
        """Raises ValueError, and Blocked while long texts wait to be parsed."""
        for key in annotations:
            if key not in KEYS and not key.startswith(OUR_PREFIX):
                raise ValueError(f"annotation {key} is unknown{suggestion(key, KEYS)}")
        texts = tuple(annotations.get(key, "") for key in KEYS)
        for key, text in zip(KEYS, texts, strict=True):
            if len(text) > MAX_LENGTH:
                raise ValueError(f"annotation {key} is longer than {MAX_LENGTH} characters")
        if texts not in self._read:
            topic = "annotations", str(hash(texts))
            work.finish(topic, "reading its annotations", partial(self._parse, texts))
        if isinstance(outcome := self._read[texts][0], str):
            raise ValueError(outcome)
        return outcome

    def _parse(self, texts: _Texts) -> Steps:
        length = sum(map(len, texts))
        yield length * WORK_PER_CHARACTER
        try:
            self._read[texts] = parse_annotations(*texts), length
        except ValueError as error:
            self._read[texts] = str(error), length


def parse_annotations(policies: str, rules: str, peers: str) -> PodAnnotations:
    """Raises ValueError."""

    def read(key: str, text: str, parse: Callable[[str], T]) -> T | None:
        try:
            return parse(text) if text.strip() else None
        except ValueError as error:
            raise ValueError(f"annotation {key} is malformed: {error}") from error

    return PodAnnotations(
        read(POLICIES, policies, _parse_names) or (),
        read(RULES, rules, _parse_rules) or (),
        read(PEERS, peers, parse_selector),
    )


def _parse_names(text: str) -> tuple[str, ...]:
    names = (name.strip() for name in text.replace("\n", ",").split(","))
    return tuple(dict.fromkeys(name for name in names if name))


def _parse_rules(text: str) -> tuple[PolicyRule, ...]:
    if text.count("[") + text.count("{") > MAX_BRACKETS:
        raise ValueError(f"it opens more than {MAX_BRACKETS} lists and mappings")
    try:
        loader = TextLoader(text.expandtabs(1).rstrip().removesuffix(","), MAX_DEPTH)
        items = loader.get_single_data()
    except LimitError as error:
        raise ValueError(f"it {error}") from error
    except MarkedYAMLError as error:
        raise ValueError(f"not YAML or JSON: {error.problem}") from error
    except Exception as error:  # The library lets overflows and more escape.
        cause = " ".join(str(error).split()) or type(error).__name__
        raise ValueError(f"not YAML or JSON: {cause}") from error
    if not isinstance(items, list):
        raise ValueError(f"it must be a list, such as {EXAMPLE}")
    return tuple(_rule(item, number) for number, item in enumerate(items, start=1))


def _rule(item: Any, number: int) -> PolicyRule:
    if not isinstance(item, dict):
        raise ValueError(f"rule {number} must be a mapping, as in {EXAMPLE}")
    for field, value in item.items():
        if field not in RULE_FIELDS:
            name = field[:80] if isinstance(field, str) else ""
            raise ValueError(
                f"rule {number} has no field {name!r}{suggestion(name, RULE_FIELDS, 0)}"
            )
        if not isinstance(value, str):
            raise ValueError(f"{field} of rule {number} must be a single value")
    # JSON escapes some characters as surrogate pairs, which YAML leaves apart.
    texts = (item.get(field, "").encode("utf-16", "surrogatepass") for field in RULE_FIELDS)
    rule = PolicyRule(*(text.decode("utf-16").strip() for text in texts))
    if not rule.name:
        raise ValueError(f"rule {number} has no name")
    return rule
