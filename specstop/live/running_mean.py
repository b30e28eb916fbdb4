"""A few partial means, from which the mean of any recent span of checkpoints can be put together.

The span is known only when the training ends, and by then its checkpoints may be gone.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from specstop.averaging.span import NARROW, Span, choose_span, members_of
from specstop.rules.replay import Replay
from specstop.run.clock import EPSILON

PARTS = 4
GROWTH = 1.6  # the start of a part, over that of the one before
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
            *_, before, newest = self.parts
            # The newest begins a part if the last one is long, or if the planned span begins here.
            planned = before.times[-1] <= NARROW * self.planned + EPSILON < newest.times[0]
            at = 0 if planned or newest.times[0] > GROWTH * before.times[0] else PARTS - 2
            self.parts[at : at + 2] = [self._merged(*self.parts[at : at + 2])]
        return True

    @property
    def _times(self) -> list[float]:
        return [time for part in self.parts for time in part.times]

    def chosen(self, replay: Replay) -> tuple[Span, Sequence[Part[W]]]:
        """The rule's span, and the run of parts that comes nearest to it in length."""
        span = choose_span(replay, self._times)
        wanted = members_of(span, self._times)
        parts = [part for part in self.parts if part.times[-1] <= wanted[-1]] or self.parts[:1]
        runs = [parts[first:] for first in reversed(range(len(parts)))]
        counts = [sum(len(part.times) for part in run) / len(wanted) for run in runs]
        return span, runs[counts.index(min(counts, key=lambda ratio: max(ratio, 1 / ratio)))]
