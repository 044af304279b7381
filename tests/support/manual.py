"""The manual's pages, and the commands that they show."""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
PROMPTED = re.compile(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)


def transcripts():
    """Each command of a `console` block, with the output that is shown for it."""
    return [
        (command, shown.rstrip())
        for page in PAGES
        for language, block in FENCED.findall(page.read_text())
        if language == "console"
        for command, shown in PROMPTED.findall(textwrap.dedent(block))
    ]


def commands(page):
    """Each line of a shell block, each line after a `$` prompt, and each span of inline code."""
    text = page.read_text().replace("\\\n", "")
    found = re.findall(r"`([^`]+)`", FENCED.sub("", text))
    for language, block in FENCED.findall(text):
        found += re.findall(r"^(.+)" if language == "sh" else r"^ *\$ (.+)", block, re.MULTILINE)
    return [" ".join(each.split()) for each in found]


def anchors(page):
    """Of its headings, as GitHub makes them."""
    headings = re.findall(r"^#+ (.+)", FENCED.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}
