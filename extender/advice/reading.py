"""Reads only as much of the cluster as one question needs. The answers are those of a full read."""

import asyncio
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import Any

from msgspec import structs

from extender.advice.inspection import Inspection
from extender.kube.client import ApiError
from extender.kube.fields import Fields, Json
from extender.kube.indexes import namespace_of
from extender.kube.informer import PAGE_TIMEOUT
from extender.kube.resources import CLAIMS, ENDPOINTS, PERSISTENT_VOLUMES, PODS, SERVICES, Resource
from extender.kube.store import Store, key_of
from extender.pods.cluster.pod import ANNOTATION_PREFIX, Pod, read_pod
from extender.pods.cluster.pod_spec import PodSpec, read_pod_spec
from extender.pods.cluster.resources import LARGEST_AMOUNT
from extender.pods.volumes.storage import Storage

PAGE_SIZE = 1000
MOST_NAMESPACES = 10
"""With more, one list of the whole cluster is quicker than one of each."""
_READ_HERE = (PODS.kind, CLAIMS.kind, PERSISTENT_VOLUMES.kind, ENDPOINTS.kind)
_UNSCHEDULED = "spec.nodeName="
_UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"
_MALFORMED = (AttributeError, KeyError, TypeError, ValueError)


async def read_for_capacity(inspection: Inspection) -> None:
    """Pods matter only if they wait with a nominated node, where room is kept for their claims.

    Where a driver reports its own volumes, a PersistentVolume only names the claim to which room is
    promised.
    """
    service = inspection.service
    context, storage = service.context, service.volumes.storage
    if (volumes := await _list_volumes(inspection)) is None:
        await inspection.fill()
        return
    reported: dict[str, str] = {}
    for name, raw in volumes.items():
        if handle := _reported_handle(raw, inspection):
            reported[name] = handle
        else:
            storage.persistent_volumes.put(raw)
    unneeded = {kind for driver in service.volumes.drivers for kind in driver.placement_kinds}
    unneeded |= {*_READ_HERE, SERVICES.kind}
    _, bound = await asyncio.gather(context.cache.fill_once(unneeded), _read_claims(inspection, ()))
    sources = {claim.volume_name for claim in context.claims}
    for name in sorted(sources & reported.keys()):
        storage.persistent_volumes.put(volumes[name])
    _add_claims_that_locate_volumes(storage, bound)
    namespaces = {namespace_of(claim.key) for claim in context.claims if not claim.volume_name}

    def take(raw: Json) -> None:
        with suppress(*_MALFORMED):
            if not raw["spec"].get("nodeName"):
                context.pods.put(raw)

    for namespace in namespaces if len(namespaces) <= MOST_NAMESPACES else [""]:
        await _list(inspection, PODS, take, namespace, _UNSCHEDULED)
    service.volumes.rebuild()
    promised = {
        key.partition("/")[0]
        for node, kind, _ in storage.pools()
        for key in storage.ledger.assumed_on(node, kind.resource)
    }
    for name in (name for name, handle in reported.items() if handle in promised):
        storage.persistent_volumes.put(volumes[name])


def _reported_handle(volume: Json, inspection: Inspection) -> str:
    """Empty unless the volume's driver has an object of its own for it."""
    with suppress(*_MALFORMED):
        csi = volume["spec"]["csi"]
        driver = inspection.service.volumes.planner.driver_for(csi["driver"])
        return str(csi["volumeHandle"]) if driver and not driver.generic else ""
    return ""


async def read_for_pod(inspection: Inspection, key: str) -> list[Pod]:
    """Fill the stores with what the pod can be judged by.

    Most other pods matter only for the room that they take. Those are left out of the store, and
    returned as one pod for each node, with the sum of their requests.
    """
    service = inspection.service
    context = service.context
    if not (subject := await _get_pod(inspection, key)):
        await _list(inspection, PODS, context.pods.put, namespace_of(key))  # For a suggestion.
        return []
    if (volumes := await _list_volumes(inspection)) is None:
        await inspection.fill()
        return []
    own_claims = [use.key for use in subject.claims]
    bound = await _read_claims(inspection, own_claims) if own_claims else {}
    narrowed = await _read_own_volumes(inspection, subject, volumes)
    for raw in () if PERSISTENT_VOLUMES.kind in narrowed else volumes.values():
        service.volumes.storage.persistent_volumes.put(raw)
    await context.cache.fill_once({*_READ_HERE, *narrowed})
    _add_claims_that_locate_volumes(service.volumes.storage, bound)
    offers = context.cache.stores["ConstraintPolicyOffer"]
    in_offers = {namespace_of(name) for name in (*dict(offers.items()), *offers.unreadable)}
    has_peers = bool(subject.annotations) or subject.namespace in in_offers
    if has_peers:
        endpoints = context.cache.stores[ENDPOINTS.kind]
        await _list(inspection, ENDPOINTS, endpoints.put, subject.namespace)
    others = _OtherPods(inspection, subject, has_peers=has_peers)
    await _list(inspection, PODS, others.take, selector=_UNFINISHED)
    if not context.pods.get(key):  # It has finished.
        context.pods.pretend(key, subject)
    service.volumes.rebuild()
    return others.summed()


