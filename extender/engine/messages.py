"""Parts of messages for people."""

from collections.abc import Sequence

from pydantic import ValidationError


def some_of(names: Sequence[str], most: int = 6) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def clipped(text: str, most: int) -> str:
    """Keeps both ends, since a reason begins with its subject and ends with its cause."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"


def first_fault(error: ValidationError) -> tuple[tuple[int | str, ...], Exception | str]:
    """Where it is, and what a validator of ours raised there or else pydantic's own words."""
    first = error.errors(include_url=False, include_input=False)[0]
    return first["loc"], first.get("ctx", {}).get("error", first["msg"])
