"""A control plane with real controllers, on which the chart is installed."""

import contextlib

import orjson

from extender.sandbox import crds
from extender.sandbox.control_plane import ControlPlane
from tests.support import tools
from tests.support.doctor import report
from tests.support.kubectl import kubectl
from tests.support.kubelet import first_pod, start_controllers
from tests.support.terminal import terminal
from tests.support.waiting import eventually

NAMESPACE = "storage-system"
DEPLOYMENT = "placement-kube-placement-extender"
FILES = "files.scheduling.extender/"
"""The prefix of the annotations in which the chart keeps the pod's files."""
_ONLY_WITH_A_QUOTA = {
    "resource": "pods",
    "matchScopes": [
        {
            "scopeName": "PriorityClass",
            "operator": "In",
            "values": ["system-node-critical", "system-cluster-critical"],
        }
    ],
}
_AS_ON_GKE = {
    "apiVersion": "apiserver.config.k8s.io/v1",
    "kind": "AdmissionConfiguration",
    "plugins": [
        {
            "name": "ResourceQuota",
            "configuration": {
                "apiVersion": "apiserver.config.k8s.io/v1",
                "kind": "ResourceQuotaConfiguration",
                "limitedResources": [_ONLY_WITH_A_QUOTA],
            },
        }
    ],
}


class Site:
    def __init__(self, plane, api):
        self.plane, self.api = plane, api
        self.run = terminal(plane, tools.folder_of(tools.HELM_4))

    def helm(self, verb, *flags, namespace=NAMESPACE, **options):
        chart = [] if verb == "uninstall" else [tools.CHART]
        flags = [*flags, "--create-namespace"] if verb == "install" else flags
        words = [verb, "placement", *chart, "-n", namespace, *flags]
        return tools.helm(*words, plane=self.plane, **options)

    def kubectl(self, *words, **options):
        return kubectl(self.plane, "-n", NAMESPACE, *words, **options)

    def get(self, *words):
        return orjson.loads(self.kubectl("get", *words, "-o", "json"))

    async def start_pod(self, pod=None):
        pod = await (pod or await first_pod(self.plane, self.api, NAMESPACE)).start()

        async def leading():
            leases = await self.api.items("Lease", "kube-system")
            held = any(each["metadata"]["name"] == "kube-placement-extender" for each in leases)
            return held and self.get("deployment", DEPLOYMENT)["status"].get("readyReplicas")

        await eventually(leading, "the Deployment to be ready and its scheduler to lead")
        return pod

    async def doctor(self, *flags):
        """The findings of each check that is not ok."""
        checks = await report(self.run, *flags)
        return {name: each["findings"] for name, each in checks.items() if each["result"] != "ok"}

    async def follow(self, finding):
        done = await self.run(finding["fix"], command=["sh", "-c"])
        assert done.returncode == 0, done.stderr


@contextlib.asynccontextmanager
async def site_with(programs, folder, *api_flags):
    """It restricts system priority classes, as GKE does."""
    admission = folder / "admission.json"
    admission.write_bytes(orjson.dumps(_AS_ON_GKE))
    flags = [f"--admission-control-config-file={admission}", *api_flags]
    with ControlPlane(programs, folder, flags) as plane:
        await plane.start()
        async with plane.api() as api:
            await crds.install(api)
            start_controllers(plane)
            yield Site(plane, api)
