"""The settings of `extender proxmox`."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    field_validator,
    model_validator,
)
from pydantic.alias_generators import to_camel
from yarl import URL

from extender.cli.setting_types import (
    Address,
    Count,
    Duration,
    Level,
    Listen,
    Names,
    Number,
    setting,
)
from extender.engine.spelling import suggestion
from extender.machines.proxmox.request import Name
from extender.machines.proxmox.service import DEFAULT_CLUSTER
from extender.machines.proxmox.state import LONGEST_REST

PREFIX = "EXTENDER_PROXMOX_"
API_PATH = "/api2/json"


def _web_address(text: str) -> URL:
    url = URL(text.strip())
    if url.scheme not in ("http", "https") or not url.host or url.user or url.query:
        raise ValueError("must be a URL such as https://HOST:PORT, with no user or query")
    return url.with_fragment(None)  # The address bar of Proxmox's own pages has one.


def _api_url(text: str) -> str:
    url = _web_address(text)
    if url.scheme == "http" and not Address(url.host or "", 0).is_loopback:
        raise ValueError("must be https unless it is on loopback, since calls carry the API token")
    return str(url.with_path(url.path.rstrip("/").removesuffix(API_PATH) + API_PATH))


class ClusterSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", validate_default=True)

    url: Annotated[str, AfterValidator(_api_url)] | None = setting(
        None, "URL", "Proxmox's address, such as https://HOST:8006"
    )
    # No flag for a secret: anyone on the machine can read a command line.
    token: str = Field("", repr=False)
    token_file: Path | None = setting(
        None, "FILE", f"a file with the API token, instead of {PREFIX}TOKEN"
    )
    ca_file: Path | None = setting(None, "FILE", "verify Proxmox against this CA")
    hold_timeout: Duration = setting(
        "30m", "DURATION", "how long room is held for a VM that is not running yet", gt=0, le=10**9
    )
    cpu_overcommit: Number = setting(
        4, "RATIO", "running guests' vCPUs per CPU may reach this", gt=0, le=100
    )
    memory_overcommit: Number | None = setting(
        None,
        "RATIO",
        "running guests' share of memory stays below this; if unset, 1 for least-loaded",
        gt=0,
        le=100,
    )
    memory_adjustment: Count | None = setting(
        None,
        "PERCENT",
        "how much of a node's memory all its guests may reserve; if unset, 100 for spread",
        ge=0,
        le=10_000,
    )
    disk_overcommit: Number = setting(
        1, "RATIO", "the disks provisioned on a storage may reach this times its size", gt=0, le=100
    )
    scheduler_plugin_config: Path | None = setting(
        None, "FILE", "the k8s-proxmox scheduler's plugin configuration"
    )
    allowed_nodes: Names = setting("", "NAMES", "the nodes for a request that lists none")
    maintenance_nodes: Names = setting("", "NAMES", "nodes that take nothing new")
    vmid_rest: Duration = setting(
        "10m", "DURATION", "how long a freed vmid is not given out", ge=0, le=LONGEST_REST
    )


class ListedCluster(ClusterSettings):
    model_config = ConfigDict(
        alias_generator=to_camel, coerce_numbers_to_str=True, str_strip_whitespace=True
    )

    name: Name

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, entry: Any) -> Any:
        if not isinstance(entry, dict) or not entry.get("name") or not entry.get("url"):
            raise ValueError("each entry needs a name and a url")
        known = [to_camel(name) for name in cls.model_fields]
        for key in entry.keys() - known:
            raise ValueError(f"unknown setting {str(key)[:100]!r}{suggestion(str(key), known)}")
        return {key: value for key, value in entry.items() if value is not None}


class ProxmoxSettings(ClusterSettings):
    clusters: list[ListedCluster] = Field([], repr=False)
    state: Path | None = setting(None, "FILE", "the SQLite file of placements")
    listen: Listen = setting("127.0.0.1:8891", "HOST:PORT", "where to serve")
    bearer_token: str = Field("", repr=False)
    bearer_token_file: Path | None = setting(
        None, "FILE", f"a file with the token that callers give, instead of {PREFIX}BEARER_TOKEN"
    )
    tls_cert_file: Path | None = setting(None, "FILE", "serve TLS with this certificate")
    tls_key_file: Path | None = setting(None, "FILE", "its private key")
    server: Annotated[str, AfterValidator(lambda text: str(_web_address(text)))] | None = setting(
        None, "URL", "ask this `extender proxmox serve`, instead of Proxmox"
    )
    server_ca_file: Path | None = setting(None, "FILE", "verify that server against this CA")
    log_level: Level = setting("info", "LEVEL", "debug, info, warning or error")

    @field_validator("clusters")
    @classmethod
    def _names_differ(cls, clusters: list[ListedCluster]) -> list[ListedCluster]:
        if len({each.name for each in clusters}) < len(clusters):
            raise ValueError("two entries have the same name")
        return clusters

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if bool(self.tls_cert_file) != bool(self.tls_key_file):
            raise ValueError("TLS needs both tlsCertFile and tlsKeyFile")
        if self.url and DEFAULT_CLUSTER in (each.name for each in self.clusters):
            raise ValueError(f"url stands for cluster {DEFAULT_CLUSTER}, which clusters has too")
        urls = [each.url for each in self.by_cluster().values()]
        if len(set(urls)) < len(urls):
            raise ValueError("two clusters have the same url, and would not see each other's holds")
        return self

    def by_cluster(self) -> dict[str, ClusterSettings]:
        """A listed cluster takes what it leaves out from the top level."""
        found: dict[str, ClusterSettings] = {DEFAULT_CLUSTER: self} if self.url else {}
        for each in self.clusters:
            own = each.model_fields_set - {"name"}
            if own & {"token", "token_file"}:
                own |= {"token", "token_file"}
            found[each.name] = self.model_copy(update={name: getattr(each, name) for name in own})
        return found
