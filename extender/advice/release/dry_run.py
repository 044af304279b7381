"""Asks the API server what it would store. Every write is a dry run, so nothing is stored."""

import asyncio
import re
from dataclasses import dataclass
from http import HTTPStatus
from urllib.parse import quote

import orjson

from extender.advice.manifests.objects import is_built_in
from extender.engine.spelling import suggestion
from extender.kube.client import ApiError, KubeClient
from extender.kube.fields import FieldError, Fields, Json

MAX_IN_FLIGHT = 16
_NOT_PERMITTED = re.compile(r'forbidden: [Uu]ser "|does not support dry run')
_QUOTA = re.compile(r"exceeded quota|failed quota|status unknown for quota")
_REFUSALS = (400, 403, 413, 422)
_API_VERSION = re.compile(r"([a-z0-9][a-z0-9.-]*/)?[a-z0-9]+")
_SET_BY_THE_SERVER = ("uid", "resourceVersion", "creationTimestamp", "generation", "managedFields")
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
_RESTARTED_AT = "kubectl.kubernetes.io/restartedAt"


class Refused(ValueError):
    """The API server would not take the object."""


@dataclass(frozen=True, slots=True)
class Stored:
    """An object as the API server would store it, or as it was written if it could not say."""

    fields: Fields
    live: Fields
    """Empty unless the object exists already."""
    counted_as: str = ""
    """Its resource, as in `deployments.apps`. Empty for a kind that has no namespace."""
    over_quota: str = ""
    """The refusal by a quota as it is used now, which the release itself may change."""


class DryRun:
    def __init__(self, client: KubeClient, new_namespaces: set[str], *, brings_crds: bool) -> None:
        self._brings_crds = brings_crds
        self._client = client
        self._new_namespaces = new_namespaces
        self._discovered: dict[str, asyncio.Task[list[Fields]]] = {}
        self._slots = asyncio.Semaphore(MAX_IN_FLIGHT)
        self.unjudged: dict[str, None] = {}
        """What could not be asked, in the order in which it was met."""

    def cannot_judge(self, why: str) -> None:
        self.unjudged[why] = None

    async def read(self, path: str) -> Fields:
        """Empty if there is no such object, or if we may not read it."""
        try:
            async with self._slots:
                return Fields(await self._client.get(path))
        except ApiError as error:
            if error.status == HTTPStatus.FORBIDDEN:
                self.cannot_judge(f"you may not read {path}")
            elif error.status != HTTPStatus.NOT_FOUND:
                raise
            return Fields({})

    async def items(self, prefix: str, namespace: str, plural: str) -> list[Fields]:
        scope = f"/namespaces/{quote(namespace, safe='')}" if namespace else ""
        return (await self.read(f"{prefix}{scope}/{plural}")).children("items")

    async def apply(self, manifest: Fields, namespace: str, *, anew: bool = False) -> Stored:
        """Create the object or, unless `anew`, update the one of its name. Raises ValueError."""
        kind, version = manifest.text("kind"), manifest.required_text("apiVersion")
        if not _API_VERSION.fullmatch(version):
            raise FieldError(f"{version!r} is not an apiVersion")
        prefix = f"/apis/{version}" if "/" in version else f"/api/{version}"
        group, name = version.rpartition("/")[0], manifest.child("metadata").text("name")
        if not (resource := await self._resource(prefix, kind)):
            if is_built_in(group):
                raise Refused(f"the cluster serves no {kind} in version {version}")
            kinds = [each.text("kind") for each in await self._discovered[prefix]]
            if kinds and not self._brings_crds:
                raise Refused(f"{version} has no kind {kind}{suggestion(kind, kinds)}")
            self.cannot_judge(f"the cluster serves no {kind} in version {version} yet")
            return Stored(manifest, Fields({}))
        plural, namespaced = resource.text("name"), resource.flag("namespaced")
        counted_as = f"{plural}.{group}".rstrip(".") if namespaced else ""

        def collection(where: str) -> str:
            scope = f"/namespaces/{quote(where, safe='')}" if namespaced else ""
            return f"{prefix}{scope}/{plural}"

        path = f"{collection(namespace)}/{quote(name, safe='')}"
        live = await self.read(path) if name and not anew else Fields({})
        body = _as_sent(manifest)
        try:
            try:
                async with self._slots:
                    if live:
                        reply = await self._update(path, body, live, group)
                    else:
                        reply = await self._client.dry_run("POST", collection(namespace), body)
            except ApiError as error:
                if error.status != HTTPStatus.NOT_FOUND or "namespaces " not in str(error):
                    raise
                await self._validate_elsewhere(collection("default"), body, namespace)
                reply = body
        except ApiError as error:
            if _QUOTA.search(str(error)):
                return Stored(manifest, live, counted_as, over_quota=str(error))
            self._interpret(error, kind, plural, anew=anew)
            reply = body
        return Stored(Fields(reply, kind), live, counted_as)

    def _interpret(self, error: ApiError, kind: str, plural: str, *, anew: bool) -> None:
        if error.status == HTTPStatus.CONFLICT and anew:
            return  # The name is checked last, so the rest was accepted.
        if _NOT_PERMITTED.search(str(error)):
            self.cannot_judge(
                f"you may not dry-run {plural}, so the API server's validation, defaults and "
                "admission were not applied to them"
            )
        elif error.status in _REFUSALS:
            raise Refused(f"the API server refuses it: {error}") from error
        else:
            self.cannot_judge(f"the dry run of a {kind} failed: {error}")

    async def _validate_elsewhere(self, path: str, body: Json, namespace: str) -> None:
        """A namespace that does not exist takes no dry run, but validation is the same in any."""
        if namespace not in self._new_namespaces:
            self.cannot_judge(f"there is no namespace {namespace}, and the release makes none")
        elif body["kind"] == "Pod":
            self.cannot_judge(
                f"admission cannot be tried on pods until namespace {namespace} exists"
            )
        try:
            async with self._slots:
                await self._client.dry_run("POST", path, body)
        except ApiError as error:
            other_policy = error.status == HTTPStatus.FORBIDDEN
            if _NOT_PERMITTED.search(str(error)) or not (
                other_policy or error.status == HTTPStatus.CONFLICT
            ):
                raise

    async def _update(self, path: str, body: Json, live: Fields, group: str) -> Json:
        if group != "apps":
            style = "strategic-merge" if is_built_in(group) else "merge"
            patch = _with_removals(body, _last_applied(live))
            return await self._client.dry_run("PATCH", path, patch, style)
        # A merge would keep what the new template has dropped, so the spec is replaced whole.
        whole = {key: value for key, value in body.items() if key != "metadata"}
        whole["spec"] = _with_what_apply_keeps(Fields(body).child("spec"), live.child("spec"))
        changes = {f"/{key}": value for key, value in whole.items()}
        changes |= {f"/metadata/{key}": value for key, value in body["metadata"].items()}
        steps = [{"op": "add", "path": key, "value": value} for key, value in changes.items()]
        return await self._client.dry_run("PATCH", path, steps, "json")

    async def _resource(self, prefix: str, kind: str) -> Fields | None:
        async def discover() -> list[Fields]:
            return (await self.read(prefix)).children("resources")

        if prefix not in self._discovered:
            self._discovered[prefix] = asyncio.create_task(discover())
        served = await self._discovered[prefix]
        return next(
            (r for r in served if r.text("kind") == kind and "/" not in r.text("name")), None
        )


