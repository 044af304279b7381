"""Takes a regular expression apart, as far as matching digits needs."""

import math
import re
from collections import deque
from dataclasses import dataclass

DIGITS = "0123456789"

_TOKEN = re.compile(
    r"(?P<open>\((?:\?(?:P?<\w+>|[-imsux]*:))?(?!\?))|(?P<flags>\(\?[-imsux]+\))"
    r"|(?P<close>\))|(?P<bar>\|)|(?P<anchor>[$^]|\\[AzbB])"
    r"|(?P<repeat>[*+?]|\{(?P<fewest>\d+)(?P<comma>,(?P<most>\d*))?\})\??"
    r"|(?P<single>\[\^?\]?(?:\[:digit:\]|\\.|[^][\\])*\]"
    r"|\\(?:x\w{2}|u\w{4}|U\w{8}|.)|[^[({\\])",
    re.DOTALL,
)
_FREE_SPACING = re.compile(r"\(\?[imsu]*x")
_SPACING = re.compile(r"(?:\s|#.*)*")
_REPEATS = {"*": (0, math.inf), "+": (1, math.inf), "?": (0, 1)}


@dataclass(frozen=True, slots=True)
class Single:
    digits: str
    """Those among the characters that it matches."""


@dataclass(frozen=True, slots=True)
class Anchor:
    spelling: str


@dataclass(frozen=True, slots=True)
class Repeat:
    part: "Part"
    fewest: int
    most: float


@dataclass(frozen=True, slots=True)
class Group:
    branches: list[list["Part"]]


Part = Single | Anchor | Repeat | Group


def parse(pattern: str) -> Group:
    """For a pattern that is known to be valid. Raises ValueError on syntax that is not covered."""
    tokens: deque[re.Match[str]] = deque()
    at, spaced = 0, False
    while at < len(pattern):
        if not (token := _TOKEN.match(pattern, at)):
            raise _unsupported(pattern[at : at + 20])
        tokens.append(token)
        spaced = spaced or bool(_FREE_SPACING.match(token[0]))
        spacing = _SPACING.match(pattern, token.end()) if spaced else None
        at = (spacing or token).end()
    return _group(tokens)


def _group(tokens: deque[re.Match[str]]) -> Group:
    group = Group([[]])
    while tokens and not (token := tokens.popleft())["close"]:
        parts = group.branches[-1]
        if token["open"]:
            parts.append(_group(tokens))
        elif token["bar"]:
            group.branches.append([])
        elif token["anchor"]:
            parts.append(Anchor(token[0]))
        elif token["single"]:
            parts.append(_single(token[0]))
        elif token["repeat"]:
            if not parts:
                raise _unsupported(token[0])
            parts.append(Repeat(parts.pop(), *_bounds(token)))
    return group


def _bounds(token: re.Match[str]) -> tuple[int, float]:
    if not token["fewest"]:
        return _REPEATS[token["repeat"]]
    fewest = int(token["fewest"])
    return fewest, float(token["most"] or math.inf) if token["comma"] else fewest


def _single(spelling: str) -> Single:
    # Python would misread RE2's operations on sets.
    if re.search("&&|--|~~", spelling):
        raise _unsupported(spelling)
    try:
        matches = re.compile(spelling.replace("[:digit:]", "0-9").replace("||", "|")).fullmatch
    except re.error as error:
        raise _unsupported(spelling) from error
    return Single("".join(filter(matches, DIGITS)))


def _unsupported(syntax: str) -> ValueError:
    return ValueError(f"uses syntax that is not supported for vmids: {syntax}")
