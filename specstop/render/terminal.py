"""Each command's result as lines of text."""

from collections.abc import Sequence

import click

from specstop.analysis.backtest import BacktestResult
from specstop.analysis.matrices import Listed
from specstop.analysis.results import Checkpoint, FitResult, ScanResult
from specstop.analysis.survey import SurveyResult
from specstop.checkpoints.names import NAME
from specstop.dynamics.backtest import METHODS, MODES, Summary, Trial
from specstop.dynamics.rules import PLATEAU_NOTE
from specstop.render import wording
from specstop.render.charts import charts
from specstop.render.text import (
    WIDTH,
    number,
    percent,
    plural,
    probability,
    safe,
    shorten,
    signed,
    table,
    wrap,
)
from specstop.spectral.calibration import POOLED_QUANTILE, Calibration

COLOURS = {"stop": "green", "continue": "cyan", "inconclusive": "yellow"}


def _heading(result: FitResult) -> list[str]:
    folders = {(row.path or "").rpartition("/")[0] for row in result}
    folder = folders.pop() if len(folders) == 1 else ""
    run = folder if result.run == "." and folder else "/".join(filter(None, (result.run, folder)))
    about = wording.describe_run(result)
    return [
        f"{shorten(run, WIDTH - len(about) - 2)}: {about}",
        *wrap(wording.describe_matrix(result.matrix), rest="  "),
    ]


def scan(result: ScanResult, every_row: bool = False) -> list[str]:
    lines = _heading(result)
    if len(result) > 1:
        lines += ["", *charts(result)]
    if every_row:
        lines += ["", *table(*wording.checkpoint_table(result), left=0)]
    return [*lines, "", *table(*wording.phase_table(result)), "", *verdict(result)]


def verdict(result: ScanResult) -> list[str]:
    headline = wording.headline(result)
    lines = [click.style(headline, fg=COLOURS[result.verdict.status], bold=True)]
    if path := wording.recommended_path(result):
        if len(headline) + len(safe(path)) + 2 <= WIDTH:
            lines[0] += f": {safe(path)}"
        else:
            fits = len(safe(path)) + 2 <= WIDTH
            lines += wrap(path if fits else result.verdict.path or "", "  ")
    for sentence in (result.verdict.reason, *wording.evidence(result)):
        lines += wrap(sentence, "  ")
    for caution in result.cautions:
        lines += wrap(caution, "  Caution: ", "  ")
    return lines + wrap(wording.next_step(result), "  Next: ", "  ")


def scans(results: Sequence[ScanResult]) -> list[str]:
    """One verdict line for each matrix."""
    rows = [
        (
            shorten(r.matrix.name, 38),
            r.verdict.status,
            wording.shape(r.matrix),
            r.verdict.position,
            r.peak and r.peak.position,
        )
        for r in results
    ]
    header = ("matrix", "verdict", "shape", results[0].unit, "peak")
    lines = [_heading(results[0])[0], "", *table(header, rows, left=2)]
    return lines + _plateau_note(results)


def _plateau_note(results: Sequence[ScanResult]) -> list[str]:
    return ["", PLATEAU_NOTE] if any(result.verdict.should_stop for result in results) else []


def fit(result: FitResult) -> list[str]:
    if len(result) == 1:
        return [*_heading(result), "", *_one_fit(result[0], result.settings.p_threshold)]
    header = [
        result.unit,
        "x_min",
        "n_tail",
        "α",
        "±",
        "rate",
        "d̃",
        "R",
        "p",
        "R_ln",
        "p_ln",
        "heavy",
    ]
    rows: list[list[object]] = []
    for row in result:
        if (f := row.fit) is None or f.lognormal is None:
            rows.append([row.position, f"no fit: {row.no_fit}"])
            continue
        law = [number(f.x_min), f.n_tail, number(f.alpha), f"{f.alpha_se:.2f}", number(f.exp_rate)]
        tests = [f"{f.R:.1f}", probability(f.p), f"{f.lognormal.R:.1f}", probability(f.lognormal.p)]
        rows.append([row.position, *law, f"{f.ks:.3f}", *tests, wording.yes_no(f.heavy_tailed)])
    heavy = sum(row.fit.heavy_tailed for row in result if row.fit)
    legend = (
        f"Heavy-tailed at {heavy} of {len(result)}: R > 0 and p < {result.settings.p_threshold:g} "
        "against the exponential, whose rate is shown. R_ln and p_ln are against the log-normal."
    )
    return [*_heading(result), "", *table(header, rows, left=0), "", *wrap(legend)]


def _one_fit(row: Checkpoint, p_threshold: float) -> list[str]:
    if (f := row.fit) is None or f.lognormal is None:
        return wrap(f"No fit: {row.no_fit}.")
    entries = {
        "checkpoint": shorten(row.path or "", 55),
        "λ_max": number(row.lambda_max, 4),
        "x_min": number(f.x_min, 4),
        "n_tail": f"{f.n_tail} of {row.n_eigenvalues}",
        "α": f"{f.alpha:.3f} ± {f.alpha_se:.3f}",
        "KS distance": number(f.ks),
        "exponential rate": number(f.exp_rate, 4),
        "against exponential": f"R = {f.R:.2f}, p = {f.p:.3g}",
        "against log-normal": f"R = {f.lognormal.R:.2f}, p = {f.lognormal.p:.3g}",
        "heavy-tailed": f"{wording.yes_no(f.heavy_tailed)} (needs R > 0 and p < {p_threshold:g})",
    }
    return [f"{name:<21}{value}" for name, value in entries.items()]


