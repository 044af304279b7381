"""Gathers settings from a YAML file, the environment and flags. Later ones win."""

import argparse
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic.alias_generators import to_camel
from pydantic.fields import FieldInfo
from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from extender.cli.errors import CommandError
from extender.engine.spelling import suggestion

Model = TypeVar("Model", bound=BaseModel)

PREFIX = "EXTENDER_"
CONFIG_VARIABLE = "EXTENDER_CONFIG"
MAX_FILE_SIZE = 2**20
MAX_DEPTH = 20
_NOT_SETTINGS = re.compile(
    # Our other commands' variables, and those that Kubernetes sets for a Service named extender*.
    r"EXTENDER_(CONFIG|SANDBOX_\w+|PROXMOX_\w+|(\w+_)?(SERVICE_(HOST|PORT\w*)|PORT(_\d+_\w+)?))"
)

_BRIEF = reprlib.Repr()
_BRIEF.maxlevel = 1


class SettingsError(CommandError):
    """One line that names the setting."""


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


def variable_of(field: str) -> str:
    return PREFIX + field.upper()


def add_flags(parser: argparse.ArgumentParser, model: type[BaseModel]) -> None:
    parser.add_argument("--config", metavar="FILE", help="a YAML file of settings")
    for name, field in model.model_fields.items():
        if not field.description:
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


def load(model: type[Model], flags: Mapping[str, Any], environ: Mapping[str, str]) -> Model:
    fields = model.model_fields
    file = flags.get("config") or environ.get(CONFIG_VARIABLE)
    sources = (
        *(_from_file(Path(file).expanduser(), fields) if file else ()),
        *_from_environment(environ, fields),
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
        first = error.errors()[0]
        cause = str(first.get("ctx", {}).get("error", first["msg"]))
        if not first["loc"]:
            raise SettingsError(cause) from error
        wrong = given[str(first["loc"][0])]
        raise SettingsError(f"{wrong.spelling} is {_BRIEF.repr(wrong.value)}: {cause}") from error


def _trimmed(value: Any) -> Any:
    return value.strip() if isinstance(value, str) else value


def _field_for(key: str, fields: Iterable[str], spell: Callable[[str], str], where: str) -> str:
    known = {spell(field): field for field in fields}
    if key in known:
        return known[key]
    raise SettingsError(f"unknown setting {key[:100]!r} in {where}{suggestion(key, known, 0.7)}")


def _from_environment(environ: Mapping[str, str], fields: Iterable[str]) -> Iterator[_Given]:
    for name, value in environ.items():
        if name.startswith(PREFIX) and not _NOT_SETTINGS.fullmatch(name):
            field = _field_for(name, fields, variable_of, "the environment")
            if value.strip():
                yield _Given(field, value, name)


def _from_file(path: Path, fields: Iterable[str]) -> Iterator[_Given]:
    for key, value in _read_yaml(path).items():
        field = _field_for(str(key), fields, to_camel, str(path))
        if value is not None:
            yield _Given(field, value, f"{key} in {path}")


def _read_yaml(path: Path) -> dict[Any, Any]:
    yaml = YAML(typ="safe")
    yaml.max_depth = MAX_DEPTH
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_SIZE + 1)
        if len(content) > MAX_FILE_SIZE:
            raise SettingsError(f"settings file {path} is larger than 1 MiB")
        documents = [each for each in yaml.load_all(content) if each is not None]
    except OSError as error:
        raise SettingsError(f"cannot read settings file {path}: {error.strerror}") from error
    except MaxDepthExceededError as error:
        raise SettingsError(
            f"settings file {path} is nested too deeply: over {MAX_DEPTH} levels"
        ) from error
    except (YAMLError, ValueError, TypeError) as error:
        raise SettingsError(f"settings file {path} is not valid YAML: {_brief(error)}") from error
    if len(documents) > 1 or not all(isinstance(each, dict) for each in documents):
        raise SettingsError(f"settings file {path} must be one mapping of `name: value` lines")
    return documents[0] if documents else {}


def _brief(error: Exception) -> str:
    if isinstance(error, MarkedYAMLError) and error.problem_mark:
        return f"line {error.problem_mark.line + 1}: {error.problem}"
    return str(error)
