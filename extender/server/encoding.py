"""Our JSON, in which a record's fields are in camel case."""

import dataclasses
from http import HTTPStatus
from typing import Any

import orjson
from aiohttp import web
from pydantic.alias_generators import to_camel


def _camel_case(record: Any) -> dict[str, Any]:
    return {to_camel(f.name): getattr(record, f.name) for f in dataclasses.fields(record)}


def encode(value: Any, options: int = 0) -> bytes:
    return orjson.dumps(value, _camel_case, options | orjson.OPT_PASSTHROUGH_DATACLASS)


def reply(body: Any, status: int = HTTPStatus.OK, **headers: str) -> web.Response:
    return web.json_response(body=encode(body), status=status, headers=headers)
