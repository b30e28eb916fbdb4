"""How the rules and baselines would have done on a run whose validation curve is known."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median

import numpy as np

from specstop.backtesting.baselines import BASELINES, Choice, FinishedRun
from specstop.options import RULES, Settings
from specstop.rules import rule_class
from specstop.rules.replay import Replay
from specstop.rules.verdict import Status, Verdict
from specstop.run.run import Run

MODES = ("hindsight", "live")
TRIED = tuple(name for name in RULES if not rule_class(name).needs.validation)
WITH_METRIC = "auto+metric"  # the default rule, where it may see the validation metric
METHODS = (*TRIED, WITH_METRIC, *BASELINES)
CAP = 0.25
MARGIN = 0.05  # by which a regret must differ from the last checkpoint's to help or to harm


@dataclass(frozen=True)
class Trial:
    """One rule on one run. Without a stop, `position` is the best so far and nothing is saved.

    `effect` is "helps", "harms" or None. A rule that names no position keeps the last checkpoint.
    """

    rule: str
    mode: str
    status: Status
    position: int | None
    decided_at: int | None
    regret: float | None
    saved: float
    effect: str | None = None


@dataclass(frozen=True)
class Summary:
    """One rule over many runs. The medians and the worst are over the runs that it stopped."""

    rule: str
    mode: str
    runs: int
    stops: int
    median_regret: float | None
    worst_regret: float | None
    median_saved: float | None
    mean_regret: float  # over all runs, each counted as 25% at most
    mean_saved: float
    helps: int
    harms: int


def trials(whole: Run, run: FinishedRun, settings: Settings) -> list[Trial]:
    """Each rule is tried without the metric, and `auto` with it too. No checkpoint is missing."""
    saves = tuple(replace(save, location=None) for save in whole.checked)
    blind, target = replace(whole, saves=saves, metric=None), next(iter(whole.spectra), None)
    found = []
    for mode in MODES:
        replay = Replay(settings, target, mode == "live", TRIED).catch_up(blind)
        for name in TRIED:
            verdict = replay.verdict(name)
            found.append(_trial(name, mode, run, _choice(verdict, run), verdict.status))
        seeing = Replay(
            replace(settings, rule="auto"), target, mode == "live", blind=mode == "live"
        )
        verdict = _first_stop(seeing, replace(blind, metric=whole.metric), mode == "live")
        found.append(_trial(WITH_METRIC, mode, run, _choice(verdict, run), verdict.status))
        for name, baseline in BASELINES.items():
            choice = baseline(run, settings.patience)
            stops = Status.CONTINUE if choice and choice[1] is None else Status.STOP
            found.append(_trial(name, mode, run, choice, stops if choice else Status.INCONCLUSIVE))
    return found


def _first_stop(replay: Replay, run: Run, live: bool) -> Verdict:
    """Live, the checkpoint to keep is chosen by the evaluations up to the stop."""
    verdict = replay.catch_up(run).verdict()
    if live and run.metric and verdict.known_at is not None:
        seen = replace(run, metric=run.metric.until(run.clock.time(verdict.known_at)))
        verdict = replace(verdict, position=replay.catch_up(seen).verdict().position)
    return verdict


def _choice(verdict: Verdict, run: FinishedRun) -> Choice | None:
    """A job ends at the first checkpoint from its stop on, and keeps the nearest that it has."""
    if verdict.position is None:
        return None
    positions = np.array([position or 0 for position in run.positions])
    last = len(positions) - 1
    end = min(int(np.searchsorted(positions, verdict.known_at or 0)), last)
    end = end if verdict.should_stop else last
    kept = int(np.abs(positions[: end + 1] - verdict.position).argmin())
    return kept, end if verdict.should_stop else None


def _trial(rule: str, mode: str, run: FinishedRun, choice: Choice | None, status: Status) -> Trial:
    if choice is None:
        return Trial(rule, mode, status, None, None, None, 0.0)
    kept, end = choice
    saved = 0.0
    if end is not None and run.times[-1]:
        saved = float(1 - run.times[end if mode == "live" else kept] / run.times[-1])
    regret, gain = float(run.regrets[kept]), run.regrets[-1] - run.regrets[kept]
    return Trial(
        rule,
        mode,
        status,
        position=run.positions[kept],
        decided_at=None if end is None else run.positions[end],
        regret=None if np.isnan(regret) else regret,
        saved=saved,
        effect="helps" if gain > MARGIN else "harms" if gain < -MARGIN else None,
    )


def kept(run: Sequence[Trial], trial: Trial) -> Trial:
    """What a user would be left with: the last checkpoint, where the rule names none."""
    return trial if trial.position is not None else next(t for t in run if t.rule == "last")


def capped_regret(run: Sequence[Trial], trial: Trial) -> float:
    """A checkpoint whose metric has no value counts as the worst."""
    regret = kept(run, trial).regret
    return CAP if regret is None else min(regret, CAP)


def summarise(runs: Sequence[Sequence[Trial]]) -> list[Summary]:
    def summary(rule: str, mode: str) -> Summary:
        own = [t for run in runs for t in run if (t.rule, t.mode) == (rule, mode)]
        stops = [t for t in own if t.status is Status.STOP]
        regrets = [t.regret for t in stops if t.regret is not None]
        return Summary(
            rule,
            mode,
            len(own),
            len(stops),
            median(regrets) if regrets else None,
            max(regrets, default=None),
            median(t.saved for t in stops) if stops else None,
            fmean(map(capped_regret, runs, own)),
            fmean(t.saved for t in own),
            *(sum(t.effect == effect for t in own) for effect in ("helps", "harms")),
        )

    return [summary(rule, mode) for mode in MODES for rule in METHODS]
