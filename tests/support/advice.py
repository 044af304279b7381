"""Runs the commands that answer people on a World's objects."""

import contextlib
import io
import re
from dataclasses import dataclass
from importlib import import_module

import orjson

from extender.advice.inspection import Inspection, Progress
from extender.cli.main import build_parser


@dataclass
class Answer:
    text: str
    status: int

    @property
    def json(self):
        return orjson.loads(self.text)


def inspection_of(world, namespace="default"):
    """Of a fresh copy, as each command makes one."""
    service = world.assemble()

    async def fill_once(without=()):
        for raw in world.client.objects.values():
            store = service.context.cache.stores.get(raw.get("kind"))
            if store and raw["kind"] not in without:
                store.put(raw)

    async def list_page(path, _query, _timeout, take):
        """It heeds the namespace, and no selector."""
        for at, raw in list(world.client.objects.items()):
            if path in (
                collection := at.rpartition("/")[0],
                re.sub("/namespaces/[^/]+", "", collection),
            ):
                await take(raw)
        return {"metadata": {}}

    world.client.list_page = list_page
    service.context.cache.fill_once = fill_once
    return Inspection(world.client, namespace, service, Progress())


async def ask(world, *words):
    arguments = build_parser().parse_args(list(map(str, words)))
    inspection = inspection_of(world, arguments.namespace or "default")
    show = await import_module(arguments.module).run(arguments, inspection)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            show()
        except SystemExit as stop:
            return Answer(printed.getvalue(), stop.code)
    return Answer(printed.getvalue(), 0)


async def by_pod(world, *words):
    pods = (await ask(world, *words, "-o", "json")).json["pods"]
    return {each["pod"].removeprefix("default/"): each for each in pods}
