"""Where each kind lives on the API server."""

from dataclasses import dataclass
from urllib.parse import quote


@dataclass(frozen=True, slots=True)
class Resource:
    kind: str
    api_version: str
    plural: str
    custom: bool = False
    """Defined by a CRD, which may not be installed."""
    verbs: tuple[str, ...] = ("get", "list", "watch")
    """The permissions that caching it takes. `get` is for reading one object ahead of the watch."""
    only: str = ""
    """The key of the one object to watch, if not all."""

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    def path(self, key: str = "") -> str:
        """The path of an object (`name`, `namespace/name`) or collection (``, `namespace/`)."""
        namespace, _, name = key.rpartition("/")
        path = f"/apis/{self.api_version}" if "/" in self.api_version else "/api/v1"
        if namespace:
            path += f"/namespaces/{quote(namespace, safe='')}"
        path += f"/{self.plural}"
        return f"{path}/{quote(name, safe='')}" if name else path


PODS = Resource("Pod", "v1", "pods")
NODES = Resource("Node", "v1", "nodes")
SERVICES = Resource("Service", "v1", "services")
ENDPOINTS = Resource("Endpoints", "v1", "endpoints")
EVENTS = Resource("Event", "v1", "events")
CLAIMS = Resource("PersistentVolumeClaim", "v1", "persistentvolumeclaims")
PERSISTENT_VOLUMES = Resource("PersistentVolume", "v1", "persistentvolumes")
STORAGE_CLASSES = Resource("StorageClass", "storage.k8s.io/v1", "storageclasses")
LEASES = Resource("Lease", "coordination.k8s.io/v1", "leases", verbs=("list", "watch"))
DEPLOYMENTS = Resource("Deployment", "apps/v1", "deployments")
CONFIG_MAPS = Resource("ConfigMap", "v1", "configmaps")
