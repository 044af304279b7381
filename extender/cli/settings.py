"""The settings of `extender serve`. Each field is a file key, a flag and a variable."""

import ipaddress
import re
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

import durationpy
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel

from extender.kube.quantity import parse_quantity


class Address(NamedTuple):
    host: str
    port: int

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def _text(value: Any) -> str:
    # YAML aliases can make a small list that takes for ever to print.
    return str(value) if isinstance(value, str | int | float) else ""


def _address(value: Any) -> Address:
    match = re.fullmatch(r"(?:\[([^\]\s]+)\]|([^:/\s]*)):(\d{1,5})", _text(value), re.ASCII)
    if not match or not 0 < int(match[3]) < 2**16:
        raise ValueError("must be HOST:PORT, such as 127.0.0.1:8888")
    return Address(match[1] or match[2] or "0.0.0.0", int(match[3]))


def _remote_address(value: Any) -> Address:
    if _text(value).strip().startswith(":"):
        raise ValueError("must be HOST:PORT, with the host")
    return _address(_text(value).strip())


def _providers(value: Any) -> Any:
    """A mapping as it is; else RULE=HOST:PORT, listed or separated by commas."""
    if isinstance(value, dict):
        return value
    providers: dict[str, str] = {}
    for item in value if isinstance(value, list) else [value]:
        if not isinstance(item, str):
            raise ValueError("must be RULE=HOST:PORT")
        for pair in _names(item):
            rule, equals, address = (part.strip() for part in pair.partition("="))
            if not rule or not equals:
                raise ValueError("must be RULE=HOST:PORT")
            if providers.setdefault(rule, address) != address:
                raise ValueError(f"rule {rule} is given two providers")
    return providers


def _duration(value: Any) -> float:
    try:
        return float(durationpy.from_str(_text(value).replace(" ", "")).total_seconds())
    except ValueError:
        raise ValueError("must be a duration with its unit, such as 500ms, 30s or 1m30s") from None


def _size(value: Any) -> int:
    try:
        return parse_quantity(_text(value).replace(" ", "").removesuffix("B"))
    except ValueError:
        raise ValueError("must be a size such as 256Mi") from None


def _names(value: Any) -> Any:
    if isinstance(value, str):
        return [name.strip() for name in value.split(",") if name.strip()]
    return value


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _lower_case(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


Duration = Annotated[float, BeforeValidator(_duration), Field(ge=0)]
Names = Annotated[list[str], BeforeValidator(_names)]
Remote = Annotated[Address, BeforeValidator(_remote_address)]
Count = Annotated[int, BeforeValidator(_number)]
Level = Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(_lower_case)]


def _setting(default: Any, metavar: str, description: str, **limits: Any) -> Any:
    return Field(default, title=metavar, description=description, **limits)


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", validate_default=True)

    listen: Annotated[Address, BeforeValidator(_address)] = _setting(
        "127.0.0.1:8888", "HOST:PORT", "where to serve"
    )
    probe_listen: Annotated[Address, BeforeValidator(_address)] | None = _setting(
        None, "HOST:PORT", "where to serve probes and metrics too, without the verbs or TLS"
    )
    tls_cert_file: Path | None = _setting(None, "FILE", "serve TLS with this certificate")
    tls_key_file: Path | None = _setting(None, "FILE", "its private key")
    tls_client_ca_file: Path | None = _setting(
        None, "FILE", "require client certificates from this CA"
    )
    allow_unauthenticated: bool = _setting(
        False, "BOOL", "serve the verbs off loopback without client certificates"
    )
    lease: str | None = _setting(
        None,
        "NAMESPACE/NAME",
        "our kube-scheduler's Lease: act only while it leads",
        pattern=r"^[a-z0-9-]+/[a-z0-9.-]+$",
    )
    scheduler_host: str | None = _setting(
        None, "NAME", "that kube-scheduler's host name, if it is not ours"
    )
    max_cache_age: Duration = _setting(
        "60s", "DURATION", "stop answering when cut off from the API server for this long", ge=4
    )
    kubeconfig: Path | None = _setting(
        None, "FILE", "instead of $KUBECONFIG, in-cluster credentials or ~/.kube/config"
    )
    log_level: Level = _setting("info", "LEVEL", "debug, info, warning or error")
    max_body_size: Annotated[int, BeforeValidator(_size)] = _setting(
        "256Mi", "SIZE", "the largest request body", gt=0
    )
    scheduler_names: Names = _setting(
        "hwameistor-scheduler,constraint-policy-scheduler",
        "NAMES",
        "the profiles whose waiting pods are taken over at start-up",
        min_length=1,
    )
    shortlist: Count = _setting(0, "COUNT", "pass only our best so many nodes; 0 for all", ge=0)
    hold_timeout: Duration = _setting(
        "2m", "DURATION", "how long room is held for a claim that gets no node", gt=0
    )
    startup_quiet: Duration = _setting(
        "1s", "DURATION", "after start-up, new claims wait until no node is selected for this long"
    )
    min_delay_on_failure: Duration = _setting(
        "1s", "DURATION", "the first delay before a timed retry", gt=0
    )
    max_delay_on_failure: Duration = _setting(
        "60s", "DURATION", "the longest delay before a timed retry", gt=0
    )
    num_retries_on_failure: Count | None = _setting(
        None, "COUNT", "timed retries per pod; no limit if unset", ge=1
    )
    wake_rate: Annotated[float, BeforeValidator(_number)] = _setting(
        50, "NUMBER", "wake-up patches a second", gt=0, allow_inf_nan=False
    )
    wake_burst: Count = _setting(
        100, "COUNT", "wake-up patches allowed at once above that rate", ge=1, le=10**6
    )
    max_waiting_pods: Count = _setting(50_000, "COUNT", "the size of the requeue map", ge=1)

    providers: Annotated[dict[str, Remote], BeforeValidator(_providers)] = _setting(
        "",
        "RULE=HOST:PORT",
        "a rule's provider; repeatable",
        json_schema_extra={"flag": "provider"},
    )
    underlay: Remote | None = _setting(None, "HOST:PORT", "the underlay controller")
    trusted_namespaces: Names = _setting(
        "", "NAMES", "namespaces whose provider and underlay Services count for all pods, or *"
    )
    cluster_domain: str = _setting(
        "cluster.local", "DOMAIN", "the DNS suffix of Services", pattern=r"^[a-zA-Z0-9.-]+$"
    )
    fail_open_rules: Names = _setting(
        "", "NAMES", "rules to skip when their provider is missing or failing, or *"
    )
    provider_budget: Duration = _setting(
        "250ms", "DURATION", "how long filter waits for a provider", le=2
    )
    call_timeout: Duration = _setting(
        "15s", "DURATION", "how long a provider or the underlay controller may take", gt=0
    )
    retry_on_no_offers: bool = _setting(
        False, "BOOL", "constraint-policy-scheduler's pods wait a few retries for an offer"
    )
    fallback_on_no_offers: bool = _setting(False, "BOOL", "overrides retryOnNoOffers")

    # Turnbuckle's, accepted so that its arguments can be pasted in.
    requeue_period: Any = _setting(None, "", "")
    update_worker_period: Any = _setting(None, "", "")
    planner_node_queue_size: Any = _setting(None, "", "")
    debug: Any = _setting(None, "", "")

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
    def _delays_are_ordered(self) -> Self:
        if self.min_delay_on_failure > self.max_delay_on_failure:
            raise ValueError("minDelayOnFailure must not exceed maxDelayOnFailure")
        return self