async def _list_volumes(inspection: Inspection) -> dict[str, Json] | None:
    """The PersistentVolumes by name, as they came. None if any has an annotation of ours.

    That records a move, whose reservations depend on other pods and claims, so all must be read.
    """
    listed: list[Json] = []
    await _list(inspection, PERSISTENT_VOLUMES, listed.append)
    keys = (key for raw in listed for key in raw["metadata"].get("annotations") or ())
    if any(key.startswith(ANNOTATION_PREFIX) for key in keys):
        return None
    return {key_of(raw): raw for raw in listed}


async def _read_own_volumes(
    inspection: Inspection, pod: Pod, volumes: Mapping[str, Json]
) -> set[str]:
    """Other pods' volumes matter only to a pod that needs room. Returns the kinds that are done."""
    storage, stores = inspection.service.volumes.storage, inspection.service.context.cache.stores
    claims = [storage.claims.get(use.key) for use in pod.claims]
    names = [claim.volume_name for claim in claims if claim and claim.volume_name]
    needs_room = len(names) < len(claims)
    for name in names:
        if raw := volumes.get(name):
            storage.persistent_volumes.put(raw)
    handles = {each.handle for each in storage.persistent_volumes}
    done = set() if needs_room else {PERSISTENT_VOLUMES.kind}
    for driver in inspection.service.volumes.drivers:
        for kind, concerns in driver.objects_of(handles, needs_room=needs_room).items():
            done.add(kind)
            if handles and concerns:
                store = stores[kind]
                await _list(inspection, store.resource, partial(_put_if, concerns, store))
    # A cache gains a copy on the pod's node, which takes room after all.
    placed = filter(None, map(storage.placed_volume, handles))
    return done if all(each.pins_pod for each in placed) else set()


def _put_if(concerns: Callable[[Json], bool], store: Store[Any], raw: Json) -> None:
    with suppress(*_MALFORMED):
        if not concerns(raw):
            return
    store.put(raw)


class _OtherPods:
    def __init__(self, inspection: Inspection, subject: Pod, *, has_peers: bool) -> None:
        context = inspection.service.context
        self._store = context.pods
        self._subject = subject
        self._has_peers = has_peers
        self._claims = {key for key, _ in context.claims.items()}
        own = filter(None, (context.claims.get(use.key) for use in subject.claims))
        # A driver reads a new claim's affinity from its annotations, which can select any pod.
        self._all_matter = any(claim.annotations and not claim.volume_name for claim in own)
        terms = [each.term for each in subject.spec.affinity_terms]
        terms += (each.term for each in subject.spec.spread)
        selectors = [term.selector for term in terms if term.selector]
        self._all_matter |= any(not selector.requirements for selector in selectors)
        self._requirements = [each for selector in selectors for each in selector.requirements]
        self._specs: dict[int, PodSpec] = {}
        self._counts: Counter[tuple[str, int]] = Counter()
        """By node, and by the id of a spec."""

    def take(self, raw: Json) -> None:
        try:
            spec = None if self._matters_by_name(raw) else self._plain_spec(raw)
        except _MALFORMED:
            spec = None
        if not spec:
            self._store.put(raw)
        elif raw.get("status", {}).get("phase") not in ("Succeeded", "Failed"):
            self._specs[id(spec)] = spec
            self._counts[raw["spec"]["nodeName"], id(spec)] += 1

    def _matters_by_name(self, raw: Json) -> bool:
        """Whether the subject could be affected by which pod this is, not just by its size."""
        metadata, spec, subject = raw["metadata"], raw["spec"], self._subject
        if self._all_matter or not spec.get("nodeName") or metadata.get("finalizers"):
            return True
        namespace, labels = metadata["namespace"], metadata.get("labels") or {}
        if self._requirements and any(each.matches(labels) for each in self._requirements):
            return True
        if namespace == subject.namespace:
            owners = [each["uid"] for each in metadata.get("ownerReferences") or ()]
            if self._has_peers or subject.owner in owners or key_of(raw) == subject.key:
                return True
        for volume in spec.get("volumes") or ():
            claim = volume.get("persistentVolumeClaim")
            name = claim["claimName"] if claim else f"{metadata['name']}-{volume['name']}"
            if f"{namespace}/{name}" in self._claims:
                return True
        return False

    def _plain_spec(self, raw: Json) -> PodSpec | None:
        """None if the pod asks for more than room."""
        metadata = raw["metadata"]
        spec = read_pod_spec(
            Fields(raw["spec"]),
            Fields(raw.get("status") or {}),
            metadata["namespace"],
            metadata.get("labels") or {},
        )
        return None if spec.problem or spec.host_ports or spec.affinity_terms else spec

    def summed(self) -> list[Pod]:
        requests: dict[str, Counter[str]] = defaultdict(Counter)
        scored: dict[str, Counter[str]] = defaultdict(Counter)
        for (node, identity), count in self._counts.items():
            spec = self._specs[identity]
            for totals, amounts in ((requests, spec.requests), (scored, spec.scored_requests)):
                for name, amount in amounts.items():
                    totals[node][name] = min(totals[node][name] + amount * count, LARGEST_AMOUNT)
        # No real namespace has this name, so no selector takes them for peers.
        blank = read_pod(Fields({"metadata": {"namespace": "(others)", "name": "pods"}}))
        return [
            structs.replace(
                blank,
                key=f"(others)/{node}",
                node=node,
                spec=structs.replace(
                    blank.spec, requests=requests[node], scored_requests=scored[node]
                ),
            )
            for node in requests
        ]


