"""The settings of an installation, which may be of a newer release than this command."""

import argparse
from collections.abc import Mapping
from typing import Any

import orjson

from extender.advice.doctor.releases import may_know_more
from extender.advice.installations import Installation
from extender.cli import sources
from extender.cli.settings import Settings
from extender.errors import CommandError
from extender.yaml_files import mapping_in

_Given = tuple[str, str, Any]
"""Where a setting was given, its name there, and its value."""


def installed_settings(
    installation: Installation, flags: Mapping[str, Any], environ: Mapping[str, str]
) -> tuple[Settings, list[str]]:
    """Its settings with these flags and variables over them, and the error of each one left out.

    One with an unknown name is left out. So is one with a value that we would refuse, if the
    installation may know better. Raises CommandError.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    sources.add_flags(parser, Settings)
    try:
        theirs, unknown = parser.parse_known_args(installation.flags)
    except argparse.ArgumentError as error:
        raise CommandError(f"Deployment {installation.key}: {error}") from error
    unknown = [each.partition("=")[0] for each in unknown if each.startswith("-")] or unknown
    skipped = [f"Deployment {installation.key} has the unknown flag {each}" for each in unknown]
    file = installation.settings
    in_file = mapping_in(file.content, f"settings file {file.name}")
    given: list[_Given] = [("file", str(key), value) for key, value in in_file.items()]
    for where, values in (("environment", installation.environment), ("flags", vars(theirs))):
        literal = (pair for pair in values.items() if "$(" not in str(pair[1]))
        given += ((where, key, value) for key, value in literal if value is not None)
    given = [each for each in given if each[:2] != ("flags", "config")]

    try:
        _load(given, file.name, {}, {})
    except CommandError:
        given, errors = _understood(given, file.name)
        for fault in errors:
            if not (fault.startswith("unknown setting") or may_know_more(installation)):
                raise CommandError(fault) from None
        skipped += errors
    return _load(given, file.name, flags, environ), skipped


def _understood(given: list[_Given], file: str) -> tuple[list[_Given], list[str]]:
    """The settings that load, and the errors of the rest. Some are valid only in pairs."""
    kept: list[_Given] = []
    errors = {}
    for at, each in enumerate(given):
        if error := _error_in([*kept, each], file):
            errors[at] = error
        else:
            kept.append(each)
    for at in list(errors):
        for partner in [other for other in errors if other >= at] if at in errors else ():
            pair = [given[index] for index in sorted({at, partner})]
            if not _error_in([*kept, *pair], file):
                kept += pair
                errors = {key: why for key, why in errors.items() if key not in (at, partner)}
                break
    return kept, list(errors.values())


def _error_in(given: list[_Given], file: str) -> str:
    try:
        _load(given, file, {}, {})
    except CommandError as error:
        return str(error)
    return ""


def _load(
    given: list[_Given], file: str, flags: Mapping[str, Any], environ: Mapping[str, str]
) -> Settings:
    def those(source: str) -> dict[str, Any]:
        return {key: value for where, key, value in given if where == source}

    ours = {name: value for name, value in flags.items() if value is not None}
    content = orjson.dumps(those("file"), default=str, option=orjson.OPT_NON_STR_KEYS)
    return sources.load(
        Settings, those("flags") | ours, {**those("environment"), **environ}, (file, content)
    )
