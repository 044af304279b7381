"""Lists the vmids that match a regular expression, without trying a billion of them.

The expression is rewritten so that whatever matches a digit also matches `_`. Then it matches
`12___` exactly if it matches some five-digit id that starts with 12, and ids can be built digit by
digit without a dead end.
"""

import re
import string
from collections.abc import Callable, Iterator
from functools import lru_cache

from pydantic_core import SchemaError, SchemaValidator, core_schema

FIRST_ID, LAST_ID = 100, 999_999_999

_ANY_DIGIT = "_"
_GROUPS_AND_REPEATS = r"\(\?(?:P?<[^>]*>|[-\w]*[:)])|\{[\d,\s]*\}|[()|*+?]"
_ANCHORS_AND_SPACING = r"[$^\s#]|\\[AzbB]"
_CHARACTER_CLASS = r"\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^][\\])*\]"
_ESCAPE = r"\\(?:[xuUpP]\{[^}]*\}|x\w{2}|u\w{4}|U\w{8}|[pP]\w|[^<>])"
_FREE_SPACING = re.compile(r"\(\?[a-zA-Z]*x")


@lru_cache(maxsize=8)
def matcher(pattern: str) -> Callable[[str], bool]:
    """Unanchored. pydantic's engine, like RE2, takes linear time whatever the pattern."""
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python
    except SchemaError as error:
        cause = str(error).splitlines()[-1].rpartition("rror: ")[2]
        raise ValueError(f"is not a usable regular expression: {cause}") from error


class IdPattern:
    def __init__(self, pattern: str) -> None:
        """Raises ValueError if no vmid matches, or if its syntax is not supported."""
        comment = "#[^\n]*|" if _FREE_SPACING.search(pattern) else ""
        token = (
            f"(?s)(?P<keep>{comment}{_GROUPS_AND_REPEATS}|{_ANCHORS_AND_SPACING})"
            rf"|(?P<character>{_CHARACTER_CLASS}|{_ESCAPE}|[^[{{\\])|.+"
        )
        self._matches = matcher(re.sub(token, _rewritten, pattern))
        if not any(self.ids_from(FIRST_ID)):
            raise ValueError(f"matches no vmid from {FIRST_ID} to {LAST_ID}")

    def ids_from(self, lowest: int) -> Iterator[int]:
        """In rising order."""
        for length in range(len(str(FIRST_ID)), len(str(LAST_ID)) + 1):
            for first in "123456789":
                yield from self._starting_with(first, length, lowest)

    def _starting_with(self, start: str, length: int, lowest: int) -> Iterator[int]:
        if int(start.ljust(length, "9")) < lowest:
            return
        if not self._matches(start.ljust(length, _ANY_DIGIT)):
            return
        if len(start) == length:
            yield int(start)
            return
        for digit in string.digits:
            yield from self._starting_with(start + digit, length, lowest)


def _rewritten(token: re.Match[str]) -> str:
    if token["keep"]:
        return token[0]
    if not token["character"]:
        raise ValueError(f"uses syntax that is not supported for vmids: {token[0][:20]}")
    digits = "".join(filter(matcher(token[0]), string.digits))
    return f"[{digits}{_ANY_DIGIT}]" if digits else "[a]"  # No vmid has a letter.
