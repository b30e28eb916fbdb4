"""The one function that turns a trajectory into a verdict, under either rule."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum

from specstop.dynamics.phases import MIN_CHECKPOINTS, SETTLED, Phases, find_phases
from specstop.dynamics.trajectory import Trajectory
from specstop.settings import PAPER_X_MIN, Settings

PLATEAU_NOTE = "specstop detects a plateau, not overfitting."


class Status(StrEnum):
    STOP = "stop"
    CONTINUE = "continue"
    INCONCLUSIVE = "inconclusive"


@dataclass(frozen=True)
class Outcome:
    """`chosen` and `known_at` are indices into the trajectory's points."""

    status: Status
    reason_code: str
    reason: str
    chosen: int | None = None
    known_at: int | None = None


@dataclass(frozen=True)
class Decision:
    outcome: Outcome
    phases: Phases
    x_min: float  # of the rule's indicator
    peak: int | None  # the paper's, whatever the rule
    peak_x_min: float
    seen: int  # how many checkpoints it rests on

    def phase(self, index: int) -> str:
        starts = (self.phases.second, self.phases.third)
        return "I" * (1 + sum(start is not None and index >= start for start in starts))


def decide(run: Trajectory, settings: Settings, patience: int = 1) -> Decision:
    """Under `peak`, a stop needs the peak to have stood for `patience` checkpoints."""
    phases = find_phases(run.points, settings)
    is_peak = settings.rule == "peak"
    auto = is_peak and settings.x_min == "auto"
    peak_x_min = phases.x_min if auto else settings.fixed_x_min or PAPER_X_MIN
    peak = largest_indicator(run, range(len(run.points)), peak_x_min, settings)
    if is_peak:
        outcome = _peak(run, _if_positive(run, peak, peak_x_min, settings), patience)
        return Decision(outcome, phases, peak_x_min, peak, peak_x_min, len(run.points))
    outcome = _window(run, phases, settings)
    return Decision(outcome, phases, phases.x_min, peak, peak_x_min, len(run.points))


def replay(
    run: Trajectory, settings: Settings, patience: int, start: int = 0
) -> Iterator[Decision]:
    """The decision after each checkpoint from `start` on, up to the first stop."""
    for count in range(start + 1, len(run.points) + 1):
        yield (decision := decide(run.until(count), settings, patience))
        if decision.outcome.status is Status.STOP:
            return


def largest_indicator(
    run: Trajectory, among: Iterable[int], x_min: float, settings: Settings
) -> int | None:
    """The earliest on a tie."""
    found = ((run.points[index].indicator(x_min, settings), index) for index in among)
    values = {index: indicator.value for indicator, index in found if indicator}
    best = max(values.values(), default=0.0)
    # Rounding must not break a tie: a rescaled copy of a run gets the same answer.
    return next((index for index, value in values.items() if value > best - 1e-9), None)


def _if_positive(
    run: Trajectory, index: int | None, x_min: float, settings: Settings
) -> int | None:
    indicator = None if index is None else run.points[index].indicator(x_min, settings)
    return index if indicator and indicator.value > 0 else None


def _peak(run: Trajectory, peak: int | None, patience: int) -> Outcome:
    if peak is None:
        reason = "The indicator is never positive: no checkpoint follows a power law at this x_min."
        return Outcome(Status.INCONCLUSIVE, "indicator_never_positive", reason)
    since = len(run.points) - 1 - peak
    if since < patience:
        where = (
            f"has stood for only {since} of {patience} checkpoints" if since else "is the latest"
        )
        reason = f"The indicator's peak {where}, so it may still rise."
        return Outcome(Status.CONTINUE, "peak_not_passed", reason, peak)
    reason = (
        f"The indicator peaked at {run.label(peak)}, and no later one exceeds it. {PLATEAU_NOTE}"
    )
    return Outcome(Status.STOP, "peak_passed", reason, peak, peak + patience)


def _window(run: Trajectory, phases: Phases, settings: Settings) -> Outcome:
    if phases.usable < MIN_CHECKPOINTS:
        reason = (
            f"The rule needs {MIN_CHECKPOINTS} checkpoints with a fit, and has {phases.usable}."
        )
        return Outcome(Status.INCONCLUSIVE, "too_few_checkpoints", reason)
    if phases.second is None:
        reason = "The spectrum has formed no stable heavy tail, so there is no Phase II."
        return Outcome(Status.INCONCLUSIVE, "no_heavy_tail", reason)
    if not phases.reshaped:
        reason = (
            "The spectrum has kept the shape that it had at the first checkpoints, as in a "
            "fine-tune or a frozen layer, so it shows nothing about the training."
        )
        return Outcome(Status.INCONCLUSIVE, "not_reshaped", reason)
    best = largest_indicator(run, phases.window, phases.x_min, settings)
    best = _if_positive(run, best, phases.x_min, settings)
    if phases.third is None:
        return Outcome(Status.CONTINUE, "not_saturated", _why_not_yet(phases), best)
    if phases.x_min_rose:
        reason = f"The tail stood still, and x_min has risen since {run.label(phases.third)}."
    else:
        reason = (
            f"The spectrum's shape has settled since {run.label(phases.third)}: {_moved(phases)}."
        )
    return Outcome(Status.STOP, "saturated", f"{reason} {PLATEAU_NOTE}", best, phases.known_at)


def _moved(phases: Phases) -> str:
    if phases.movement is None:
        return "it is back near where it began"
    return f"in the last third it moved {phases.movement:.0%} of its range (limit {SETTLED:.0%})"


def _why_not_yet(phases: Phases) -> str:
    if phases.obstacle:
        return {
            "tail": "The tail is a stable power law and x_min has not risen: still Phase II.",
            "soon": "The spectrum's shape stands still, but too soon after Phase II began.",
            "indicator": "The spectrum's shape has settled, but the indicator is not positive.",
        }[phases.obstacle]
    if phases.movement is not None and phases.movement < SETTLED:
        return f"The spectrum's shape has not been settled for long enough: {_moved(phases)}."
    return f"The spectrum's shape has not settled: {_moved(phases)}."
