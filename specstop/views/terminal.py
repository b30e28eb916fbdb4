"""Each command's result as lines of text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from specstop.backtesting.trials import METHODS, MODES, Trial
from specstop.commands.results import Checkpoint, FitResult, ScanResult
from specstop.naming.keys import NAME
from specstop.rules.window import PLATEAU_NOTE
from specstop.spectral.calibration import POOLED_QUANTILE, Calibration
from specstop.views import tables, wording
from specstop.views.charts import charts
from specstop.views.text import (
    WIDTH,
    columns,
    interval,
    named_table,
    number,
    percent,
    plural,
    probability,
    safe,
    shorten,
    signed,
    span,
    table,
    wrap,
)

if TYPE_CHECKING:
    from specstop.commands.average import AverageResult
    from specstop.commands.backtest import BacktestResult
    from specstop.commands.compare import CompareResult
    from specstop.commands.matrices import Listed
    from specstop.commands.survey import SurveyResult

COLOURS = {"stop": "green", "continue": "cyan", "inconclusive": "yellow"}


def _heading(result: FitResult) -> list[str]:
    folders = {(row.path or "").rpartition("/")[0] for row in result}
    folder = folders.pop() if len(folders) == 1 else ""
    run = folder if result.run == "." and folder else "/".join(filter(None, (result.run, folder)))
    about = wording.describe_run(result)
    matrix = wrap(wording.describe_matrix(result.matrix), rest="  ") if len(result) else []
    return [f"{shorten(run, WIDTH - len(about) - 2)}: {about}", *matrix]


def scan(result: ScanResult, every_row: bool = False) -> list[str]:
    """The answer, then the evidence. A spectrum that took no part gets a few lines."""
    lines = [*verdict(result), "", *_heading(result)]
    full = len(result) > 0 and (every_row or wording.spectrum_took_part(result))
    if full:
        lines += ["", *charts(result)] if len(result) > 1 else []
        lines += ["", *table(*tables.checkpoint_table(result), left=0)] if every_row else []
        lines += ["", *table(*tables.phase_table(result)), ""]
    elif len(result):
        lines += wrap(wording.phases_in_brief(result))
    for sentence in (*wording.papers_findings(result, full), *wording.evidence(result)):
        lines += wrap(sentence, rest="  ")
    return lines


def average(result: AverageResult) -> list[str]:
    count, where = len(result.checkpoints), span(result.start, result.end)
    where = f"{result.unit}{'s' * (result.start != result.end)} {where}"
    what = f"the mean of {plural(count, 'checkpoint') if count else 'the checkpoints'}, {where}"
    if result.start == result.end:
        what = f"{result.checkpoints[0] if count else 'the checkpoint'} alone ({where})"
    head = f"Wrote {result.output}: {what}." if result.output else f"Would write {what}."
    lines = [click.style(line, bold=True) for line in wrap(head, rest="  ", split_words=False)]
    lines += wrap(result.reason, "  ")
    if count > 1:
        first, *_, last = result.checkpoints
        lines += wrap(f"From {result.run}: {first} to {last}.", "  ", split_words=False)
    return lines


def compare(result: CompareResult) -> list[str]:
    header, rows = tables.comparison_table(result.runs)
    rest = max(map(len, table(header[1:], [row[1:] for row in rows])))
    rows = [[shorten(row[0], max(8, WIDTH - 2 - rest)), *row[1:]] for row in rows]
    note = (
        "I to III are the phases, and peak is the paper's. Regret is the validation metric at the "
        "checkpoint to keep, against the run's best."
    )
    paths = [path for run in result.runs if (path := wording.recommended_path(run))]
    keep = ["", "Keep:", *(f"  {safe(path)}" for path in paths)] if paths else []
    return [*table(header, rows), *keep, "", *wrap(note)]


def layers(results: Sequence[FitResult]) -> list[str]:
    header, rows = tables.layer_table(results)
    shown = range(len(header)) if columns() >= 100 else (0, 1, 2, 3, 4, 7)
    header, cells = [header[i] for i in shown], [[row[i] for i in shown] for row in rows]
    labels = Counter(result[-1].label or "too unsure for one" for result in results)
    counts = ", ".join(f"{count} {label}" for label, count in sorted(labels.items()))
    frozen, last = sum(result.frozen for result in results), results[0][-1].position
    notes = [
        f"Labels: {counts}. They follow WeightWatcher's convention: α below 2 is over-trained, "
        "and above 6 under-trained. One is given only if the whole 95% interval agrees, and that "
        "allows for the choice of x_min.",
        f"{frozen} of {len(results)} are frozen: the training left them as they were."
        * bool(frozen),
        "Rank is the stable rank. "
        + (
            "α log λ is α times log10 λ_max. Outliers lie above every eigenvalue of the same "
            "entries shuffled. "
        )
        * ("outliers" in header)
        + "--csv has whole keys and more columns"
        + f", and the checkpoints before {results[0].unit} {last}" * (len(results[0]) > 1)
        + ".",
    ]
    legend = [line for note in notes for line in wrap(note)]
    return [_heading(results[0])[0], "", *named_table(header, cells), "", *legend]


def verdict(result: ScanResult) -> list[str]:
    colour = COLOURS[result.verdict.status]
    head = wrap(wording.headline(result), rest="  ", split_words=False)
    lines = [click.style(line, fg=colour, bold=True) for line in head]
    for text in wording.explanation(result):
        lines += wrap(text, "  ", split_words=False)
    if offer := wording.average_offer(result):
        lines += [f"  {offer[0]}", f"    {safe(offer[1])}"]
    return lines


def scans(results: Sequence[ScanResult]) -> list[str]:
    """One verdict line for each matrix."""
    rows = [
        (
            shorten(r.matrix.name, 38),
            wording.status_word(r),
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
    return (
        ["", PLATEAU_NOTE]
        if any(PLATEAU_NOTE in result.verdict.reason for result in results)
        else []
    )


def fit(result: FitResult) -> list[str]:
    if len(result) == 1:
        return [*_heading(result), "", *_one_fit(result[0], result.settings.p_threshold)]
    header = [
        result.unit,
        "x_min",
        "tail",
        "α",
        "95%",
        "KS",
        "R",
        "p",
        "R logn",
        "p logn",
        "heavy",
    ]
    rows: list[list[object]] = []
    for row in result:
        if (f := row.fit) is None or f.lognormal is None:
            rows.append([row.position, f"no fit: {row.no_fit}"])
            continue
        law = [number(f.x_min), f.n_tail, number(f.alpha), interval(f.alpha_range)]
        tests = [f"{f.R:.1f}", probability(f.p), f"{f.lognormal.R:.1f}", probability(f.lognormal.p)]
        rows.append([row.position, *law, f"{f.ks:.3f}", *tests, wording.yes_no(f.heavy_tailed)])
    heavy = sum(row.fit.heavy_tailed for row in result if row.fit)
    legend = (
        f"Heavy-tailed at {heavy} of {len(result)}: R > 0 and p < {result.settings.p_threshold:g} "
        "against the exponential. The two marked logn are against the "
        "log-normal. KS is the distance from the power law."
    )
    return [
        *_heading(result),
        "",
        *table(header, rows, left=0),
        "",
        *wrap(legend),
        *_further(result),
    ]


def _further(result: FitResult) -> list[str]:
    """The test against a cut-off, and any bootstrap, for which the first table has no room."""
    fits = [(row.position, row.fit) for row in result if row.fit]
    cut = sum(fit.truncated.p < result.settings.p_threshold for _, fit in fits if fit.truncated)
    lines = wrap(f"An exponential cut-off fits significantly better at {cut} of {len(fits)}.")
    rows = [
        [position, _interval(found.alpha), _interval(found.x_min), probability(found.p)]
        for position, fit in fits
        if (found := fit.bootstrap)
    ]
    header = [result.unit, "α, 95%", "x_min, 95%", "goodness of fit p"]
    return lines + (["", *table(header, rows, left=0)] if rows else [])


def _interval(ends: tuple[float, float]) -> str:
    return f"{number(ends[0])} to {number(ends[1])}"


def _one_fit(row: Checkpoint, p_threshold: float) -> list[str]:
    if (f := row.fit) is None or f.lognormal is None or f.truncated is None:
        return wrap(f"No fit: {row.no_fit}.")
    entries = {
        "checkpoint": shorten(row.path or "", 55),
        "λ_max": number(row.lambda_max, 4),
        "x_min": number(f.x_min, 4),
        "n_tail": f"{f.n_tail} of {row.n_eigenvalues}",
        "α": f"{f.alpha:.3f}",
        "α, 95%": _interval(f.alpha_range),
        "KS distance": number(f.ks),
        "exponential rate": number(f.exp_rate, 4),
        "against exponential": f"R = {f.R:.2f}, p = {f.p:.3g}",
        "against log-normal": f"R = {f.lognormal.R:.2f}, p = {f.lognormal.p:.3g}",
        "against a cut-off": f"R = {f.truncated.R:.2f}, p = {f.truncated.p:.3g}",
        "heavy-tailed": f"{wording.yes_no(f.heavy_tailed)} (needs R > 0 and p < {p_threshold:g})",
    }
    if found := f.bootstrap:
        entries |= {
            "x_min, 95%": _interval(found.x_min),
            "goodness of fit": f"p = {found.p:.3g}, from {plural(found.replicates, 'replicate')}",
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
        f"KS distance × √n of true power laws: {plural(result.cells[0].trials, 'trial')} a row, "
        f"seed {result.seed}",
        "",
        *table(header, rows, left=0),
        "",
        *wrap(f"C = {result.C:.4g}: the pooled {100 * result.quantile:g}% quantile{how}."),
        *wrap(
            "The paper's indicator is positive where a tail of n eigenvalues lies within C / √n "
            "of its power law. Pass it to `scan` as --C."
        ),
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
        header, rows = tables.ranking_table(result)
        rows = [[row[0], shorten(row[1], 18), *row[2:]] for row in rows]
        lines = [_heading(result.matrices[0].scan)[0], "", *table(header, rows, left=3), ""]
        lines += wrap(
            "Over the later half of the run: how often each is heavy-tailed, then how much "
            "α and x_min jump between checkpoints."
        )
        for entry in result.matrices:
            if len(entry.name) > 18:
                lines += wrap(entry.name, f"{entry.rank}: ")
        lines += [line for text in wording.survey_findings(result) for line in wrap(text)]
    for entry_left_out in result.unfitted:
        lines += wrap(f"Not ranked, {entry_left_out.name}: {entry_left_out.reason}", rest="  ")
    lines += _plateau_note([entry.scan for entry in result.matrices])[1:]
    return lines + (["", "See the winner's tail:", f"  {safe(command)}"] if command else [])


def backtest(result: BacktestResult) -> list[str]:
    modes = " " * 12 + "with the whole run known".center(34) + "live".center(34).rstrip()
    lines = []
    for run in result.runs:
        ending = "; it overfits" * run.overfits
        extreme = "lowest" if run.goal == "min" else "highest"
        best = f"{number(run.best, 4)} at {run.unit} {run.best_position:.10g}{ending}"
        about = f"{run.matrix.name or 'no weights'}; {extreme} {run.metric} {best}"
        source = run.source.replace(f"{run.run}/", "")
        lines += [shorten(run.run, WIDTH), *wrap(f"{about}; from {source}"), modes]
        trials = {(trial.rule, trial.mode): trial for trial in run.trials}
        rows = [
            [rule, *(cell for mode in MODES for cell in _trial_cells(trials[rule, mode]))]
            for rule in METHODS
        ]
        lines += [*table(["rule", *["verdict", run.unit, "regret", "saved"] * 2], rows), ""]
    lines.append(f"Summary of {plural(len(result.runs), 'run')}")
    note = (
        "Regret is the metric at the chosen checkpoint against the run's best. The means are over "
        "all runs, with a regret counted as 25% at most; the worst is among the stops. A stop "
        "helps or harms if its regret is 5 points from the last checkpoint's. Live, the "
        f"saving counts from the decision; peak and patience wait {result.patience} checkpoints. "
        "The fractions need the run's length, and patience needs validation data."
    )
    return [*lines, *table(*tables.summary_table(result.summary), left=2), "", *wrap(note)]


def _trial_cells(trial: Trial) -> tuple[object, ...]:
    return trial.status, trial.position, percent(trial.regret, 1), percent(trial.saved)


def watch_line(result: ScanResult) -> str:
    if not len(result):
        return f"{result.unit} {result.verdict.known_at}  {result.verdict.status}"
    row = result[-1]
    law = f"α {number(row.fit.alpha)}  x_min {number(row.fit.x_min)}" if row.fit else "no fit"
    indicator = signed(row.indicator.value if row.indicator else None)
    return (
        f"{result.unit} {row.position}  phase {row.phase}  {law}  "
        f"{wording.INDICATOR} {indicator}  {result.verdict.status}"
    )
