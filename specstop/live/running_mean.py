"""A few partial means, from which the mean of any recent span of checkpoints can be put together.

The span is known only when the training ends, and by then its checkpoints may be gone.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Generic, TypeVar

from specstop.rules.replay import Replay
from specstop.rules.span import Span, choose_span, likely_starts, members_of

PARTS = 4
W = TypeVar("W")


@dataclass(frozen=True)
class Part(Generic[W]):
    """The mean of the weights at these times."""

    times: tuple[float, ...]
    weights: W


class RunningMean(ABC, Generic[W]):
    """The newest checkpoint is a part of its own. Older parts grow longer with their age."""

    def __init__(self) -> None:
        self.parts: list[Part[W]] = []
        self.planned = math.inf  # the time at which the training is to end

    @abstractmethod
    def _merged(self, earlier: Part[W], later: Part[W]) -> Part[W]: ...

    def _make_room(self, time: float, replay: Replay) -> bool:
        """For a checkpoint at this time. False if the span has ended before it."""
        self.parts = [part for part in self.parts if part.times[-1] < time]
        span = choose_span(replay, [*self._times, time])
        if span.end < time and self.parts:
            return False
        if len(self.parts) == PARTS:
            pins = likely_starts(self.planned)
            pairs = [(a.times[0], b.times[-1]) for a, b in pairwise(self.parts)]
            costs = [(any(a <= pin < b for pin in pins), b / max(a, 1e-9)) for a, b in pairs]
            if self.parts[0].times[-1] <= min(likely_starts(time)):
                del self.parts[0]
            else:
                at = costs.index(min(costs))
                self.parts[at : at + 2] = [self._merged(*self.parts[at : at + 2])]
        return True

    @property
    def _times(self) -> list[float]:
        return [time for part in self.parts for time in part.times]

    def chosen(self, replay: Replay) -> tuple[Span, Sequence[Part[W]]]:
        """The rule's span, and the run of parts that comes nearest to it."""
        span = choose_span(replay, self._times)
        wanted = members_of(span, self._times)
        parts = [part for part in self.parts if part.times[-1] <= wanted[-1]] or self.parts[:1]
        first = min(parts[::-1], key=lambda part: abs(part.times[0] - wanted[0]))
        return span, [part for part in parts if part.times >= first.times]
