"""Finds the provider of a rule, and the underlay controller."""

from collections.abc import Iterator

from extender.kube.fields import Fields
from extender.kube.resources import SERVICES
from extender.pods.context import Context

LABEL_PREFIX = "constraint.ciena.com/"
PROVIDER_LABEL = f"{LABEL_PREFIX}provider-"
UNDERLAY_LABEL = f"{LABEL_PREFIX}underlay-controller"
PROVIDER_PORT = 5309
UNDERLAY_PORT = 9999
DIRECTORY = ("directory", "")


def _enabled_labels(service: Fields) -> frozenset[str]:
    labels = service.child("metadata").text_map("labels").items()
    return frozenset(k for k, v in labels if k.startswith(LABEL_PREFIX) and v == "enabled")


class Directory:
    def __init__(self, context: Context) -> None:
        self._options = context.options
        self._signals = context.signals
        self._services: dict[str, set[tuple[str, str]]] = {}
        """By label: each one's namespace and name."""
        context.cache.watch(SERVICES, _enabled_labels).subscribe(self._on_service)

    def provider(self, rule: str, namespace: str) -> str:
        given = self._options.providers.get(rule)
        return given or self._address(PROVIDER_LABEL + rule, namespace, PROVIDER_PORT)

    def underlay(self, namespace: str) -> str:
        return self._options.underlay or self._address(UNDERLAY_LABEL, namespace, UNDERLAY_PORT)

    def rules(self, namespace: str) -> Iterator[str]:
        """Those that have a provider for that namespace's pods."""
        yield from self._options.providers
        for label in self._services:
            if label.startswith(PROVIDER_LABEL) and self._address(label, namespace, 0):
                yield label.removeprefix(PROVIDER_LABEL)

    def _address(self, label: str, namespace: str, port: int) -> str:
        trusted = self._options.trusted_namespaces
        usable = [
            (where, name)
            for where, name in self._services.get(label, ())
            if where == namespace or where in trusted or "*" in trusted
        ]
        if not usable:
            return ""
        where, name = min(usable)
        return f"{name}.{where}.svc.{self._options.cluster_domain}:{port}"

    def _on_service(self, key: str, old: frozenset[str] | None, new: frozenset[str] | None) -> None:
        namespace, _, name = key.partition("/")
        for label in old or ():
            self._services[label].discard((namespace, name))
            if not self._services[label]:
                del self._services[label]
        for label in new or ():
            self._services.setdefault(label, set()).add((namespace, name))
        if old or new:
            self._signals.emit(DIRECTORY)
