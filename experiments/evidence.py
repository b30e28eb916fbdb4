"""Regenerate the tables and figure of docs/evidence.md from the committed logs.

python -m experiments.evidence [--check]
"""

import argparse
import re
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import median

import numpy as np
from specstop.rules.cautions import cautions
from specstop.rules.rules import decide
from threadpoolctl import threadpool_limits

from experiments.config import HERE, LOGS, SAMPLE, Config, configurations
from experiments.nulls import NULLS, decide_on_null
from specstop.analysis.backtest import RunTrials, try_rules
from specstop.analysis.request import Request
from specstop.analysis.subject import open_source, subjects
from specstop.analysis.validation import load_metrics
from specstop.render.figures.backtest import backtest_figure
from specstop.render.figures.style import save
from specstop.render.text import percent
from specstop.rules.backtest import METHODS, Summary, Trial, summarise
from specstop.runs.storage import locate
from specstop.settings import PATIENCE

PAGE = HERE.parent / "docs" / "evidence.md"
README = HERE.parent / "README.md"
FEW = 15
NULL_SIZES = ((32, 15, 10), (32, 60, 5), (128, 40, 2), (400, 20, 1))  # width, length, seeds


@dataclass(frozen=True)
class Studied:
    config: Config
    whole: RunTrials
    few: RunTrials  # with only FEW evenly spaced checkpoints
    reason: str
    signs: dict[str, set[str]]  # by rule

    def trial(self, rule: str, mode: str = "hindsight") -> Trial:
        return next(t for t in self.whole.trials if (t.rule, t.mode) == (rule, mode))


def study(config: Config) -> Studied:
    source, settings = open_source(LOGS / f"{config.name}.jsonl", Request.of(None), {})
    (whole,), _ = subjects(source)
    kept = np.linspace(config.epochs / FEW, config.epochs, FEW).round().astype(int) - 1
    few = replace(whole, placed=[whole.placed[i] for i in kept])
    metrics = locate(LOGS / f"{config.name}.csv")
    tried = [try_rules(s, load_metrics(metrics, None, s), settings, PATIENCE) for s in (whole, few)]
    run = whole.trajectory(settings)
    ruled = {rule: replace(settings, rule=rule) for rule in ("window", "peak")}
    signs = {rule: set(cautions(run, decide(run, own), own)) for rule, own in ruled.items()}
    return Studied(config, *tried, decide(run, settings).outcome.reason_code, signs)


def held_out_and_rest(runs: list[Studied]) -> tuple[list[Studied], list[Studied]]:
    """The runs that had no say in the rule, and those that had."""
    held_out = [run for run in runs if run.config.split == "retest"]
    return held_out, [run for run in runs if run.config.split != "retest"]


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def summaries(runs: Iterable[RunTrials]) -> dict[tuple[str, str], Summary]:
    return {(row.rule, row.mode): row for row in summarise([run.trials for run in runs])}


def rules_table(runs: Iterable[RunTrials], rules: Sequence[str] = METHODS) -> str:
    found, rows = summaries(runs), []
    for rule in rules:
        known, live = found[rule, "hindsight"], found[rule, "live"]
        regrets = [
            f"{percent(s.median_regret, 1)} / {percent(s.worst_regret, 1)}" for s in (known, live)
        ]
        stops = [f"{s.stops} of {s.runs}" for s in (known, live)]
        saved = [percent(s.median_saved) for s in (known, live)]
        rows.append([f"`{rule}`", stops[0], regrets[0], saved[0], stops[1], regrets[1], saved[1]])
    header = ["Stops", "Regret, median / worst", "Saved"]
    return table(["Rule", *header, *(f"Live: {name.lower()}" for name in header)], rows)


def targets_table(runs: list[Studied], null_stops: int) -> str:
    found, few = (
        summaries(r.whole for r in runs),
        summaries(r.few for r in runs)["window", "hindsight"],
    )
    known, live = found["window", "hindsight"], found["window", "live"]
    checks = [  # the figure, its target, and whether that is a floor
        (f"Runs stopped ({known.stops} of {known.runs})", known.stops / known.runs, 0.6, True),
        ("Median regret", known.median_regret, 0.02, False),
        ("Worst regret", known.worst_regret, 0.1, False),
        ("Median saved, in hindsight", known.median_saved, 0.3, True),
        ("Median saved, live", live.median_saved, 0.2, True),
        (
            f"With {FEW} checkpoints: runs stopped ({few.stops} of {few.runs})",
            few.stops / few.runs,
            1 / 3,
            True,
        ),
        (f"With {FEW} checkpoints: worst regret", few.worst_regret, 0.1, False),
    ]
    rows = []
    for name, value, limit, floor in checks:
        met = (
            "–"
            if value is None
            else "yes"
            if (value >= limit if floor else value <= limit)
            else "**no**"
        )
        rows.append(
            [name, percent(value, 1), f"at {'least' if floor else 'most'} {limit:.0%}", met]
        )
    rows.append(["Stops on null cases", str(null_stops), "none", "**no**" if null_stops else "yes"])
    return table(["Figure", "Measured", "Target", "Met"], rows)


