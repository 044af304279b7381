"""Writes the records from which the extender reserves room, and from which a command resumes."""

from collections.abc import Collection, Iterable
from functools import partial

import msgspec
import orjson

from extender.kube.fields import Fields, Json
from extender.kube.resources import NODES, PERSISTENT_VOLUMES
from extender.moves.api import Api, annotation
from extender.moves.hwameistor import EVICTOR_LABEL, EVICTOR_OFF
from extender.pods.volumes.move_records import BEFORE_DRAIN, MOVES, Step, read_steps


async def recorded(api: Api, command: str, nodes: Collection[str] | None) -> list[Step]:
    """A step counts as started if any of its volumes says so."""
    volumes = await api.list(PERSISTENT_VOLUMES)
    steps = [step for each in volumes for step in read_steps(annotation(each, MOVES))]
    own = (s for s in steps if s.command == command and (nodes is None or s.source in nodes))
    return list({s.identity: s for s in sorted(own, key=lambda s: s.started)}.values())


async def record(api: Api, step: Step) -> None:
    for each in step.volumes:
        await api.update(PERSISTENT_VOLUMES, each.volume, partial(_replaced, step, [step]))


async def erase(api: Api, step: Step) -> None:
    for each in step.volumes:
        await api.update(PERSISTENT_VOLUMES, each.volume, partial(_replaced, step, []))


def _replaced(step: Step, by: Iterable[Step], volume: Fields) -> Json | None:
    before = read_steps(annotation(volume, MOVES))
    after = (*(each for each in before if each.identity != step.identity), *by)
    text = msgspec.json.encode(after).decode() if after else None
    return None if after == before else {"metadata": {"annotations": {MOVES: text}}}


async def cordon(api: Api, name: str) -> None:
    """HwameiStor's evictor is turned off in the same write, so that it never sees a bare cordon."""

    def change(node: Fields) -> Json:
        label = node.child("metadata").child("labels").text(EVICTOR_LABEL) or None
        now = {"cordoned": node.child("spec").flag("unschedulable"), "evictorLabel": label}
        earlier = _before_drain(node)
        if earlier and label == EVICTOR_OFF:  # An earlier run's label is still there.
            now = earlier if now["cordoned"] else earlier | {"cordoned": False}
        metadata = {
            "labels": {EVICTOR_LABEL: EVICTOR_OFF},
            "annotations": {BEFORE_DRAIN: orjson.dumps(now).decode()},
        }
        return {"metadata": metadata, "spec": {"unschedulable": True}}

    await api.update(NODES, name, change)


async def restore_node(api: Api, name: str) -> bool:
    """Returns whether that lifted a cordon."""
    earlier = _before_drain(await api.get(NODES, name))

    def change(node: Fields) -> Json | None:
        if not (before := _before_drain(node)):
            return None
        metadata: Json = {"annotations": {BEFORE_DRAIN: None}}
        if before.get("cordoned"):  # Without its label, the evictor would act on that cordon.
            return {"metadata": metadata}
        metadata["labels"] = {EVICTOR_LABEL: before.get("evictorLabel")}
        return {"metadata": metadata, "spec": {"unschedulable": None}}

    await api.update(NODES, name, change)
    return bool(earlier) and not earlier.get("cordoned")


def _before_drain(node: Fields) -> Json:
    try:
        return Fields(orjson.loads(annotation(node, BEFORE_DRAIN))).data
    except ValueError:
        return {}
