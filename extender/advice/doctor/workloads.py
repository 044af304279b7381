"""Checks of the cluster's classes, policies, pods and volumes."""

import asyncio
from collections.abc import AsyncIterator

from extender.advice.inspection import Inspection
from extender.engine.messages import some_of
from extender.engine.rules import Blocked
from extender.kube.fields import Fields
from extender.kube.indexes import name_of, namespace_of
from extender.kube.resources import ENDPOINTS, EVENTS
from extender.pods.cluster.claims import read_claim
from extender.pods.framework.findings import Finding, kubectl, list_if_any, replace_class, unchecked
from extender.pods.policies import topology
from extender.pods.policies.directory import PROVIDER_LABEL
from extender.pods.volumes.reservations.reports import RELEASED, STALLED

CONNECT_TIMEOUT = 3.0


async def crds(inspection: Inspection) -> AsyncIterator[Finding]:
    missing = inspection.service.context.cache.undefined()
    if len(missing & {"ConstraintPolicy", "ConstraintPolicyOffer"}) == 1:
        message = "only one of the ConstraintPolicy and ConstraintPolicyOffer CRDs is installed"
        yield Finding(message, "kubectl apply -f PATH-TO-TURNBUCKLE/config/crd/bases", "warning")


async def storage_classes(inspection: Inspection) -> AsyncIterator[Finding]:
    volumes = inspection.service.volumes
    for name, storage_class in sorted(volumes.storage.classes.items()):
        if not (driver := volumes.planner.driver_of_class(name)):
            continue
        fix = replace_class(name)
        spec = {"storageClassName": name, "resources": {"requests": {"storage": "1Gi"}}}
        try:
            driver.plan(
                read_claim(Fields({"metadata": {"uid": "any"}, "spec": spec})), storage_class
            )
        except Blocked as blocked:
            yield Finding(blocked.refusal.reason.partition(": ")[2], fix)
        if not storage_class.waits_for_pod:
            why = "so its claims are provisioned before any node is chosen"
            yield Finding(
                f"StorageClass {name} lacks volumeBindingMode: WaitForFirstConsumer, {why}", fix
            )


async def providers(inspection: Inspection) -> AsyncIterator[Finding]:
    context, directory = (
        inspection.service.context,
        inspection.service.policies.cost_sources.directory,
    )
    stores, options = context.cache.stores, context.options
    addresses = {*options.providers.values(), options.underlay}
    for key, offer in sorted(stores["ConstraintPolicyOffer"].items()):
        namespace = namespace_of(key)
        addresses.add(directory.underlay(namespace))
        for name in offer.policies:
            if not stores["ConstraintPolicy"].get(f"{namespace}/{name}"):
                fix = kubectl("edit", "-n", namespace, "constraintpolicyoffer", name_of(key))
                yield Finding(
                    f"offer {key} names ConstraintPolicy {name}, which does not exist", fix
                )
    for key, policy in sorted(stores["ConstraintPolicy"].items()):
        for rule in sorted({rule.name for rule in policy.rules} - {topology.RULE_NAME}):
            addresses.add(address := directory.provider(rule, namespace_of(key)))
            if not address:
                message = (
                    f"rule {rule} of policy {key} has no provider in its own or a trusted namespace"
                )
                label = f"{PROVIDER_LABEL}{rule}=enabled"
                yield Finding(
                    message, kubectl("label", "-n", namespace_of(key), "service", "SERVICE", label)
                )
    for address in sorted(addresses - {""}):
        if finding := await _unreachable(inspection, address):
            yield finding


async def underlay_paths(inspection: Inspection) -> AsyncIterator[Finding]:
    service = inspection.service
    releases = service.policies.releases
    if pods := sorted(pod.key for pod in service.context.pods if releases.unproven_paths(pod)):
        message = (
            f"the underlay paths in the finalizers of pod {some_of(pods)} will not be released, "
            "since the extender did not allocate them. If Turnbuckle did, and no tenant can write "
            "such a finalizer, set trustUnderlayFinalizers"
        )
        where = "-n", namespace_of(pods[0]), "pod", name_of(pods[0])
        yield Finding(message, kubectl("get", *where, "-o", "yaml"), "warning")


async def _unreachable(inspection: Inspection, address: str) -> Finding | None:
    host, _, port = address.rpartition(":")
    if host.endswith((".svc", f".svc.{inspection.service.context.options.cluster_domain}")):
        # We may be outside the cluster, where the name means nothing.
        name, namespace = host.split(".")[:2]
        subsets = await list_if_any(
            inspection.client, ENDPOINTS.path(f"{namespace}/{name}"), "subsets"
        )
        if any(subset.children("addresses") for subset in subsets):
            return None
        fix = kubectl("describe", "-n", namespace, "service", name)
        return Finding(f"Service {namespace}/{name} has no ready endpoint", fix)
    try:
        async with asyncio.timeout(CONNECT_TIMEOUT):
            _, writer = await asyncio.open_connection(host.strip("[]"), port)
    except OSError as error:
        fix = "extender doctor --provider RULE=HOST:PORT  # once it runs, or with its right address"
        message = f"cannot connect to {address} from here: {error or 'no answer'}"
        # The extender's pods may well reach what a workstation cannot.
        installed = any(address in each.serving.providers for each in inspection.installations)
        return unchecked(message, fix) if installed else Finding(message, fix)
    writer.close()
    return None


async def pinned_claims(inspection: Inspection) -> AsyncIterator[Finding]:
    for pinned in inspection.service.volumes.reports.pinned_claims():
        yield Finding(pinned.message, pinned.fix)


async def stalled_claims(inspection: Inspection) -> AsyncIterator[Finding]:
    """Only the running extender knows how long it has waited, so its Events are read."""
    context = inspection.service.context
    events: list[Fields] = []
    for reason in (STALLED, RELEASED):
        listed = await inspection.client.get(EVENTS.path(), {"fieldSelector": f"reason={reason}"})
        events += Fields(listed).children("items")
    events.sort(key=lambda event: event.text("lastTimestamp"))
    messages = {each.child("involvedObject").text("uid"): each.text("message") for each in events}
    wanted = {use.key for pod in context.pods if pod.waiting for use in pod.claims}
    for key, claim in sorted(context.claims.items()):
        not_provisioned = not claim.volume_name and (claim.selected_node or key in wanted)
        if not_provisioned and (message := messages.get(claim.uid)):
            fix = kubectl("describe", "-n", namespace_of(key), "pvc", claim.name)
            yield Finding(f"claim {key} is stalled. {message}", fix, "warning")


async def unreadable_objects(inspection: Inspection) -> AsyncIterator[Finding]:
    for kind, store in inspection.service.context.cache.stores.items():
        for key, problem in sorted(store.unreadable.items()):
            where = ("-n", namespace_of(key)) if "/" in key else ()
            fix = kubectl("edit", *where, store.resource.plural, name_of(key))
            yield Finding(f"{kind} {key} cannot be read: {problem}", fix, "warning")
