"""Whether the extender and its scheduler run, and get round to pods."""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from http import HTTPStatus

from extender.advice.doctor import releases, rivals, versions
from extender.advice.inspection import Inspection
from extender.advice.installations import DEMO_MARKER, INSTALL, PRODUCT, Installation
from extender.engine.messages import clipped, some_of
from extender.kube.client import ApiError, KubeClient
from extender.kube.fields import Fields
from extender.kube.indexes import name_of, namespace_of
from extender.kube.resources import CONFIG_MAPS, LEASES, PODS
from extender.pods.framework.findings import Finding, kubectl, unchecked

PATIENCE = 60
"""Seconds after which a pod that has had no verdict counts against the scheduler."""
_SHIPPED_LEASE = f"kube-system/{PRODUCT}"
_IN_A_DEMO = (
    "this is the cluster of `extender demo`: the extender and its scheduler run as local "
    "processes, not as a Deployment, and some pods wait on purpose"
)
_SIGNS_OF_AN_OUTAGE = ("connection refused", "not ready", "on standby", "cut off", "tls:", "HTTPS")
_ORDINARY_WAITS = ("ContainerCreating", "PodInitializing")


async def installations(inspection: Inspection, run_by_hand: bool) -> AsyncIterator[Finding]:
    client = inspection.client
    if inspection.hidden:
        fix = "extender doctor -n NAMESPACE  # the installation's, or as an administrator"
        yield unchecked(f"cannot look for the installation: {inspection.hidden}", fix)
    elif not inspection.installations:
        message = "no Deployment in any namespace runs the extender"
        if await _is_demo(client):
            yield unchecked(_IN_A_DEMO, "extender pending")
        elif run_by_hand or await _is_held(client, _SHIPPED_LEASE):
            yield unchecked(f"{message}, so ask it yourself", "curl http://HOST:PORT/readyz")
        else:
            yield Finding(f"{message}, and no scheduler holds its Lease", INSTALL)
    for finding in rivals.clashes(inspection.installations):
        yield finding
    for installation in inspection.in_use:
        pods = await _pods_of(client, installation)
        for finding in releases.mismatches(installation, pods):
            yield finding
        for finding in _as_declared(installation, await versions.of_cluster(client)):
            yield finding
        async for finding in _as_running(client, installation, pods):
            yield finding


def _as_declared(installation: Installation, cluster: versions.Version) -> Iterator[Finding]:
    if fault := installation.serving.fault:
        fix = installation.reinstall("settings.NAME=VALUE")
        yield Finding(f"the extender in {installation.key} cannot start: {fault}", fix)
    elif why := installation.settings.unseen:
        yield unchecked(f"the settings of {installation.key} are not known: {why}")
    if skipped := installation.serving.skipped:
        yield Finding(releases.not_understood(installation, skipped), "pip install .", "warning")
    if not installation.image:
        return
    own = versions.of_image(installation.image)
    if not (own and cluster):
        message = f"the version of {installation.image} cannot be compared with the cluster's"
        yield unchecked(message, kubectl("version"))
        return
    image = f"{installation.image.partition('@')[0].rpartition(':')[0]}:v{versions.shown(cluster)}"
    fix = installation.kubectl("set image", f"{installation.scheduler_container}={image}")
    if installation.release:
        fix = installation.reinstall("scheduler.image.tag=")
    skew = (
        f"version skew: {installation.key} runs kube-scheduler {versions.shown(own)} "
        f"against an API server of {versions.shown(cluster)}"
    )
    if own[:2] > cluster[:2]:
        yield Finding(f"{skew}, and a newer scheduler places nothing", fix)
    elif own[1] < cluster[1] - 1:
        yield Finding(f"{skew}, and Kubernetes supports only one minor behind", fix, "warning")


async def _as_running(
    client: KubeClient, installation: Installation, pods: Sequence[Fields]
) -> AsyncIterator[Finding]:
    logs = installation.kubectl("logs", "--all-containers")
    none_ready = f"Deployment {installation.key} has no ready pod"
    status = installation.deployment.child("status")
    if not installation.replicas:
        fix = installation.kubectl("scale", "--replicas=2")
        yield Finding(f"{none_ready}: it is scaled to 0", fix)
    elif not status.integer("readyReplicas"):
        cause = _filter(status, "ReplicaFailure").text("message")
        if cause := cause or _trouble_of(pods):
            yield Finding(f"{none_ready}: {clipped(cause, 400)}", _describe_pods(installation))
        elif any(pod.child("status").text("phase") == "Pending" for pod in pods):
            yield Finding(
                f"{none_ready}: its containers have not started", _describe_pods(installation)
            )
        else:
            yield Finding(none_ready, logs)
    elif (lease := installation.serving.lease) and not await _is_held(client, lease):
        message = f"no scheduler holds the Lease {lease}, so {installation.key} places nothing"
        yield Finding(message, logs)
    if installation.replicas and status.integer("readyReplicas"):
        for finding in _partly_down(installation, pods):
            yield finding


def _partly_down(installation: Installation, pods: Sequence[Fields]) -> Iterator[Finding]:
    """Pods are still placed, which hides that an upgrade has not arrived or a standby is gone."""
    status = installation.deployment.child("status")
    cause = _filter(status, "ReplicaFailure").text("message") or _trouble_of(pods)
    progress = _filter(status, "Progressing")
    if not cause and progress.text("reason") == "ProgressDeadlineExceeded":
        cause = progress.text("message")
    if not cause:
        return
    cause, fix = clipped(cause, 400), _describe_pods(installation)
    if status.integer("updatedReplicas") < status.integer("replicas"):
        message = f"the rollout of {installation.key} has stalled, and its old pods serve on"
        yield Finding(f"{message}: {cause}", fix)
    else:
        yield Finding(f"a replica of {installation.key} is down: {cause}", fix, "warning")


