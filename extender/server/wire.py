"""kube-scheduler's request bodies."""

import contextlib
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Annotated, Any, Self, TypeVar

import msgspec
import orjson
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    model_validator,
    with_config,
)
from typing_extensions import TypedDict

from extender.engine.messages import first_fault
from extender.engine.nodes import MOST_NODES
from extender.kube.faults import describe
from extender.kube.fields import FieldError, Fields, Json
from extender.kube.outline import Malformed
from extender.pods.cluster.pod import Pod, read_pod, unreadable_pod
from extender.server.bodies import Decoder, WholeNode

Name = Annotated[str, Field(min_length=1)]
SMALL_BODY = 2**20
"""Up to this size, a body is decoded in one go."""
_BEFORE_POD, _BEFORE_NAMES = b'{"Pod":', b',"Nodes":null,"NodeNames":'
_NAMES = msgspec.json.Decoder(list[str])


class BadRequest(Exception):
    """The body is not a request."""


@cache
def _keys_by_lower_case(model: type[BaseModel]) -> dict[str, str]:
    keys = (field.alias or name for name, field in model.model_fields.items())
    return {key.lower(): key for key in keys}


class _Envelope(BaseModel):
    """Fields have Go's names, and match in any letter case as they do in Go."""

    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _canonical_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError("must be an object")
        known = _keys_by_lower_case(cls)
        return {known.get(key.lower()): value for key, value in data.items() if value is not None}


def _pod(data: Any) -> Pod:
    pod = Fields(data, "Pod")
    try:
        return read_pod(pod)
    except FieldError:  # kube-scheduler cannot send that, so it is a bad request.
        raise
    except Exception as error:
        return unreadable_pod(pod.child("metadata"), f"it cannot be read: {describe(error)}")


class _PodRequest(_Envelope):
    pod: Annotated[Pod, PlainValidator(_pod)] = Field(alias="Pod")


class NodeList(_Envelope):
    items: list[Any] = []
    """WholeNodes."""


def _within_limit(value: Any) -> Any:
    if type(value) is list and len(value) > MOST_NODES:
        raise ValueError(f"there are over {MOST_NODES:,}")
    return value


Names = Annotated[list[str], Field(fail_fast=True), BeforeValidator(_within_limit)]


class NodesRequest(_PodRequest):
    """filter and prioritize."""

    node_names: Names | None = Field(None, alias="NodeNames")
    nodes: NodeList | None = Field(None, alias="Nodes")

    @cached_property
    def names(self) -> Sequence[str]:
        if self.node_names is not None:
            return self.node_names
        if self.nodes is None:
            raise ValueError("NodeNames or Nodes is required")
        return [node.name for node in self.nodes.items]

    @model_validator(mode="after")
    def _has_names(self) -> Self:
        self.names  # noqa: B018 - reading it checks it
        return self


def _any_case(data: Any, path: str) -> Fields:
    return Fields({key.lower(): value for key, value in Fields(data, path).data.items()}, path)


def _meta_victims(data: Any, path: str, whole: bool) -> Json:
    victims = _any_case(data, path)
    pods = (
        pod.child("metadata") if whole else _any_case(pod.data, f"{path}.pods[{at}]")
        for at, pod in enumerate(victims.children("pods"))
    )
    return {
        "Pods": [{"UID": pod.required_text("uid")} for pod in pods],
        "NumPDBViolations": victims.integer("numpdbviolations"),
    }


_EXACT = ConfigDict(strict=True, extra="forbid")


@with_config(_EXACT)
class _Victim(TypedDict):
    UID: Name


@with_config(_EXACT)
class _Victims(TypedDict):
    Pods: list[_Victim]
    NumPDBViolations: int


_AS_IN_THE_REPLY = TypeAdapter(dict[str, _Victims])


