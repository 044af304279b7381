from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PolicyRule(_message.Message):
    __slots__ = ("name", "request", "limit")
    NAME_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    name: str
    request: str
    limit: str
    def __init__(self, name: _Optional[str] = ..., request: _Optional[str] = ..., limit: _Optional[str] = ...) -> None: ...

class Target(_message.Message):
    __slots__ = ("cluster", "namespace", "apiVersion", "kind", "name")
    CLUSTER_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    APIVERSION_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    cluster: str
    namespace: str
    apiVersion: str
    kind: str
    name: str
    def __init__(self, cluster: _Optional[str] = ..., namespace: _Optional[str] = ..., apiVersion: _Optional[str] = ..., kind: _Optional[str] = ..., name: _Optional[str] = ...) -> None: ...

class EndpointCostRequest(_message.Message):
    __slots__ = ("source", "rule", "peerNodes", "eligibleNodes")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    RULE_FIELD_NUMBER: _ClassVar[int]
    PEERNODES_FIELD_NUMBER: _ClassVar[int]
    ELIGIBLENODES_FIELD_NUMBER: _ClassVar[int]
    source: Target
    rule: PolicyRule
    peerNodes: _containers.RepeatedScalarFieldContainer[str]
    eligibleNodes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, source: _Optional[_Union[Target, _Mapping]] = ..., rule: _Optional[_Union[PolicyRule, _Mapping]] = ..., peerNodes: _Optional[_Iterable[str]] = ..., eligibleNodes: _Optional[_Iterable[str]] = ...) -> None: ...

class EndpointCostResponse(_message.Message):
    __slots__ = ("nodeAndCost",)
    NODEANDCOST_FIELD_NUMBER: _ClassVar[int]
    nodeAndCost: _containers.RepeatedCompositeFieldContainer[NodeCost]
    def __init__(self, nodeAndCost: _Optional[_Iterable[_Union[NodeCost, _Mapping]]] = ...) -> None: ...

class NodeCost(_message.Message):
    __slots__ = ("node", "cost")
    NODE_FIELD_NUMBER: _ClassVar[int]
    COST_FIELD_NUMBER: _ClassVar[int]
    node: str
    cost: int
    def __init__(self, node: _Optional[str] = ..., cost: _Optional[int] = ...) -> None: ...

class EvaluateRequest(_message.Message):
    __slots__ = ("targets", "rule")
    class TargetsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Target
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Target, _Mapping]] = ...) -> None: ...
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    RULE_FIELD_NUMBER: _ClassVar[int]
    targets: _containers.MessageMap[str, Target]
    rule: PolicyRule
    def __init__(self, targets: _Optional[_Mapping[str, Target]] = ..., rule: _Optional[_Union[PolicyRule, _Mapping]] = ...) -> None: ...

class EvaluateResponse(_message.Message):
    __slots__ = ("compliance", "reason")
    class ComplianceState(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        Pending: _ClassVar[EvaluateResponse.ComplianceState]
        Compliant: _ClassVar[EvaluateResponse.ComplianceState]
        Limit: _ClassVar[EvaluateResponse.ComplianceState]
        Violation: _ClassVar[EvaluateResponse.ComplianceState]
        Error: _ClassVar[EvaluateResponse.ComplianceState]
    Pending: EvaluateResponse.ComplianceState
    Compliant: EvaluateResponse.ComplianceState
    Limit: EvaluateResponse.ComplianceState
    Violation: EvaluateResponse.ComplianceState
    Error: EvaluateResponse.ComplianceState
    COMPLIANCE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    compliance: EvaluateResponse.ComplianceState
    reason: str
    def __init__(self, compliance: _Optional[_Union[EvaluateResponse.ComplianceState, str]] = ..., reason: _Optional[str] = ...) -> None: ...
