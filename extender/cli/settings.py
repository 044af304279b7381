"""The settings of `extender serve`. Each field is a file key, a flag and a variable."""

from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, model_validator
from pydantic.alias_generators import to_camel

from extender.cli.setting_types import (
    Count,
    Duration,
    Groups,
    Level,
    Listen,
    Names,
    Number,
    Providers,
    Remote,
    ShareOrSize,
    Size,
    setting,
)


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", validate_default=True)

    listen: Listen = setting("127.0.0.1:8888", "HOST:PORT", "where to serve")
    probe_listen: Listen | None = setting(
        None, "HOST:PORT", "where to serve probes and metrics too, without the verbs or TLS"
    )
    tls_cert_file: Path | None = setting(None, "FILE", "serve TLS with this certificate")
    tls_key_file: Path | None = setting(None, "FILE", "its private key")
    tls_client_ca_file: Path | None = setting(
        None, "FILE", "require client certificates from this CA"
    )
    allow_unauthenticated: bool = setting(
        False, "BOOL", "serve the verbs off loopback without client certificates"
    )
    lease: str | None = setting(
        None,
        "NAMESPACE/NAME",
        "our kube-scheduler's Lease: act only while it leads",
        pattern=r"^[a-z0-9-]+/[a-z0-9.-]+$",
    )
    scheduler_host: str | None = setting(
        None, "NAME", "that kube-scheduler's host name, if it is not ours"
    )
    scheduler_config_file: Path | None = setting(
        None, "FILE", "that kube-scheduler's configuration, to write to schedulerConfigPipe"
    )
    scheduler_config_pipe: Path | None = setting(
        None, "FILE", "the named pipe that is its --config, so that it starts only if we are ready"
    )
    max_cache_age: Duration = setting(
        "60s", "DURATION", "stop answering when cut off from the API server for this long", ge=4
    )
    kubeconfig: Path | None = setting(
        None, "FILE", "instead of $KUBECONFIG, in-cluster credentials or ~/.kube/config"
    )
    log_level: Level = setting("info", "LEVEL", "debug, info, warning or error")
    max_body_size: Size = setting("256Mi", "SIZE", "the largest request body", gt=0)
    scheduler_names: Names = setting(
        "hwameistor-scheduler,constraint-policy-scheduler",
        "NAMES",
        "the profiles whose waiting pods are taken over at start-up",
        min_length=1,
    )
    shortlist: Count = setting(0, "COUNT", "pass only our best so many nodes; 0 for all", ge=0)
    headroom: ShareOrSize = setting(
        "0", "PERCENT|SIZE", "keep this much of every pool free of new volumes"
    )
    packing: bool = setting(False, "BOOL", "prefer the fullest pool that fits, not the emptiest")
    hold_timeout: Duration = setting(
        "2m", "DURATION", "how long room is held for a claim that gets no node", gt=0
    )
    keep_place_for: Duration = setting(
        "1m", "DURATION", "how long a restarting pod's place is kept beside its data; 0 for never"
    )
    startup_quiet: Duration = setting(
        "1s", "DURATION", "after start-up, new claims wait until no node is selected for this long"
    )
    min_delay_on_failure: Duration = setting(
        "1s", "DURATION", "the first delay before a timed retry", gt=0
    )
    max_delay_on_failure: Duration = setting(
        "60s", "DURATION", "the longest delay before a timed retry", gt=0
    )
    num_retries_on_failure: Count | None = setting(
        None, "COUNT", "timed retries per pod; no limit if unset", ge=1
    )
    wake_rate: Number = setting(50, "NUMBER", "wake-up patches a second", gt=0)
    wake_burst: Count = setting(
        100, "COUNT", "wake-up patches allowed at once above that rate", ge=1, le=10**6
    )
    max_waiting_pods: Count = setting(50_000, "COUNT", "the size of the requeue map", ge=1)

    ignored_drivers: Names = setting(
        "", "NAMES", "CSI drivers for which no room is reserved though they publish capacity, or *"
    )
    shared_pools: Groups = setting(
        "", "CLASS+CLASS,...", "StorageClasses of such drivers that draw on the same pool"
    )
    capacity_lag: Duration = setting(
        "150s",
        "DURATION",
        "the longest that a published figure takes to include a new volume",
        gt=0,
    )

    providers: Providers = setting(
        "",
        "RULE=HOST:PORT",
        "a rule's provider; repeatable",
        json_schema_extra={"flag": "provider"},
    )
    underlay: Remote | None = setting(None, "HOST:PORT", "the underlay controller")
    trusted_namespaces: Names = setting(
        "", "NAMES", "namespaces whose provider and underlay Services count for all pods, or *"
    )
    trust_underlay_finalizers: bool = setting(
        False, "BOOL", "also release paths that only a pod's finalizer names, as Turnbuckle's are"
    )
    cluster_domain: str = setting(
        "cluster.local", "DOMAIN", "the DNS suffix of Services", pattern=r"^[a-zA-Z0-9.-]+$"
    )
    fail_open_rules: Names = setting(
        "", "NAMES", "rules to skip when their provider is missing or failing, or *"
    )
    provider_budget: Duration = setting(
        "250ms", "DURATION", "how long filter waits for a provider", le=2
    )
    call_timeout: Duration = setting(
        "15s", "DURATION", "how long a provider or the underlay controller may take", gt=0
    )
    retry_on_no_offers: bool = setting(
        False, "BOOL", "constraint-policy-scheduler's pods wait a few retries for an offer"
    )
    fallback_on_no_offers: bool = setting(False, "BOOL", "overrides retryOnNoOffers")

    # Turnbuckle's, accepted so that its arguments can be pasted in.
    requeue_period: Any = setting(None, "", "")
    update_worker_period: Any = setting(None, "", "")
    planner_node_queue_size: Any = setting(None, "", "")
    debug: Any = setting(None, "", "")

    @property
    def ignored(self) -> list[str]:
        fields = type(self).model_fields
        return sorted(to_camel(name) for name in self.model_fields_set if not fields[name].title)

    @model_validator(mode="after")
    def _listener_is_safe(self) -> Self:
        files = (self.tls_cert_file, self.tls_key_file)
        if (any(files) or self.tls_client_ca_file) and not all(files):
            raise ValueError("TLS needs both tlsCertFile and tlsKeyFile")
        if not (self.listen.is_loopback or self.tls_client_ca_file or self.allow_unauthenticated):
            raise ValueError(
                f"listen is {self.listen}, where anyone could bind pods with our credentials: "
                "set tlsClientCaFile, or --allow-unauthenticated"
            )
        return self

    @model_validator(mode="after")
    def _gate_is_complete(self) -> Self:
        if bool(self.scheduler_config_file) != bool(self.scheduler_config_pipe):
            raise ValueError("schedulerConfigFile and schedulerConfigPipe need each other")
        return self

    @model_validator(mode="after")
    def _delays_are_ordered(self) -> Self:
        if self.min_delay_on_failure > self.max_delay_on_failure:
            raise ValueError("minDelayOnFailure must not exceed maxDelayOnFailure")
        return self
