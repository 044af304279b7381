"""Underlay paths whose pod is gone, but which their controller has yet to release.

They are saved in a ConfigMap, so that they outlast both the pod and this process. Whoever can write
it can have any path released, so it is in kube-system.
"""

import hashlib
from http import HTTPStatus

import msgspec
import structlog

from extender.kube.client import ApiError, KubeClient
from extender.kube.fields import Fields
from extender.kube.resources import CONFIG_MAPS
from extender.pods.policies.directory import SHARED

log = structlog.get_logger()

CONFIG_MAP = "kube-system/kube-placement-extender-underlay"
PERMISSIONS = {(verb, "", CONFIG_MAPS.plural) for verb in ("get", "create", "patch")}
"""On that one object."""

# A ConfigMap holds 1 MiB. A tenant can remove its own controller at will, and must not fill it.
BYTES_PER_TENANT = 2**15
BYTES_FOR_TENANTS = 2**18

_REFUSALS = (
    HTTPStatus.BAD_REQUEST,
    HTTPStatus.FORBIDDEN,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    HTTPStatus.UNPROCESSABLE_ENTITY,
)


class PendingRelease(msgspec.Struct, frozen=True):
    pod: str
    uid: str
    path: str
    scope: str
    """The namespace of the controller that has the path, or SHARED."""

    @property
    def key(self) -> str:
        return hashlib.sha256(f"{self.uid} {self.path}".encode()).hexdigest()[:32]

    @property
    def text(self) -> str:
        return msgspec.json.encode(self).decode()


class PendingReleases:
    def __init__(self, client: KubeClient) -> None:
        self._client = client
        self._pending: dict[PendingRelease, int] = {}
        """Each with its size in the ConfigMap."""
        self._saved: set[PendingRelease] = set()

    def __contains__(self, release: PendingRelease) -> bool:
        return release in self._pending

    def __len__(self) -> int:
        return len(self._pending)

    def add(self, release: PendingRelease) -> bool:
        """In memory only. Returns False if the tenants' share is used up."""
        size = len(release.key) + len(release.text.encode())
        if release.scope != SHARED and release not in self._pending:
            tenants = [(each.scope, n) for each, n in self._pending.items() if each.scope != SHARED]
            own = sum(n for scope, n in tenants if scope == release.scope)
            if own + size > BYTES_PER_TENANT or sum(n for _, n in tenants) > BYTES_FOR_TENANTS:
                return False
        self._pending[release] = size
        return True

    def discard(self, release: PendingRelease) -> None:
        """In memory only."""
        self._pending.pop(release, None)

    def forget_saved(self) -> None:
        """For a new leader, since another may have made those releases. `load` has the rest."""
        while self._saved:
            self.discard(self._saved.pop())

    async def load(self) -> list[PendingRelease]:
        """Raises ApiError."""
        try:
            stored = Fields(await self._client.get(CONFIG_MAPS.path(CONFIG_MAP)))
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return []
            raise
        loaded = []
        for key, text in stored.text_map("data").items():
            try:
                release = msgspec.json.decode(text, type=PendingRelease)
                if release.key != key:
                    raise ValueError("it has been edited")
            except (msgspec.DecodeError, ValueError) as error:
                log.warning("ignoring an entry", config_map=CONFIG_MAP, key=key, error=str(error))
                continue
            self._saved.add(release)
            if self.add(release):
                loaded.append(release)
        return loaded

    async def save(self, release: PendingRelease) -> str:
        """Returns why the API server refuses it, if so. Raises ApiError if a retry may help."""
        if release in self._saved:
            return ""
        path, patch = CONFIG_MAPS.path(CONFIG_MAP), {"data": {release.key: release.text}}
        try:
            try:
                await self._client.merge_patch(path, patch)
            except ApiError as error:
                if error.status != HTTPStatus.NOT_FOUND:
                    raise
                # RBAC can confine an apply to one name, but not a POST.
                await self._client.apply(path, {"apiVersion": "v1", "kind": CONFIG_MAPS.kind})
                await self._client.merge_patch(path, patch)
        except ApiError as error:
            if error.status not in _REFUSALS:
                raise
            return str(error)
        self._saved.add(release)
        return ""

    async def unsave(self, release: PendingRelease) -> None:
        """Raises ApiError."""
        if release not in self._saved:
            return
        try:
            patch = {"data": {release.key: None}}
            await self._client.merge_patch(CONFIG_MAPS.path(CONFIG_MAP), patch)
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
        self._saved.discard(release)
