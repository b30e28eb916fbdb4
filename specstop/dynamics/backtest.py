"""How the rules and some baselines would have done on a run whose validation curve is known."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median

import numpy as np

from specstop.dynamics.rules import Outcome, Status, decide, replay
from specstop.dynamics.trajectory import Trajectory
from specstop.settings import RULES, Settings
from specstop.spectral.spectrum import Floats

MODES = ("hindsight", "live")
FRACTIONS = {"last": 1.0, "half": 1 / 2, "two-thirds": 2 / 3}
METHODS = (*RULES, *FRACTIONS, "patience")
PLATEAU = 0.10  # a run that ends further than this from its best has overfitted


@dataclass(frozen=True)
class Curve:
    """A validation metric at each checkpoint, and the best that the run ever reached."""

    values: Floats
    best: float
    higher_is_better: bool = False

    def regret(self, index: int) -> float:
        excess = float(self.values[index]) / self.best - 1
        return -excess + 0.0 if self.higher_is_better else excess


@dataclass(frozen=True)
class Trial:
    """One rule on one run. Without a stop, `position` is the best so far and nothing is saved."""

    rule: str
    mode: str
    status: Status
    position: int | None
    decided_at: int | None
    regret: float | None
    saved: float


@dataclass(frozen=True)
class Summary:
    """One rule over many runs. The figures are over the runs that it stopped."""

    rule: str
    mode: str
    runs: int
    stops: int
    median_regret: float | None
    worst_regret: float | None
    median_saved: float | None


def trials(run: Trajectory, curve: Curve, settings: Settings, patience: int) -> list[Trial]:
    outcomes: dict[tuple[str, str], Outcome] = {}
    for rule in RULES:
        ruled = replace(settings, rule=rule)
        outcomes[rule, "hindsight"] = decide(run, ruled).outcome
        *_, last = replay(run, ruled, patience)
        outcomes[rule, "live"] = last.outcome
    times = np.array([point.time for point in run.points], dtype=np.float64)
    baselines = {name: _fraction(times, share) for name, share in FRACTIONS.items()}
    for name, outcome in (baselines | {"patience": _validation_patience(curve, patience)}).items():
        outcomes[name, "hindsight"] = outcomes[name, "live"] = outcome

    def trial(rule: str, mode: str) -> Trial:
        outcome = outcomes[rule, mode]
        chosen, known = outcome.chosen, outcome.known_at
        end = known if mode == "live" else chosen
        saved = 0.0
        if outcome.status is Status.STOP and end is not None and times[-1]:
            saved = float(1 - times[end] / times[-1])
        return Trial(
            rule,
            mode,
            outcome.status,
            position=None if chosen is None else run.points[chosen].position,
            decided_at=None if known is None else run.points[known].position,
            regret=None if chosen is None else curve.regret(chosen),
            saved=saved,
        )

    return [trial(rule, mode) for mode in MODES for rule in METHODS]


def _fraction(times: Floats, share: float) -> Outcome:
    index = int(np.abs(times - share * times[-1]).argmin())
    return Outcome(Status.STOP, "", "", index, index)


def _validation_patience(curve: Curve, patience: int) -> Outcome:
    best = 0
    for index in range(len(curve.values)):
        if curve.regret(index) < curve.regret(best):
            best = index
        if index - best >= patience:
            return Outcome(Status.STOP, "", "", best, index)
    return Outcome(Status.CONTINUE, "", "", best)


def summarise(runs: Sequence[Sequence[Trial]]) -> list[Summary]:
    def summary(rule: str, mode: str) -> Summary:
        own = [t for run in runs for t in run if (t.rule, t.mode) == (rule, mode)]
        stops = [t for t in own if t.status is Status.STOP]
        regrets = [t.regret for t in stops if t.regret is not None]
        if not regrets:
            return Summary(rule, mode, len(own), 0, None, None, None)
        saved = median(t.saved for t in stops)
        return Summary(rule, mode, len(own), len(stops), median(regrets), max(regrets), saved)

    return [summary(rule, mode) for mode in MODES for rule in METHODS]