def calibration(result: Calibration) -> list[str]:
    levels = list(result.cells[0].quantiles)
    header = ["α", "n_tail", *(percent(float(level)) for level in levels), "max"]
    rows = [
        [
            f"{cell.alpha:g}",
            cell.n_tail,
            *(f"{s:.3f}" for s in (*cell.quantiles.values(), cell.max)),
        ]
        for cell in result.cells
    ]
    rounded = result.quantile == POOLED_QUANTILE and result.pooled != result.C
    how = f", {result.pooled:.3f}, rounded up to a multiple of 0.5" if rounded else ""
    return [
        f"S = d̃ √n for true power laws: {plural(result.cells[0].trials, 'trial')} a cell, "
        f"seed {result.seed}",
        "",
        *table(header, rows, left=0),
        "",
        *wrap(f"C = {result.C:.4g}: the pooled {100 * result.quantile:g}% quantile{how}."),
    ]


def matrices(listed: Sequence[Listed]) -> list[str]:
    """Keys stay whole so that they can be copied; a row that is too long takes a second line."""
    rows = [(m.name if NAME.fullmatch(m.name) else None, wording.shape(m), m.dtype) for m in listed]
    header, *starts = table(("name", "shape", "dtype"), rows, left=3)
    indent = max(map(len, (header, *starts))) + 2
    lines = [header.ljust(indent) + "key and slice"]
    for start, m in zip(starts, listed, strict=True):
        key = m.key if NAME.fullmatch(m.name) else m.name  # which then ends in its part, as in :v
        cut = f" [{m.slice}{', assumed' * bool(m.assumed)}]" if m.slice else ""
        text = safe(key + cut + " [unreadable]" * bool(m.problem))
        if indent + len(text) <= WIDTH:
            lines.append(start.ljust(indent) + text)
        else:
            lines += [start, *wrap(text, "  ")]
    return lines


def survey(result: SurveyResult, command: str | None) -> list[str]:
    lines = []
    if result.matrices:
        header, rows = wording.ranking_table(result)
        rows = [[row[0], shorten(row[1], 18), *row[2:]] for row in rows]
        lines = [_heading(result.matrices[0].scan)[0], "", *table(header, rows, left=3), ""]
        lines += wrap(
            "Over the later half of the run: how often each is heavy-tailed, then its "
            "unsteadiness, the mean of |Δ ln α| + |Δ ln x_min|."
        )
        for entry in result.matrices:
            if len(entry.name) > 18:
                lines += wrap(entry.name, f"{entry.rank}: ")
        lines += [line for text in wording.survey_findings(result) for line in wrap(text)]
    for entry_left_out in result.unfitted:
        lines += wrap(f"Not ranked, {entry_left_out.name}: {entry_left_out.reason}", rest="  ")
    lines += _plateau_note([entry.scan for entry in result.matrices])[1:]
    return lines + (["", "Scan the winner:", f"  {safe(command)}"] if command else [])


def backtest(result: BacktestResult) -> list[str]:
    modes = " " * 12 + "with the whole run known".center(34) + "live".center(34).rstrip()
    lines = []
    for run in result.runs:
        ending = "; it overfits" * run.overfits
        best = f"best {run.metric} {number(run.best, 4)} at {run.unit} {run.best_position:.10g}"
        lines += [shorten(run.run, WIDTH), *wrap(f"{run.matrix.name}; {best}{ending}"), modes]
        trials = {(trial.rule, trial.mode): trial for trial in run.trials}
        rows = [
            [rule, *(cell for mode in MODES for cell in _trial_cells(trials[rule, mode]))]
            for rule in METHODS
        ]
        lines += [*table(["rule", *["verdict", run.unit, "regret", "saved"] * 2], rows), ""]
    lines.append(f"Summary of {plural(len(result.runs), 'run')}, over those that each rule stopped")
    note = (
        "Regret is the metric at the chosen checkpoint against the run's best. Live, the saving "
        f"counts from the decision; peak and patience wait {result.patience} checkpoints. "
        "The fractions need the run's length, and patience needs validation data."
    )
    return [*lines, *table(*summary_table(result.summary), left=2), "", *wrap(note)]


def _trial_cells(trial: Trial) -> tuple[object, ...]:
    return trial.status, trial.position, percent(trial.regret, 1), percent(trial.saved)


def summary_table(summary: Sequence[Summary]) -> tuple[list[str], list[list[str]]]:
    return ["mode", "rule", "stops", "median regret", "worst regret", "median saved"], [
        [
            s.mode,
            s.rule,
            f"{s.stops} of {s.runs}",
            percent(s.median_regret, 1),
            percent(s.worst_regret, 1),
            percent(s.median_saved),
        ]
        for s in summary
    ]


def watch_line(result: ScanResult) -> str:
    row = result[-1]
    law = f"α {number(row.fit.alpha)}  x_min {number(row.fit.x_min)}" if row.fit else "no fit"
    indicator = signed(row.indicator.value if row.indicator else None)
    return (
        f"{result.unit} {row.position}  phase {row.phase}  {law}  "
        f"{wording.INDICATOR} {indicator}  {result.verdict.status}"
    )