def runs_table(runs: list[Studied]) -> str:
    def choice(trial: Trial) -> str:
        return "–" if trial.position is None else f"{trial.position} ({percent(trial.regret, 1)})"

    rows = []
    for run in runs:
        c, window = run.config, run.trial("window")
        recipe = f"{c.init}, {c.optimizer}, {c.schedule}, decay {c.decay:g}"
        why = f": {run.reason.replace('_', ' ')}" * (window.status == "inconclusive")
        rows.append(
            [
                c.name + " (overfits)" * run.whole.overfits,
                recipe,
                f"{run.whole.best_position:g} of {c.epochs}",
                window.status + why,
                choice(window),
                window.decided_at or "–",
                *(choice(run.trial(rule)) for rule in ("peak", "two-thirds", "patience")),
            ]
        )
    header = ["Run", "Recipe", "Best epoch", "`window`", "Its choice", "Known at"]
    return table([*header, "`peak`", "`two-thirds`", "`patience`"], rows)


def signs_table(runs: list[Studied]) -> str:
    rows = []
    for rule, sign in (("window", "growing"), ("window", "unseen start"), ("peak", "early peak")):
        for split, part in zip(("test", "tuning"), held_out_and_rest(runs), strict=True):
            chosen = [r for r in part if r.trial(rule).regret is not None]
            if sign == "unseen start":
                chosen = [r for r in chosen if r.trial(rule).status == "stop"]
            cells = []
            for shown in (True, False):
                regrets = [
                    r.trial(rule).regret or 0 for r in chosen if (sign in r.signs[rule]) == shown
                ]
                figures = (
                    f", {percent(median(regrets), 1)} / {percent(max(regrets), 1)}"
                    if regrets
                    else ""
                )
                cells.append(f"{len(regrets)}{figures}")
            rows.append([f"{sign} (`{rule}`)", split, *cells])
    return table(["Sign", "Runs", "With it: count, median / worst regret", "Without it"], rows)


def null_verdicts() -> dict[str, Counter[str]]:
    return {
        name: Counter(
            decide_on_null(name, width, length, seed).outcome.status.value
            for width, length, seeds in NULL_SIZES
            for seed in range(seeds)
        )
        for name in NULLS
    }


def tables(runs: list[Studied]) -> dict[str, str]:
    test, dev = held_out_and_rest(runs)
    flat_test, flat_dev = ([r for r in part if not r.whole.overfits] for part in (test, dev))
    nulls, statuses = null_verdicts(), ("stop", "continue", "inconclusive")
    return {
        "headline": rules_table((r.whole for r in flat_test), ("window", "peak", "two-thirds")),
        "targets": targets_table(flat_test, sum(counts["stop"] for counts in nulls.values())),
        "test": rules_table(r.whole for r in flat_test),
        "test-few": rules_table(r.few for r in flat_test),
        "dev": rules_table(r.whole for r in flat_dev),
        "overfit": rules_table(r.whole for r in runs if r.whole.overfits),
        "signs": signs_table(runs),
        "nulls": table(
            ["Case", *statuses], ([n, *(c[s] for s in statuses)] for n, c in nulls.items())
        ),
        "test-runs": runs_table(test),
        "dev-runs": runs_table(dev),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="only check that the pages agree")
    check = parser.parse_args().check
    with threadpool_limits(1):
        runs = [study(c) for c in configurations().values() if c.name != SAMPLE]
        made = tables(runs)
    marked = re.compile(r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
    pages = {path: path.read_text("utf-8") for path in (PAGE, README)}
    if unplaced := set(made) - {
        found[2] for text in pages.values() for found in marked.finditer(text)
    }:
        sys.exit(f"no page has a place for: {', '.join(unplaced)}")
    for path, text in pages.items():
        fresh = marked.sub(lambda found: f"{found[1]}{made[found[2]]}\n{found[3]}", text)
        if not check:
            path.write_text(fresh, "utf-8")
        elif fresh != text:
            sys.exit(f"{path.name} disagrees with the logs: run python -m experiments.evidence")
    if not check:
        tested = [run.whole for run in held_out_and_rest(runs)[0]]
        save(lambda: backtest_figure(tested), PAGE.with_suffix(".png"))


if __name__ == "__main__":
    main()