class PreemptRequest(_PodRequest):
    meta_victims: dict[str, Any] | None = Field(None, alias="NodeNameToMetaVictims")
    whole_victims: dict[str, Any] | None = Field(None, alias="NodeNameToVictims")

    @cached_property
    def victims(self) -> dict[str, Json]:
        """By node, in the form of the reply."""
        if self.meta_victims is None and self.whole_victims is None:
            raise ValueError("NodeNameToMetaVictims or NodeNameToVictims is required")
        if len(self.meta_victims or ()) > MOST_NODES:
            raise ValueError(f"NodeNameToMetaVictims has over {MOST_NODES:,} nodes")
        if self.meta_victims:
            with contextlib.suppress(ValidationError):  # Any other form is read field by field.
                _AS_IN_THE_REPLY.validate_python(self.meta_victims)
                return self.meta_victims
        whole = not self.meta_victims
        field = "NodeNameToVictims" if whole else "NodeNameToMetaVictims"
        given = self.meta_victims or self.whole_victims or {}
        return {node: _meta_victims(each, f"{field}.{node}", whole) for node, each in given.items()}

    @model_validator(mode="after")
    def _has_victims(self) -> Self:
        self.victims  # noqa: B018 - reading it checks it
        return self


class BindRequest(_Envelope):
    name: Name = Field(alias="PodName")
    namespace: Name = Field(alias="PodNamespace")
    uid: Name = Field(alias="PodUID")
    node: Name = Field(alias="Node")


class ExtenderArgs(msgspec.Struct, frozen=True):
    """What filter and prioritize are asked."""

    pod: Pod
    names: Sequence[str]
    whole_nodes: list[WholeNode] | None = None


Request = TypeVar("Request", bound=_Envelope)


def _in_one_go(body: bytes) -> Json | None:
    """None if it has whole nodes or anything that orjson refuses."""
    with contextlib.suppress(orjson.JSONDecodeError):
        data = orjson.loads(body)
        if type(data) is dict and not any(v and k.lower() == "nodes" for k, v in data.items()):
            return data
    return None


def decode(body: bytes | bytearray, model: type[Request]) -> Request:
    """Raises BadRequest and TooLarge."""
    if not body or body.isspace():
        raise BadRequest("the body is empty")
    data: Any = _in_one_go(bytes(body)) if len(body) <= SMALL_BODY else None
    try:
        if data is None:
            data = Decoder().request(body, deepest=5 if model is PreemptRequest else 4)
    except Malformed as error:
        raise BadRequest(f"the body is not valid JSON, or is nested too deeply: {error}") from error
    except FieldError as error:
        raise BadRequest(str(error)) from error
    try:
        return model.model_validate(data)
    except ValidationError as error:
        path, cause = first_fault(error)
        where = ".".join(map(str, path)) or "the body"
        if isinstance(cause, FieldError) and len(path) <= 1:  # It has its whole path.
            raise BadRequest(str(cause)) from error
        raise BadRequest(f"{where}: {cause}") from error


def decode_offer(body: bytes | bytearray) -> ExtenderArgs:
    """Raises BadRequest and TooLarge."""
    if len(body) <= SMALL_BODY and (offer := _usual_offer(bytes(body))):
        return offer
    call = decode(body, NodesRequest)
    whole = call.nodes.items if call.nodes and call.node_names is None else None
    return ExtenderArgs(call.pod, call.names, whole)


def _usual_offer(body: bytes) -> ExtenderArgs | None:
    """kube-scheduler's own form needs no model. On any doubt the model decides, and says why."""
    head, _, tail = body.partition(_BEFORE_NAMES)
    if head.startswith(_BEFORE_POD) and tail.endswith(b"]}"):
        with contextlib.suppress(ValueError, msgspec.DecodeError):
            pod = _pod(orjson.loads(head[len(_BEFORE_POD) :]))
            if len(names := _NAMES.decode(tail[:-1])) <= MOST_NODES:
                return ExtenderArgs(pod, names)
    return None
