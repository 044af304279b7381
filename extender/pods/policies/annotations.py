"""The annotations with which a pod asks for constraints."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from extender.engine.spelling import suggestion
from extender.kube.selectors import Selector, parse_selector
from extender.pods.pod import ANNOTATION_PREFIX
from extender.pods.policies.finalizers import OUR_PREFIX
from extender.pods.policies.records import Rule

T = TypeVar("T")

POLICIES = f"{ANNOTATION_PREFIX}policies"
RULES = f"{ANNOTATION_PREFIX}rules"
PEERS = f"{ANNOTATION_PREFIX}peers"

# Anyone who can create a pod writes these, and parsing them holds up every other pod.
MAX_LENGTH = 8192
MAX_BRACKETS = 100
RULE_FIELDS = ("name", "request", "limit")
EXAMPLE = "[{name: topology-distance, request: node, limit: zone}]"


@dataclass(frozen=True, slots=True)
class Wishes:
    policies: tuple[str, ...]
    rules: tuple[Rule, ...]
    peers: Selector | None


def read_wishes(annotations: Mapping[str, str]) -> Wishes:
    """Raises ValueError."""
    for key in annotations:
        if key not in (POLICIES, RULES, PEERS) and not key.startswith(OUR_PREFIX):
            hint = suggestion(key, (POLICIES, RULES, PEERS))
            raise ValueError(f"annotation {key} is unknown{hint}")

    def read(key: str, parse: Callable[[str], T]) -> T | None:
        text = annotations.get(key, "")
        if len(text) > MAX_LENGTH:
            raise ValueError(f"annotation {key} is longer than {MAX_LENGTH} characters")
        value = _parsed(parse, text) if text.strip() else None
        if isinstance(value, ValueError):
            raise ValueError(f"annotation {key} is malformed: {value}")
        return value

    return Wishes(
        read(POLICIES, _parse_names) or (),
        read(RULES, _parse_rules) or (),
        read(PEERS, parse_selector),
    )


@functools.lru_cache(maxsize=1024)
def _parsed(parse: Callable[[str], T], text: str) -> T | ValueError:
    try:
        return parse(text)
    except ValueError as error:
        return ValueError(str(error))


def _parse_names(text: str) -> tuple[str, ...]:
    names = (name.strip() for name in text.replace("\n", ",").split(","))
    return tuple(dict.fromkeys(name for name in names if name))


def _parse_rules(text: str) -> tuple[Rule, ...]:
    if text.count("[") + text.count("{") > MAX_BRACKETS:
        raise ValueError(f"it opens more than {MAX_BRACKETS} lists and mappings")
    # The base loader keeps every value as it was typed: 1.10 does not become 1.1.
    yaml = YAML(typ="base")
    yaml.max_depth = 5
    try:
        items = yaml.load(text.expandtabs(1).rstrip().removesuffix(","))
    except MarkedYAMLError as error:
        raise ValueError(f"not YAML or JSON: {error.problem}") from error
    except (YAMLError, TypeError) as error:
        raise ValueError(f"not YAML or JSON: {' '.join(str(error).split())}") from error
    if not isinstance(items, list):
        raise ValueError(f"it must be a list, such as {EXAMPLE}")
    return tuple(_rule(item, number) for number, item in enumerate(items, start=1))


def _rule(item: Any, number: int) -> Rule:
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
    rule = Rule(*(text.decode("utf-16").strip() for text in texts))
    if not rule.name:
        raise ValueError(f"rule {number} has no name")
    return rule