def _as_sent(manifest: Fields) -> Json:
    """Without what a file that was exported from a cluster has besides."""
    dropped = (*_SET_BY_THE_SERVER, "namespace")
    metadata = {k: v for k, v in manifest.child("metadata").data.items() if k not in dropped}
    return {k: v for k, v in manifest.data.items() if k != "status"} | {"metadata": metadata}


def _last_applied(live: Fields) -> Json:
    try:
        text = live.child("metadata").child("annotations").text(_LAST_APPLIED)
        return _as_sent(Fields(orjson.loads(text)))
    except ValueError:
        return {}


def _with_removals(new: Json, old: Json) -> Json:
    """A patch that also deletes the fields which the last `kubectl apply` had, as the next does."""
    patch: Json = dict.fromkeys(old) | new
    for key, value in new.items():
        if isinstance(value, dict) and isinstance(old.get(key), dict):
            patch[key] = _with_removals(value, old[key])
    return patch


def _with_what_apply_keeps(spec: Fields, live: Fields) -> Json:
    """An autoscaler's count of replicas, and the mark of `kubectl rollout restart`."""
    result = dict(spec.data)
    if live.has("replicas") and not spec.has("replicas"):
        result["replicas"] = live.integer("replicas")
    if at := live.child("template").child("metadata").child("annotations").text(_RESTARTED_AT):
        metadata = spec.child("template").child("metadata")
        annotations = {_RESTARTED_AT: at, **metadata.child("annotations").data}
        marked = {"metadata": {**metadata.data, "annotations": annotations}}
        result["template"] = spec.child("template").data | marked
    return result
