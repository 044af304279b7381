"""What we read of IronCore's objects."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass

from extender.kube.fields import FieldError, Fields
from extender.kube.quantity import parse_quantity
from extender.kube.resources import Resource

_VERSION = "compute.ironcore.dev/v1alpha1"
MACHINES = Resource("Machine", _VERSION, "machines")
POOLS = Resource("MachinePool", _VERSION, "machinepools")
CLASS_PREFIX = "class/machine."
MOST_SLOTS = 2**60


@dataclass(frozen=True, slots=True)
class Taint:
    key: str
    value: str
    effect: str

    def __str__(self) -> str:
        return f"{self.key}{'=' if self.value else ''}{self.value}:{self.effect}"


@dataclass(frozen=True, slots=True)
class Toleration:
    key: str
    operator: str
    value: str
    effect: str

    def tolerates(self, taint: Taint) -> bool:
        equal = self.operator in ("", "Equal") and self.value == taint.value
        return (
            self.effect in ("", taint.effect)
            and self.key in ("", taint.key)
            and (equal or self.operator == "Exists")
        )


@dataclass(frozen=True, slots=True)
class Machine:
    key: str
    uid: str
    machine_class: str
    pool: str
    deleting: bool
    selector: tuple[tuple[str, str], ...]
    tolerations: tuple[Toleration, ...]
    created: str
    version: str
    """Empty once it has a pool, so that writes to its status go no further."""

    @property
    def waiting(self) -> bool:
        return not self.pool and not self.deleting

    @property
    def kind(self) -> tuple[object, ...]:
        """Machines with the same one suit the same pools."""
        return self.machine_class, self.selector, self.tolerations

    @property
    def age_order(self) -> tuple[str, str]:
        """Sorts the oldest first. Timestamps have whole seconds, so the name settles ties."""
        return self.created, self.key


@dataclass(frozen=True, slots=True)
class Pool:
    ready: bool
    deleting: bool
    labels: Mapping[str, str]
    taints: tuple[Taint, ...]
    slots: Mapping[str, int]
    """By class, before any machine is counted."""


def read_machine(machine: Fields) -> Machine:
    metadata, spec = machine.child("metadata"), machine.child("spec")
    pool = sys.intern(spec.child("machinePoolRef").text("name"))
    try:
        selector = tuple(sorted(spec.text_map("machinePoolSelector").items()))
        tolerations = tuple(
            Toleration(*map(each.text, ("key", "operator", "value", "effect")))
            for each in spec.children("tolerations")
        )
    except FieldError:
        if not pool:
            raise
        selector, tolerations = (), ()  # It takes up its slot all the same.
    return Machine(
        key=f"{metadata.text('namespace')}/{metadata.text('name')}",
        uid=metadata.required_text("uid"),
        machine_class=sys.intern(spec.child("machineClassRef").required_text("name")),
        pool=pool,
        deleting=metadata.has("deletionTimestamp"),
        selector=selector,
        tolerations=tolerations,
        created=metadata.text("creationTimestamp"),
        version="" if pool else metadata.text("resourceVersion"),
    )


def read_pool(pool: Fields) -> Pool:
    metadata, status = pool.child("metadata"), pool.child("status")
    conditions = {each.text("type"): each.text("status") for each in status.children("conditions")}
    return Pool(
        ready=conditions["Ready"] == "True" if "Ready" in conditions else _by_state(status),
        deleting=metadata.has("deletionTimestamp"),
        labels=metadata.text_map("labels"),
        taints=tuple(
            Taint(*map(each.text, ("key", "value", "effect")))
            for each in pool.child("spec").children("taints")
        ),
        # The agent takes bound machines off allocatable, late. We count them, so capacity wins.
        slots=_slots(status, "allocatable") | _slots(status, "capacity"),
    )


def _by_state(status: Fields) -> bool:
    """Up to v0.4.3 the pool's agent writes no conditions."""
    return status.text("state") == "Ready"


def _slots(status: Fields, field: str) -> dict[str, int]:
    slots = {}
    for key, quantity in status.child(field).data.items():
        if key.startswith(CLASS_PREFIX):
            try:
                count = parse_quantity(str(quantity))
            except ValueError as error:
                raise FieldError(f"status.{field}.{key}: {error}") from error
            slots[key.removeprefix(CLASS_PREFIX)] = min(max(count, 0), MOST_SLOTS)
    return slots
