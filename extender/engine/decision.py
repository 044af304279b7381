"""Combines the plugins' assessments into one verdict per node."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from extender.engine.ledger import Until
from extender.engine.nodes import Mask, Offer, Values
from extender.engine.plugins import Assessment, Condition, Refusal
from extender.engine.scores import merge, stretch
from extender.engine.signals import Topic


def _meeting(nodes: Mask, conditions: Iterable[Condition]) -> Mask:
    for condition in conditions:
        nodes = nodes & condition.passes
    return nodes


class Decision:
    def __init__(self, offered: Mask, assessments: Iterable[Assessment | None]) -> None:
        self.offered = offered
        self.assessments = [assessment for assessment in assessments if assessment]
        conditions = [each for assessment in self.assessments for each in assessment.conditions]
        self._firm = [each for each in conditions if not (each.provisional or each.unanswered)]
        self._unanswered = [each for each in conditions if each.unanswered]
        self._provisional = [each for each in conditions if each.provisional]

        possible = _meeting(offered, self._firm)
        fits = _meeting(possible, self._unanswered)
        self.passed = _meeting(fits, self._provisional)
        self.contended = fits & ~self.passed
        """Nodes that only a provisional condition keeps out."""
        self.awaits_answers = bool(self._unanswered and (possible & ~fits).any())

    @property
    def undecided(self) -> Refusal | None:
        """Why there is no answer yet: no node passes, but one may soon."""
        if self.passed.any():
            return None
        blocking = (each for each in self._provisional if (self.contended & ~each.passes).any())
        return next((condition.refusal for condition in blocking), None)

    @property
    def depends_on(self) -> set[Topic]:
        return {topic for assessment in self.assessments for topic in assessment.depends_on}

    @property
    def unconfirmed(self) -> set[Topic]:
        return {topic for assessment in self.assessments for topic in assessment.unconfirmed}

    @property
    def retry_on_timer(self) -> bool:
        return any(assessment.retry_on_timer for assessment in self.assessments)

    def ask(self, until: Until) -> set[Topic]:
        return {topic for assessment in self.assessments for topic in assessment.ask(until)}

    def settling(self) -> set[Topic]:
        return {topic for each in self.assessments for topic in each.settling(self.contended)}

    def failures(self) -> Iterator[tuple[Condition, Mask]]:
        """Each condition with the nodes for which it is the first to fail."""
        unexplained = self.offered & ~self.passed
        if not unexplained.any():
            return
        for condition in (*self._firm, *self._unanswered, *self._provisional):
            refused = unexplained & ~condition.passes
            if refused.any():
                yield condition, refused
                unexplained &= condition.passes

    def scores(self, offer: Offer) -> Sequence[int]:
        """0-10 for each offered node."""
        scores: list[int] = stretch(self._ranking(offer.positions)).tolist() if offer.names else []
        return scores

    def shortlist(self, size: int, turn: int) -> None:
        """Pass only the best nodes. Each turn breaks ties from a later node, to spread load."""
        positions = np.flatnonzero(self.passed)
        if len(positions) <= size or not any(each.conditions for each in self.assessments):
            return
        positions = np.roll(positions, -(turn * size % len(positions)))
        ranking = self._ranking(positions)
        worst_kept = np.partition(ranking, -size)[-size]
        better, tied = positions[ranking > worst_kept], positions[ranking == worst_kept]
        self.passed = np.zeros_like(self.passed)
        self.passed[better] = self.passed[tied[: size - len(better)]] = True

    def _ranking(self, positions: NDArray[np.intp]) -> Values:
        raw = (assessment.scores() for assessment in self.assessments)
        rankings = [scores[positions] for scores in raw if scores is not None]
        return merge(rankings) if rankings else np.zeros(len(positions), np.int64)

    def hold(self, until: Until) -> None:
        for assessment in self.assessments:
            assessment.hold(self.passed, until)