def _selector(installation: Installation) -> str:
    labels = installation.deployment.child("spec").child("selector").text_map("matchLabels")
    return ",".join(map("=".join, labels.items()))


def _describe_pods(installation: Installation) -> str:
    where = ("-n", installation.namespace, "-l", _selector(installation))
    return kubectl("describe", "pods,replicasets", *where)


async def _pods_of(client: KubeClient, installation: Installation) -> list[Fields]:
    query = {"labelSelector": _selector(installation)}
    try:
        listed = await client.get(PODS.path(f"{installation.namespace}/"), query)
    except ApiError:  # They only add detail to what the Deployment shows.
        return []
    return [
        pod
        for pod in Fields(listed).children("items")
        if not pod.child("metadata").has("deletionTimestamp")
        and pod.child("status").text("phase") not in ("Failed", "Succeeded")
    ]


def _trouble_of(pods: Sequence[Fields]) -> str:
    for status in (pod.child("status") for pod in pods):
        for key in ("initContainerStatuses", "containerStatuses"):
            if trouble := next(filter(None, map(_trouble_of_container, status.children(key))), ""):
                return trouble
        if message := _filter(status, "PodScheduled").text("message"):
            return message
    return ""


def _trouble_of_container(container: Fields) -> str:
    name, state = container.text("name"), container.child("state")
    waiting = state.child("waiting")
    if waiting.text("reason") in _ORDINARY_WAITS or container.flag("ready"):
        return ""
    ended = state.child("terminated") or container.child("lastState").child("terminated")
    if code := ended.integer("exitCode"):
        # The kubelet keeps the end of the log as the message.
        last_line = ended.text("message").strip().rpartition("\n")[2]
        return f"container {name} exited with status {code}: {last_line}".removesuffix(": ")
    if waiting:
        return f"container {name} waits: {waiting.text('reason')} {waiting.text('message')}".strip()
    return ""


def _filter(status: Fields, kind: str) -> Fields:
    return next((c for c in status.children("conditions") if c.text("type") == kind), Fields({}))


async def _is_demo(client: KubeClient) -> bool:
    try:
        await client.get(CONFIG_MAPS.path(DEMO_MARKER))
    except ApiError as error:
        if error.status in (HTTPStatus.NOT_FOUND, HTTPStatus.FORBIDDEN):
            return False
        raise
    return True


async def _is_held(client: KubeClient, key: str) -> bool:
    try:
        lease = Fields(await client.get(LEASES.path(key))).child("spec")
    except ApiError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            return False
        raise
    # Twice its duration leaves time for a standby to take over.
    lapses_at = lease.moment("renewTime") + 2 * lease.integer("leaseDurationSeconds")
    return bool(lease.text("holderIdentity")) and await client.time() < lapses_at


async def waiting_pods(inspection: Inspection) -> AsyncIterator[Finding]:
    """What pods show of the scheduler, whatever the cause."""
    context, client = inspection.service.context, inspection.client
    names = {*context.options.scheduler_names, *rivals.OLD_SCHEDULERS}
    names = names.union(*(each.serving.names for each in inspection.in_use))
    long_ago = await client.time() - PATIENCE
    unnoticed, failing = defaultdict(list), defaultdict(list)

    def being_provisioned(key: str) -> bool:
        uses = pod.claims if (pod := context.pods.get(key)) else ()
        claims = filter(None, (context.claims.get(use.key) for use in uses))
        return any(claim.selected_node and not claim.volume_name for claim in claims)

    async def take(raw: object) -> None:
        pod = Fields(raw)
        metadata, scheduler = pod.child("metadata"), pod.child("spec").text("schedulerName")
        key = f"{metadata.text('namespace')}/{metadata.text('name')}"
        known = context.pods.get(key)
        if not (known and known.waiting and scheduler in names):
            return
        verdict = _filter(pod.child("status"), "PodScheduled")
        if not verdict and metadata.moment("creationTimestamp") < long_ago:
            if not being_provisioned(key):
                unnoticed[scheduler].append(key)
        elif known.errored and verdict.moment("lastTransitionTime") < long_ago:
            message = verdict.text("message")
            if any(sign in message for sign in _SIGNS_OF_AN_OUTAGE):
                failing[clipped(message, 300)].append(key)

    await client.list_page(PODS.path(), {"fieldSelector": "spec.nodeName="}, PATIENCE, take)
    for scheduler, keys in sorted(unnoticed.items()):
        message = (
            f"no scheduler has looked at {some_of(keys)} for over {PATIENCE} s, "
            f"so nothing serves {scheduler}"
        )
        yield Finding(message, _cure(inspection, scheduler))
    for error, keys in sorted(failing.items()):
        fix = kubectl("describe", "pod", "-n", namespace_of(keys[0]), name_of(keys[0]))
        yield Finding(f"the scheduler gets no answer from us for {some_of(keys)}: {error}", fix)


def _cure(inspection: Inspection, scheduler: str) -> str:
    for installation in inspection.in_use:
        if scheduler in installation.serving.names:
            return installation.kubectl("logs", "--all-containers")
    if not inspection.in_use:
        return INSTALL
    main = inspection.in_use[0]
    return main.reinstall(
        f"'schedulerNames={{{','.join([*sorted(main.serving.names), scheduler])}}}'"
    )
