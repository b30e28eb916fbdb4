"""Which candidate to score next. This sees only the checkpoints' indices, and costs to minimise."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

GOLDEN = 0.382
FOR_CHECKPOINTS = 0.35  # the share of the scores that a search for a model spends on them
FIRST_WIDTH = 0.4  # the first span reaches this share of the run so far to each side
FIRST_SHARE, SHARE_STEP, MOST_SHARE = 0.25, 0.2, 0.9  # of the base


class Candidate(NamedTuple):
    """The mean of the checkpoints from `first` to `last`, mixed with so much of the base."""

    first: int
    last: int
    base: float = 0.0

    @property
    def is_checkpoint(self) -> bool:
        return self.first == self.last and not self.base


class Search:
    """`cost` is called at most `budget` times, and never twice for one candidate."""

    def __init__(self, count: int, cost: Callable[[Candidate], float], budget: int) -> None:
        self._count, self._cost, self._budget = count, cost, budget
        self.costs: dict[Candidate, float] = {}

    @property
    def best(self) -> Candidate:
        """Of equals, the one that was scored first."""
        return min(self.costs, key=self.costs.__getitem__)

    @property
    def best_checkpoint(self) -> Candidate:
        return min((c for c in self.costs if c.is_checkpoint), key=self.costs.__getitem__)

    def _try(self, candidate: Candidate) -> bool:
        """Whether it is new, and the best so far."""
        inside = 0 <= candidate.first <= candidate.last < self._count
        if not inside or candidate in self.costs or len(self.costs) >= self._budget:
            return False
        self.costs[candidate] = self._cost(candidate)
        return self.best == candidate

    def _narrow(self, hints: Sequence[int], most: float) -> None:
        """A golden-section search, from the hints, the last checkpoint and an early one."""
        for index in (*hints, self._count - 1, round(GOLDEN * (self._count - 1))):
            self._try(Candidate(index, index))
        while len(self.costs) < min(most, self._budget):
            best, seen = (
                self.best_checkpoint.first,
                [c.first for c in self.costs if c.is_checkpoint],
            )
            before = best - max((at for at in seen if at < best), default=-1)
            after = min((at for at in seen if at > best), default=self._count) - best
            if max(before, after) == 1:
                return
            step = max(1, round(GOLDEN * max(before, after)))
            index = best + (step if after > before else -step)
            self._try(Candidate(index, index))

    def for_a_checkpoint(self, hints: Sequence[int]) -> None:
        """Also score those that tell whether the run has stalled, and the best one's neighbours."""
        self._narrow(hints, self._budget)
        for index in range(self._count - 2, max(self.best.first, self._count - 4), -1):
            self._try(Candidate(index, index))
        # Noise makes false minima, so look two checkpoints to each side.
        while any(
            self._try(Candidate(at, at)) for at in range(self.best.first - 2, self.best.first + 3)
        ):
            pass

    def for_a_model(self, hints: Sequence[int], with_base: bool) -> None:
        """Move the span's ends and the base's share while that helps, in ever smaller steps."""
        self._narrow(hints, FOR_CHECKPOINTS * self._budget)
        at = self.best.first
        step, share_step = max(1, round(FIRST_WIDTH * (at + 1))), SHARE_STEP if with_base else 0
        self._try(self._clipped(at - step, at + step, 0))
        if with_base:
            self._try(self.best._replace(base=FIRST_SHARE))
        if self.best.first == self.best.last:  # the first span was too wide
            step = max(1, step // 2)
        while len(self.costs) < self._budget:
            improved = False
            for move in self._moves(step, share_step):
                while self._try(
                    self._clipped(*(a + b for a, b in zip(self.best, move, strict=True)))
                ):
                    improved = True
            if not improved and step == 1 and share_step < SHARE_STEP / 3:
                break
            if not improved:
                step, share_step = max(1, step // 2), share_step / 2
        if self.best.is_checkpoint:
            self._narrow([], self._budget)

    @staticmethod
    def _moves(step: int, share: float) -> Iterator[tuple[int, int, float]]:
        yield from ((0, step, 0), (0, 0, share), (-step, 0, 0), (0, 0, -share))
        yield from ((step, 0, 0), (0, -step, 0))

    def _clipped(self, first: float, last: float, base: float) -> Candidate:
        base = round(min(max(base, 0.0), MOST_SHARE), 3)
        return Candidate(max(0, int(first)), min(self._count - 1, int(last)), base)
