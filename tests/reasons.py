"""`make reasons`: writes the manual's list of rules from the code."""

from pathlib import Path

from extender.cli.serve import options_of
from extender.cli.settings import Settings
from extender.pods.scheduling.assembly import assemble
from extender.pods.simulation.placement import FILTER_RULES

PAGE = Path(__file__).parents[1] / "docs/reasons.md"
HEAD = """# Rules

What must hold for a pod to get a node. The names appear as `rule` in metrics and JSON. `pending`
and `explain` print the remedy for a rule that fails. `make reasons` writes this page from the code.

"""
FILTERS = """
## kube-scheduler's own

The commands apply these too. The running extender leaves them to kube-scheduler.

"""


def page():
    rules = assemble(None, options_of(Settings())).pipeline.rules.values()
    return HEAD + listed(rules) + FILTERS + listed(FILTER_RULES)


def listed(rules):
    in_order = sorted(rules, key=lambda rule: rule.name)
    return "".join(f"- `{rule.name}`: {rule.requires}.\n" for rule in in_order)


if __name__ == "__main__":
    PAGE.write_text(page())