async def _get_pod(inspection: Inspection, key: str) -> Pod | None:
    raw = await _find(inspection, PODS, key)
    with suppress(*_MALFORMED):
        return read_pod(Fields(raw)) if raw else None
    return None


async def _find(inspection: Inspection, resource: Resource, key: str) -> Json | None:
    """By a list, which takes no permission beyond those that a full read does."""
    namespace, _, name = key.rpartition("/")
    found: list[Json] = []

    def take(raw: Json) -> None:
        if key_of(raw) == key:
            found.append(raw)

    selector = "metadata.name=" + re.sub(r"([\\,=])", r"\\\1", name)
    await _list(inspection, resource, take, namespace, selector, until=lambda: bool(found))
    return found[0] if found else None


async def _read_claims(inspection: Inspection, wanted: Sequence[str]) -> dict[str, Json]:
    """Stores those, the claims that have no volume yet, and the claims that these are made from.

    Returns the others by key, as they came.
    """
    store = inspection.service.context.claims
    bound: dict[str, Json] = {}

    def take(raw: Json) -> None:
        with suppress(*_MALFORMED):
            if raw["spec"].get("volumeName"):
                bound[key_of(raw)] = raw
                return
        store.put(raw)

    await _list(inspection, CLAIMS, take)
    needed = {*wanted, *(claim.source.key for claim in store if claim.source)}
    # A populator's helper may be any claim, and a missing claim gets a suggestion from all.
    missing = any(key not in bound and not store.get(key) for key in wanted)
    if missing or any(claim.populated for claim in store):
        needed = set(bound)
    for key in sorted(needed & bound.keys()):
        store.put(bound.pop(key))
    return bound


def _add_claims_that_locate_volumes(storage: Storage, bound: Mapping[str, Json]) -> None:
    """A volume that names no single node is counted on its claim's selected node."""
    for volume in storage.persistent_volumes:
        if volume.claim_key in bound and not storage.placed_volume(volume.handle):
            nodes = storage.context.node_labels.within(volume.topology or ())
            if len(nodes) != 1:
                storage.claims.put(bound[volume.claim_key])


async def _list(
    inspection: Inspection,
    resource: Resource,
    take: Callable[[Json], None],
    namespace: str = "",
    selector: str = "",
    *,
    until: Callable[[], bool] = lambda: False,
) -> None:
    async def take_named(raw: Any) -> None:
        metadata = raw.get("metadata") if isinstance(raw, dict) else None
        if isinstance(metadata, dict) and metadata.get("name"):
            take(raw)

    query = {"limit": str(PAGE_SIZE)} | ({"fieldSelector": selector} if selector else {})
    path = resource.path(f"{namespace}/")
    while not until():
        try:
            page = await inspection.client.list_page(path, query, PAGE_TIMEOUT, take_named)
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND and resource.custom:  # No such CRD.
                return
            raise
        if not (rest := page["metadata"].get("continue")):
            return
        query["continue"] = rest
