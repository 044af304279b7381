"""What kube-scheduler's filters and scores read of a pod. Pods of one template share one record."""

import re
import weakref
from collections.abc import Mapping
from typing import Any

import orjson
from msgspec import Struct, field
from msgspec.structs import replace

from extender.kube.fields import FieldError, Fields, Json
from extender.pods.cluster.interning import NOTHING, shared, shared_amounts, shared_text
from extender.pods.cluster.node_affinity import judge_preferred, judge_required
from extender.pods.cluster.nodes import CORDON_TAINT, tolerates
from extender.pods.cluster.resources import Amounts, HostPort, read_host_ports, read_requests
from extender.pods.cluster.terms import (
    AffinityTerm,
    SpreadConstraint,
    read_affinity_terms,
    read_spread,
)

MOST_BYTES = 65_536
"""Of JSON, for a pod's containers' resources and ports, and again for its placement rules."""
MOST_ENTRIES = 256
"""Of each: resources, host ports, pod affinity terms and spread constraints."""

_RESOURCE_FIELDS = ("resources", "overhead", "hostNetwork")
_RULE_FIELDS = (
    "tolerations",
    "nodeSelector",
    "affinity",
    "topologySpreadConstraints",
    "schedulingGates",
)
_LABEL_KEYS = re.compile(rb'atchLabelKeys":(\[[^]]*])')
_QUOTED = re.compile(rb'"([^"]*)"')


class PodSpec(Struct, frozen=True, weakref=True):
    requests: Amounts
    """Includes one of `pods`, and nothing that is zero."""
    scored_requests: Amounts
    host_ports: tuple[HostPort, ...] = ()
    node_selector: Mapping[str, str] = field(default_factory=lambda: NOTHING)
    node_affinity: str = ""
    """JSON: the pod's `affinity` with nothing but `nodeAffinity` in it."""
    tolerations: str = ""
    """JSON."""
    tolerates_cordon: bool = False
    affinity_terms: tuple[AffinityTerm, ...] = ()
    spread: tuple[SpreadConstraint, ...] = ()
    gates: tuple[str, ...] = ()
    has_devices: bool = False
    problem: str = ""
    """Why a part is missing. The model cannot judge the pod, but counts the part that it has."""


_in_use: weakref.WeakValueDictionary[int, PodSpec] = weakref.WeakValueDictionary()
"""By the hash of the fields that each was read from."""


def read_pod_spec(
    spec: Fields, status: Fields, namespace: str, labels: Mapping[str, str]
) -> PodSpec:
    """Never raises. For a template that has been seen, it only serializes a few fields."""
    try:
        resources = orjson.dumps(_resource_fields(spec.data, status.data))
    except (TypeError, AttributeError):
        resources = None
    try:
        rules = orjson.dumps([*map(spec.data.get, _RULE_FIELDS), spec.has("resourceClaims")])
    except orjson.JSONEncodeError:
        rules = None
    if resources is None or rules is None:
        return _read(spec, status, namespace, labels, resources, rules)
    # With matchLabelKeys or mismatchLabelKeys, the pod's own labels are part of its terms.
    label_keys = _QUOTED.findall(b"".join(_LABEL_KEYS.findall(rules)))
    key = hash((resources, rules, namespace, *(labels.get(each.decode()) for each in label_keys)))
    if (known := _in_use.get(key)) is None:
        known = _in_use[key] = _read(spec, status, namespace, labels, resources, rules)
    return known


def _resource_fields(spec: Json, status: Json) -> list[Any]:
    """Every field that `read_requests` and `read_host_ports` look at."""
    fields: list[Any] = [*map(spec.get, _RESOURCE_FIELDS)]
    for kind in ("initContainers", "containers"):
        fields.append(kind)
        for each in spec.get(kind) or ():
            fields += map(each.get, ("name", "resources", "ports", "restartPolicy"))
    for kind in ("initContainerStatuses", "containerStatuses"):
        for each in status.get(kind) or ():
            fields += map(each.get, ("name", "resources", "allocatedResources"))
    for each in status.get("conditions") or ():
        if each.get("type") == "PodResizePending":
            fields.append(each.get("reason"))
    return fields


def _read(
    spec: Fields,
    status: Fields,
    namespace: str,
    labels: Mapping[str, str],
    resources: bytes | None,
    rules: bytes | None,
) -> PodSpec:
    read = PodSpec(shared_amounts({"pods": 1}), shared_amounts({}))
    try:
        _check_size(resources, "containers' resources and ports")
        read = _with_resources(read, spec, status)
        _check_size(rules, "affinity, tolerations and spread constraints")
        read = _with_rules(read, spec, namespace, labels)
    except ValueError as error:
        return replace(read, problem=str(error))
    if resources is None or rules is None:
        return replace(read, problem="its spec is nested too deeply, or is not JSON")
    return read


def _check_size(text: bytes | None, what: str) -> None:
    if text and len(text) > MOST_BYTES:
        raise FieldError(f"its {what} take over {MOST_BYTES:,} bytes")


def _with_resources(read: PodSpec, spec: Fields, status: Fields) -> PodSpec:
    requests, scored = read_requests(spec, status)
    ports = tuple(read_host_ports(spec))
    if max(len(requests), len(ports)) > MOST_ENTRIES:
        raise FieldError(f"it has over {MOST_ENTRIES} resources or host ports")
    return replace(
        read,
        requests=shared_amounts(requests),
        scored_requests=shared_amounts(scored),
        host_ports=ports,
    )


def _with_rules(read: PodSpec, spec: Fields, namespace: str, labels: Mapping[str, str]) -> PodSpec:
    affinity, tolerations = spec.child("affinity"), spec.children("tolerations")
    terms = tuple(read_affinity_terms(affinity, namespace, labels))
    constraints = spec.children("topologySpreadConstraints")
    if max(len(terms), len(constraints)) > MOST_ENTRIES:
        raise FieldError(f"it has over {MOST_ENTRIES} pod affinity terms or spread constraints")
    for toleration in tolerations:
        for name in ("key", "operator", "value", "effect"):
            toleration.text(name)  # Raises now, so that no filter or score does later.
    node_affinity = affinity.child("nodeAffinity").data
    text = _as_json({"nodeAffinity": node_affinity}) if node_affinity else ""
    judge_required(text)  # So do these two.
    judge_preferred(text)
    return replace(
        read,
        node_selector=shared(spec.text_map("nodeSelector")),
        node_affinity=text,
        tolerations=_as_json([each.data for each in tolerations]),
        tolerates_cordon=any(tolerates(each, CORDON_TAINT) for each in tolerations),
        affinity_terms=terms,
        spread=tuple(read_spread(each, namespace, labels) for each in constraints),
        gates=tuple(each.text("name") for each in spec.children("schedulingGates")),
        has_devices=bool(spec.children("resourceClaims")),
    )


def _as_json(value: object) -> str:
    try:
        return shared_text(orjson.dumps(value).decode())
    except orjson.JSONEncodeError as error:
        raise FieldError("its affinity or tolerations are nested too deeply") from error
