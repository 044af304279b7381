"""Each alert links to a heading of the manual."""

import re
from pathlib import Path

import pytest

from tests.support.alerts import RULES

ROOT = Path(__file__).parents[1]


def anchors(page):
    """As GitHub makes them."""
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text())
    headings = re.findall(r"(?m)^#+ (.+)", prose)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("alert", RULES)
def test_an_alert_s_runbook_exists(alert):
    page, anchor = RULES[alert]["annotations"]["runbook_url"].split("#")
    assert anchor in anchors(ROOT / page)
