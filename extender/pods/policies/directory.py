"""Finds the provider of a rule, and the underlay controller."""

import itertools
from collections.abc import Callable, Iterator

from extender.kube.fields import Fields
from extender.kube.resources import SERVICES
from extender.kube.selectors import MOST_LABELS, read_labels
from extender.pods.framework.context import Context

LABEL_PREFIX = "constraint.ciena.com/"
PROVIDER_LABEL = f"{LABEL_PREFIX}provider-"
UNDERLAY_LABEL = f"{LABEL_PREFIX}underlay-controller"
PROVIDER_PORT = 5309
UNDERLAY_PORT = 9999
DIRECTORY = ("directory", "")
SHARED = ""
"""The scope of the trusted namespaces' Services. Any other's is its own namespace."""

_Service = tuple[str, str]
"""Its namespace and name."""


def _enabled_labels(service: Fields) -> frozenset[str]:
    labels = read_labels(service).items()
    return frozenset(k for k, v in labels if k.startswith(LABEL_PREFIX) and v == "enabled")


def _service_fallback(service: Fields) -> frozenset[str]:
    """A provider stays one when its Service gets too many labels, or its rule could fail open."""
    labels = service.child("metadata").child("labels").data.items()
    ours = (k for k, v in labels if k.startswith(LABEL_PREFIX) and v == "enabled")
    return frozenset(itertools.islice(ours, MOST_LABELS))


class Directory:
    def __init__(self, context: Context) -> None:
        self._options = context.options
        self._signals = context.signals
        self._services: dict[tuple[str, str], set[_Service]] = {}
        """By scope and label."""
        self._first: dict[str, dict[str, _Service]] = {}
        """The least of each set, so that a look-up reads no other."""
        self._underlay_services = 0
        self.listeners: list[Callable[[], None]] = []
        """Each hears of any change, without the cost of hearing every signal."""
        services = context.cache.watch(SERVICES, _enabled_labels)
        services.fallback = _service_fallback
        services.subscribe(self._on_service)

    def provider(self, rule: str, namespace: str) -> str:
        given = self._options.providers.get(rule)
        return given or self._address(self._find(PROVIDER_LABEL + rule, namespace), PROVIDER_PORT)

    def underlay(self, namespace: str) -> str:
        return self.underlay_of(self.underlay_scope(namespace))

    def has_any_underlay(self) -> bool:
        return bool(self._options.underlay or self._underlay_services)

    def underlay_of(self, scope: str) -> str:
        if scope == SHARED and self._options.underlay:
            return self._options.underlay
        return self._address(self._first.get(scope, {}).get(UNDERLAY_LABEL), UNDERLAY_PORT)

    def underlay_scope(self, namespace: str) -> str:
        """Whose paths that controller has: everyone's, or only the namespace's own."""
        service = None if self._options.underlay else self._find(UNDERLAY_LABEL, namespace)
        return self._scope(service[0]) if service else SHARED

    def rules(self, namespace: str) -> Iterator[str]:
        """Those that have a provider for that namespace's pods."""
        yield from self._options.providers
        for scope in (namespace, SHARED):
            labels = self._first.get(scope, ())
            yield from (
                k.removeprefix(PROVIDER_LABEL) for k in labels if k.startswith(PROVIDER_LABEL)
            )

    def _scope(self, namespace: str) -> str:
        return SHARED if self._options.trusted_namespaces & {namespace, "*"} else namespace

    def _find(self, label: str, namespace: str) -> _Service | None:
        found = (self._first.get(scope, {}).get(label) for scope in (namespace, SHARED))
        return min(filter(None, found), default=None)

    def _address(self, service: _Service | None, port: int) -> str:
        if not service:
            return ""
        return f"{service[1]}.{service[0]}.svc.{self._options.cluster_domain}:{port}"

    def _on_service(self, key: str, old: frozenset[str] | None, new: frozenset[str] | None) -> None:
        if not (old or new):
            return
        self._underlay_services += (UNDERLAY_LABEL in (new or ())) - (UNDERLAY_LABEL in (old or ()))
        namespace, _, name = key.partition("/")
        service, scope = (namespace, name), self._scope(namespace)
        first = self._first.setdefault(scope, {})
        for label in old or ():
            services = self._services[scope, label]
            services.remove(service)
            if not services:
                del self._services[scope, label], first[label]
            elif first[label] == service:
                first[label] = min(services)
        for label in new or ():
            self._services.setdefault((scope, label), set()).add(service)
            first[label] = min(first.get(label, service), service)
        if not first:
            del self._first[scope]
        self._signals.emit(DIRECTORY)
        for listener in self.listeners:
            listener()
