"""Parts of messages for people."""

from collections.abc import Sequence

from pydantic import ValidationError


def some_of(names: Sequence[str], most: int = 6) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def first_fault(error: ValidationError) -> tuple[tuple[int | str, ...], Exception | str]:
    """Where it is, and what a validator of ours raised there or else pydantic's own words."""
    first = error.errors(include_url=False, include_input=False)[0]
    return first["loc"], first.get("ctx", {}).get("error", first["msg"])
