"""Tables for people and JSON for programs."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import orjson
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from extender.server.encoding import encode

WIDTH_OFF_TERMINAL = 160
_GAP = "   "


def console() -> Console:
    width = None if sys.stdout.isatty() else WIDTH_OFF_TERMINAL
    return Console(markup=False, highlight=False, emoji=False, width=width)


def text(words: str, style: str = "") -> Text:
    """Names and messages come from the cluster, so they must not steer the terminal."""
    if words.isprintable():
        return Text(words, style)
    safe = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in words)
    return Text(safe, style)


def say(words: str, style: str = "") -> None:
    """Unwrapped, so that a command can be copied."""
    console().print(text(words, style), soft_wrap=True)


def ended(words: str) -> str:
    """With a full stop, unless they end in a question such as `did you mean …?`."""
    return words if words.endswith("?") else f"{words}."


def table(*headings: str) -> Table:
    columns = (Column(heading, overflow="fold") for heading in headings)
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def print_long_table(headings: Sequence[str], rows: Sequence[Sequence[Text | str]]) -> None:
    """As `table` looks, but never folded. Rich's layout takes a millisecond for each row."""
    out = console()
    lines = [[Text(each, "bold") for each in headings]]
    lines += ([text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    widths = [max(cell.cell_len for cell in column) for column in zip(*lines, strict=True)]
    lines.insert(1, [Text("─" * (sum(widths) + len(_GAP) * (len(widths) - 1)))])
    for line in lines:
        gaps = [
            " " * (w - cell.cell_len) + _GAP for cell, w in zip(line[:-1], widths, strict=False)
        ]
        parts = [part for pair in zip(line, [*gaps, ""], strict=True) for part in pair]
        if out.is_terminal:
            out.print(Text.assemble(*parts), soft_wrap=True)
        else:
            print("".join(map(str, parts)).rstrip())


def print_json(value: Any) -> None:
    print(encode(value, orjson.OPT_INDENT_2).decode())


def answer(
    form: str, fields: dict[str, Any], show: Callable[[], None], status: int = 0
) -> Callable[[], None]:
    """What prints `fields` as JSON, or else calls `show` and adds their notes; then exits."""

    def print_it() -> None:
        if form == "json":
            print_json(fields)
        else:
            show()
            say("\n" + "\n".join(fields["notes"]), "dim")
        if status:
            raise SystemExit(status)

    return print_it
