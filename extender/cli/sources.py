"""Gathers settings from a YAML file, the environment and flags. Later ones win."""

import argparse
import re
import reprlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic.alias_generators import to_camel
from pydantic.fields import FieldInfo

from extender.engine.messages import first_fault
from extender.engine.spelling import suggestion
from extender.errors import CommandError
from extender.yaml_files import mapping_in, read_file

# Not pydantic-settings: it forgets which source a value came from, which our errors name, and it
# ignores a misspelt variable, which here stops start-up.

Model = TypeVar("Model", bound=BaseModel)

PREFIX = "EXTENDER_"
_NOT_SETTINGS = re.compile(
    # Our other commands' variables, and those that Kubernetes sets for a Service named extender*.
    r"CONFIG|(SANDBOX|PROXMOX|IRONCORE)_\w+|(\w+_)?(SERVICE_(HOST|PORT\w*)|PORT(_\d+_\w+)?)"
)

_BRIEF = reprlib.Repr()
_BRIEF.maxlevel = 1


@dataclass(frozen=True, slots=True)
class _Given:
    field: str
    value: Any
    spelling: str
    """As the user wrote it, and where."""


def flag_of(name: str, field: FieldInfo) -> str:
    """A field that names its own flag is one to which each use of the flag adds."""
    extra = field.json_schema_extra
    return f"--{extra['flag'] if isinstance(extra, dict) else name.replace('_', '-')}"


def epilog(prefix: str = PREFIX) -> str:
    return (
        f"A setting's flag, such as --some-name, is also {prefix}SOME_NAME in the environment "
        "and someName in the file. Flags beat the environment, which beats the file."
    )


def add_flags(
    parser: argparse.ArgumentParser, model: type[BaseModel], without: Container[str] = ()
) -> None:
    parser.add_argument("--config", metavar="FILE", help="a YAML file of settings")
    for name, field in model.model_fields.items():
        if not field.description or name in without:
            continue
        default = f" (default: {field.default})" if field.default else ""
        form: dict[str, Any] = {}
        if field.json_schema_extra:
            form = {"action": "append"}
        elif field.annotation is bool:
            form = {"nargs": "?", "const": "true"}
        help_text = field.description + default
        parser.add_argument(
            flag_of(name, field), dest=name, metavar=field.title, help=help_text, **form
        )


def load(
    model: type[Model],
    flags: Mapping[str, Any],
    environ: Mapping[str, str],
    file: tuple[str, bytes | str] = ("", ""),
    prefix: str = PREFIX,
) -> Model:
    """`file` is the name and content of the settings to use if no file is named."""
    fields = model.model_fields
    if path := flags.get("config") or environ.get(f"{prefix}CONFIG"):
        file = path, read_file(path, f"settings file {path}")
    sources = (
        *_from_file(*file, fields),
        *_from_environment(environ, fields, prefix),
        *(
            _Given(name, flags[name], flag_of(name, fields[name]))
            for name in fields
            if flags.get(name) is not None
        ),
    )
    given = {each.field: each for each in sources}
    try:
        return model.model_validate({name: _trimmed(each.value) for name, each in given.items()})
    except ValidationError as error:
        location, cause = first_fault(error)
        if not location:
            raise CommandError(str(cause)) from error
        wrong = given[str(location[0])]
        shown = "wrong" if not fields[wrong.field].repr else _BRIEF.repr(wrong.value)
        if len(inner := location[1:]) > 1 and isinstance(inner[0], int):
            cause = f"{inner[1]} of entry {inner[0] + 1}: {cause}"
        raise CommandError(f"{wrong.spelling} is {shown}: {cause}") from error


def _trimmed(value: Any) -> Any:
    return value.strip() if isinstance(value, str) else value


def _field_for(key: str, fields: Iterable[str], spell: Callable[[str], str], where: str) -> str:
    known = {spell(field): field for field in fields}
    if key in known:
        return known[key]
    raise CommandError(f"unknown setting {key[:100]!r} in {where}{suggestion(key, known, 0.7)}")


def _from_environment(
    environ: Mapping[str, str], fields: Iterable[str], prefix: str
) -> Iterator[_Given]:
    for name, value in environ.items():
        if name.startswith(prefix) and not _NOT_SETTINGS.fullmatch(name, len(prefix)):
            field = _field_for(name, fields, lambda each: prefix + each.upper(), "the environment")
            if value.strip():
                yield _Given(field, value, name)


def _from_file(name: str, content: bytes | str, fields: Iterable[str]) -> Iterator[_Given]:
    for key, value in mapping_in(content, f"settings file {name}").items():
        field = _field_for(str(key), fields, to_camel, name)
        if value is not None:
            yield _Given(field, value, f"{key} in {name}")
