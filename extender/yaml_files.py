"""Reads the YAML and JSON files that people give us."""

import sys
from pathlib import Path
from typing import Any

from yaml import MarkedYAMLError

from extender.errors import CommandError
from extender.yaml12 import LimitError, Loader

MAX_DEPTH = 64


def read_file(path: str, what: str, mebibytes: int = 1) -> bytes:
    """`-` is standard input."""
    limit = mebibytes * 2**20
    try:
        with sys.stdin.buffer if path == "-" else Path(path).expanduser().open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise CommandError(f"cannot read {what}: {error.strerror}") from error
    if len(content) > limit:
        raise CommandError(f"{what} is larger than {mebibytes} MiB")
    return content


def documents_in(content: bytes | str, what: str) -> list[Any]:
    """Leaves out the empty ones."""
    try:
        return [each for each in Loader(content, MAX_DEPTH).documents() if each is not None]
    except LimitError as error:
        raise CommandError(f"{what} {error}") from error
    except Exception as error:  # An explicit tag on the wrong text fails in many ways.
        cause = str(error) or type(error).__name__
        if isinstance(error, MarkedYAMLError) and error.problem_mark:
            cause = f"line {error.problem_mark.line + 1}: {error.problem}"
        raise CommandError(f"{what} is not valid YAML: {cause}") from error


def mapping_in(content: bytes | str, what: str) -> dict[Any, Any]:
    documents = documents_in(content, what)
    if len(documents) > 1 or not all(isinstance(each, dict) for each in documents):
        raise CommandError(f"{what} must be one mapping of `name: value` lines")
    return documents[0] if documents else {}
