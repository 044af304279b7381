"""Checks of how the extender is set up."""

import asyncio
import re
import shlex
from collections.abc import AsyncIterator

from extender.advice.doctor.wiring import EARLY_RETRIES_FROM, Version, backoff_advice, differences
from extender.advice.inspection import OUR_LABEL, Inspection
from extender.kube.fields import Fields
from extender.kube.indexes import name_of
from extender.kube.resources import DEPLOYMENTS
from extender.pods.findings import Finding, Level, kubectl
from extender.yaml_files import mapping_in, read_file

INSTALL = "kubectl apply -k manifests"
_REVIEWS = "/apis/authorization.k8s.io/v1"
_OLD_SCHEDULERS = ("hwameistor-scheduler", "constraint-policy-scheduler")


async def permissions(inspection: Inspection) -> AsyncIterator[Finding]:
    """Those of the installed service account, or else our own."""
    who, path, subject = "these credentials", f"{_REVIEWS}/selfsubjectaccessreviews", {}
    if installed := inspection.installation:
        who = f"system:serviceaccount:{installed.namespace}:{installed.service_account}"
        groups = ["system:serviceaccounts", f"system:serviceaccounts:{installed.namespace}"]
        path, subject = f"{_REVIEWS}/subjectaccessreviews", {"user": who, "groups": groups}

    async def denied(verb: str, group: str, resource: str) -> str:
        plural, _, subresource = resource.partition("/")
        asked = {"verb": verb, "group": group, "resource": plural, "subresource": subresource}
        review = await inspection.client.create(
            path, {"spec": {**subject, "resourceAttributes": asked}}
        )
        return "" if review["status"]["allowed"] else f"{verb} {resource}"

    results = await asyncio.gather(
        *(denied(*each) for each in sorted(inspection.service.permissions()))
    )
    if missing := [each for each in results if each]:
        yield Finding(f"{who} may not {', '.join(missing)}", INSTALL)


async def scheduler_configuration(
    inspection: Inspection, file: str | None
) -> AsyncIterator[Finding]:
    installed = inspection.installation
    content: bytes | str
    if file:
        what, content, fix = file, read_file(file, file), f"${{EDITOR:-vi}} {shlex.quote(file)}"
    elif installed:
        what, content = (
            f"ConfigMap {installed.config_map}",
            installed.files.get("scheduler-config.yaml", ""),
        )
        fix = INSTALL
    else:
        message = "not checked: no installation from the manifests was found"
        yield Finding(message, "extender doctor --scheduler-config FILE", "warning")
        return
    if installed and not installed.replicas_ready:
        logs = kubectl(
            "logs", "-n", installed.namespace, f"deployment/{installed.name}", "--all-containers"
        )
        yield Finding(f"Deployment {installed.name} has no ready pod", logs, "warning")
    version = await _scheduler_version(inspection, "" if file or not installed else installed.image)
    try:
        profiles = inspection.service.context.options.scheduler_names
        config = Fields(mapping_in(content, what))
        found: dict[tuple[str, object, str], Level]
        found = dict.fromkeys(differences(config, profiles), "failure")
        if backoff := backoff_advice(config, version):
            # Earlier releases shipped the short backoff for every version, and it still works.
            found[backoff] = "failure" if version < EARLY_RETRIES_FROM else "warning"
    except ValueError as error:
        yield Finding(f"{what}: {error}", fix)
        return
    for (setting, value, why), level in found.items():
        should = value if str(value).startswith("include") else f"be {value}"
        yield Finding(f"in {what}, {setting} should {should}; otherwise {why}", fix, level)


async def _scheduler_version(inspection: Inspection, image: str) -> Version:
    """That of its image, or else of the API server."""
    pattern = r":v?(\d+)\.(\d+)\."
    match = re.search(pattern, image)
    if not match:
        server = Fields(await inspection.client.get("/version"))
        match = re.search(pattern, f":{server.text('gitVersion')}")
    return tuple(map(int, match.groups())) if match else EARLY_RETRIES_FROM


async def crds(inspection: Inspection) -> AsyncIterator[Finding]:
    missing = inspection.service.context.cache.undefined()
    if len(missing & {"ConstraintPolicy", "ConstraintPolicyOffer"}) == 1:
        message = "only one of the ConstraintPolicy and ConstraintPolicyOffer CRDs is installed"
        yield Finding(message, "kubectl apply -f PATH-TO-TURNBUCKLE/config/crd/bases", "warning")


async def old_schedulers(inspection: Inspection) -> AsyncIterator[Finding]:
    context = inspection.service.context
    rivals = [name for name in _OLD_SCHEDULERS if name in context.options.scheduler_names]
    reported: list[str] = []
    for deployment in Fields(await inspection.client.get(DEPLOYMENTS.path())).children("items"):
        metadata = deployment.child("metadata")
        namespace, name = metadata.text("namespace"), metadata.text("name")
        ours = OUR_LABEL in metadata.text_map("labels").items()
        if (
            not ours
            and name.endswith(tuple(rivals))
            and deployment.child("spec").integer("replicas")
        ):
            reported.append(f"{namespace}/{name}-")
            message = (
                f"the old scheduler {namespace}/{name} still runs, and places the same pods. "
                "Helm or an operator will restart it unless told not to: see docs/install.md"
            )
            yield Finding(
                message, kubectl("scale", "-n", namespace, f"deployment/{name}", "--replicas=0")
            )
    for pod in context.pods:
        rival = name_of(pod.key).startswith(tuple(rivals)) and OUR_LABEL not in pod.labels.items()
        if rival and pod.live and not pod.key.startswith(tuple(reported)):
            fix = kubectl("delete", "pod", "-n", pod.namespace, name_of(pod.key))
            yield Finding(f"the old scheduler's pod {pod.key} still runs", fix)
