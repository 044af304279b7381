"""`make reasons`: writes the manual's table of reasons from the list of rules."""

from pathlib import Path

from extender.cli.serve import options_of
from extender.cli.settings import Settings
from extender.pods.scheduling.assembly import assemble
from extender.pods.simulation.placement import FILTER_RULES

PAGE = Path(__file__).parents[1] / "docs/reasons.md"
HEAD = """# Reasons

Every rule by which a pod can be refused or parked. Its name is the `rule` label of the metrics and
the `rule` field of `extender explain -o json`. `make reasons` writes this page from the code.

"""
FILTERS = """
## kube-scheduler's own

[The commands](tasks.md) apply these first. The running extender leaves them to kube-scheduler.

"""
COLUMNS = """| Rule | A node passes if | The pod waits for | To unblock it |
|---|---|---|---|
"""


def page():
    rules = assemble(None, options_of(Settings())).pipeline.rules.values()
    return HEAD + table(rules) + FILTERS + table(FILTER_RULES)


def table(rules):
    rows = (f"| `{r.name}` | {r.requires} | {r.waits_for} | {r.remedy} |\n" for r in rules)
    return COLUMNS + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(page())
