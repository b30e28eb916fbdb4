"""Which stretch of a run to average, by its training loss alone."""

from collections.abc import Sequence
from dataclasses import dataclass

from specstop.history.history import Save
from specstop.rules.keep import nearest
from specstop.rules.loss import Loss
from specstop.rules.loss_curve import EPSILON
from specstop.rules.replay import Replay


@dataclass(frozen=True)
class Span:
    """The times after `start`, up to and including `end`."""

    start: float
    end: float
    code: str
    reason: str


def choose_span(replay: Replay, times: Sequence[float], end: float | None = None) -> Span:
    """`times` are those of the checkpoints, and `end` one at which the user wants it to end."""
    loss, history = replay.get(Loss), replay.history
    last = times[-1] if times else history.record.times(history.unit)[-1]
    if end is None and loss.decide().code == "memorising":
        return Span(loss.stopped_at / 4, loss.stopped_at, "memorising", "m")
    return Span(0.75 * (end or last), end or last, "last_quarter", "q")


def likely_starts(end: float) -> tuple[float, ...]:
    """Where a span that ends at this time may start."""
    return end / 4, 0.75 * end


def members_of(span: Span, times: Sequence[float]) -> list[float]:
    """The times in the span or, if none is, the one nearest to its end."""
    inside = [time for time in times if span.start + EPSILON < time <= span.end + EPSILON]
    return inside or [nearest([*map(Save, times)], span.end, span.end).time]
