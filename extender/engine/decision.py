"""Combines the plugins' results into one verdict per node."""

from collections.abc import Container, Iterable, Iterator
from functools import cached_property

import numpy as np

from extender.engine.budget import Awaited
from extender.engine.nodes import Candidates, Mask, Positions, Values, some
from extender.engine.plugins import (
    FeasibleNodes,
    FilterKind,
    NodeFilter,
    PluginResult,
    Refusal,
    Verb,
    passing,
)
from extender.engine.scores import Ranking, merge
from extender.engine.signals import Topic

AS_PREPARED = (FilterKind.UNPREPARED,)
"""Ignore these to ask where a workload could run, and not whether it may start now."""
IN_ITS_TURN = (*AS_PREPARED, FilterKind.QUEUED)
"""And these, to ask what would stop it once those ahead of it are placed."""


class Decision:
    def __init__(
        self,
        offered: Mask,
        results: Iterable[PluginResult | None],
        ignoring: Container[FilterKind] = (),
    ) -> None:
        self.offered = offered
        self.results = [result for result in results if result]
        filters = [each for result in self.results for each in result.filters]

        def of_kind(*kinds: FilterKind) -> list[NodeFilter]:
            return [each for each in filters if each.kind in kinds and each.kind not in ignoring]

        self._final = of_kind(FilterKind.FINAL)
        self._unanswered = of_kind(FilterKind.UNANSWERED)
        self._provisional = of_kind(FilterKind.PROVISIONAL, FilterKind.QUEUED)
        self._unprepared = of_kind(FilterKind.UNPREPARED)

        self.possible = passing(offered, self._final)
        """Nodes that no final refusal keeps out."""
        fits = passing(self.possible, self._unanswered)
        self.viable = passing(fits, self._provisional)
        """Nodes that pass, or would once the workload's claims are patched."""
        self.passed = passing(self.viable, self._unprepared)
        self.preparing = bool(self._unprepared) and some(self.viable) and not some(self.passed)
        """Whether only those patches keep the workload from a node."""
        self.contended = passing(fits & ~self.viable, self._unprepared if some(self.passed) else ())
        """Nodes that only a provisional filter keeps out."""
        self.awaits_answers = bool(self._unanswered) and some(self.possible & ~fits)

    @property
    def undecided(self) -> Refusal | None:
        """Why there is no answer yet: no node passes, but one may soon."""
        if some(self.passed):
            return None
        if self.preparing:
            return next(c.refusal for c in self._unprepared if some(self.viable & ~c.passes))
        blocking = (each for each in self._provisional if some(self.contended & ~each.passes))
        return next((node_filter.refusal for node_filter in blocking), None)

    @property
    def not_yet(self) -> Refusal | None:
        """Why the workload has to be parked: it is undecided, or awaits answers."""
        if not self.awaits_answers or some(self.viable):
            return self.undecided
        return next(c.refusal for c in self._unanswered if some(self.possible & ~c.passes))

    @property
    def depends_on(self) -> set[Topic]:
        return {topic for result in self.results for topic in result.depends_on}

    @property
    def unconfirmed(self) -> set[Topic]:
        return {topic for result in self.results for topic in result.unconfirmed}

    @property
    def retry_on_timer(self) -> bool:
        return any(result.retry_on_timer for result in self.results)

    @property
    def can_advance(self) -> bool:
        """Whether an attempt now would get the workload a node, or a step nearer to one."""
        idle = self.preparing and not any(each.under_way for each in self.results)
        return idle or some(self.passed)

    def ask(self, verb: Verb) -> list[Awaited]:
        asking = self.results if self.awaits_answers else ()
        return [awaited for each in asking for awaited in each.ask(verb)]

    def settling(self) -> list[Awaited]:
        return [awaited for each in self.results for awaited in each.settling(self.contended)]

    def failures(self) -> Iterator[tuple[NodeFilter, Mask]]:
        """Each filter with the nodes for which it is the first to fail."""
        unexplained = self.offered & ~self.passed
        if not some(unexplained):
            return
        for node_filter in (*self._final, *self._unanswered, *self._provisional, *self._unprepared):
            refused = unexplained & ~node_filter.passes
            if some(refused):
                yield node_filter, refused
                unexplained &= node_filter.passes

    def scores(self, positions: Positions) -> Values:
        """0-10 for each of these nodes."""
        return self._ranking(positions).graded() if len(positions) else np.zeros(0, np.int64)

    @property
    def has_preferences(self) -> bool:
        return not all(each.proportional for each in self._raw_scores)

    def preferences(self, positions: Positions) -> Values:
        """For each of these nodes, 0-100 from every ranking that is an order, and not an amount."""
        orders = (each.values for each in self._raw_scores if not each.proportional)
        graded = (Ranking(values[positions]).graded(100) for values in orders)
        return sum(graded, np.zeros(len(positions), np.int64))

    def best(self, candidates: Candidates) -> str | None:
        """For a caller that chooses by itself. A tie goes to the node that is offered first."""
        (places,) = self.passed[candidates.positions].nonzero()
        if not len(places):
            return None
        ranking = self._ranking(candidates.positions[places]).values
        return candidates.names[int(places[ranking.argmax()])]

    @property
    def one_node_only(self) -> bool:
        return any(result.one_node_only for result in self.results)

    def shortlist(self, size: int, turn: int) -> None:
        """Pass only the best nodes. Each turn breaks ties from a later node, to spread load."""
        (positions,) = self.passed.nonzero()
        if len(positions) <= size or not any(each.filters for each in self.results):
            return
        first = turn * size % len(positions)
        positions = np.concatenate([positions[first:], positions[:first]])
        ranking = self._ranking(positions).values
        ordered = ranking.copy()
        ordered.partition(-size)
        better, tied = positions[ranking > ordered[-size]], positions[ranking == ordered[-size]]
        self.passed = np.zeros(len(self.passed), np.bool_)
        self.passed[better] = self.passed[tied[: size - len(better)]] = True

    @cached_property
    def _raw_scores(self) -> list[Ranking]:
        scored = ((each.scores(), each.proportional) for each in self.results)
        return [Ranking(scores, amounts) for scores, amounts in scored if scores is not None]

    def _ranking(self, positions: Positions) -> Ranking:
        rankings = [Ranking(scores[positions], amounts) for scores, amounts in self._raw_scores]
        return merge(rankings) if rankings else Ranking(np.zeros(len(positions), np.int64))

    def hold(self, verb: Verb) -> None:
        if self.preparing:
            self.prepare(verb)
            return
        for result in self.results:
            result.hold(self.passed, verb)
        self.conclude(verb)

    def prepare(self, verb: Verb) -> None:
        for each in self.results:
            each.prepare(self.feasible(each), verb)

    def viable_scores(self) -> Values:
        """0-10 for the viable nodes, and 0 for the others."""
        scores, (positions,) = np.zeros(len(self.viable), np.int64), self.viable.nonzero()
        scores[positions] = self.scores(positions)
        return scores

    def feasible(self, own: PluginResult) -> FeasibleNodes:
        scores = self.viable_scores()
        others = (c for each in self.results if each is not own for c in each.filters)
        return FeasibleNodes(
            self.viable, self.offered, passing(np.ones_like(self.viable), others), scores
        )

    def conclude(self, verb: Verb) -> None:
        if not self.not_yet:
            for result in self.results:
                result.conclude(self.passed, verb)
