"""A decision, spelt out for people."""

from collections.abc import Mapping
from dataclasses import dataclass

from extender.engine.decision import Decision
from extender.engine.nodes import Candidates, NodeIndex

Advice = Mapping[str, tuple[str, str]]
"""By rule: what the workload waits for, and what someone can do about it."""


@dataclass(frozen=True, slots=True)
class NodeResult:
    name: str
    figures: str = ""
    score: int | None = None


@dataclass(frozen=True, slots=True)
class Verdict:
    passes: bool
    nodes: list[NodeResult]
    rule: str = ""
    reason: str = ""
    waits_for: str = ""
    remedy: str = ""


def verdicts_of(
    decision: Decision, candidates: Candidates, index: NodeIndex, advice: Advice
) -> list[Verdict]:
    """The nodes that pass, best first, and then the others by reason."""
    verdicts = []
    if passed := candidates.among(decision.passed):
        positions = index.positions(passed)
        scores = decision.scores(positions).tolist()
        shown = [
            each
            for result in decision.results
            for each in (*(c.figures for c in result.filters), result.remark)
            if each
        ]
        nodes = [
            NodeResult(name, "; ".join(filter(None, (each(at) for each in shown))), score)
            for name, at, score in zip(passed, positions.tolist(), scores, strict=True)
        ]
        verdicts.append(Verdict(True, sorted(nodes, key=lambda node: -(node.score or 0))))
    for node_filter, refused in decision.failures():
        figures, refusal = node_filter.figures or (lambda _: ""), node_filter.refusal
        nodes = [NodeResult(name, figures(index.add(name))) for name in candidates.among(refused)]
        verdicts.append(
            Verdict(False, nodes, refusal.rule, refusal.reason, *advice.get(refusal.rule, ()))
        )
    return verdicts
