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


def choose_span(replay: Replay, end: float | None = None) -> Span:
    """`end` is a time at which the user wants it to end."""
    loss, history = replay.get(Loss), replay.history
    last = history.on_disk[-1].time if history.on_disk else history.record.times(history.unit)[-1]
    if end is None and loss.decide().code == "memorising":
        return Span(loss.stopped_at / 4, loss.stopped_at, "memorising", "m")
    return Span(0.75 * (end or last), end or last, "last_quarter", "q")


def saves_in(span: Span, saves: Sequence[Save]) -> list[Save]:
    """Those in the span or, if none is, the one nearest to its end."""
    inside = [save for save in saves if span.start + EPSILON < save.time <= span.end + EPSILON]
    return inside or [nearest(saves, span.end, span.end)]
