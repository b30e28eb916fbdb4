"""The sentences about a result, shared by the terminal and the report."""

import os
import shlex
from statistics import median

from specstop.analysis.results import FitResult, ScanResult
from specstop.analysis.survey import SurveyResult
from specstop.checkpoints.selection import MatrixInfo
from specstop.dynamics.rules import Status
from specstop.render.text import number, percent, plural, signed, span

INDICATOR = "d* − d̃"
NEXT_IF_INCONCLUSIVE = {
    "too_few_checkpoints": "Save checkpoints more often, or scan again later.",
    "indicator_never_positive": "Try --x-min auto, or the default rule.",
    "not_reshaped": "Decide by validation loss: the method is for training from scratch.",
}
PHASE_MEANINGS = {"I": "exploration", "II": "stable heavy tail", "III": "saturation"}


def describe_run(result: FitResult) -> str:
    text = plural(len(result), "checkpoint")
    first, last = result[0].position, result[-1].position
    if first is not None:
        text += f", {result.unit}{'s' * (first != last)} {span(first, last)}"
    return text + (f", {len(result.skipped)} skipped" if result.skipped else "")


def describe_matrix(matrix: MatrixInfo) -> str:
    key = "" if matrix.name == matrix.key else f" = {matrix.key}"
    cut = f", {matrix.slice}" + " (assumed)" * bool(matrix.assumed) if matrix.slice else ""
    part = " (V of a fused tensor)" if matrix.slice and matrix.name[-1] == "v" else ""
    return f"{matrix.name}{key}{cut}{part}, {shape(matrix)}"


def shape(matrix: MatrixInfo) -> str:
    return "×".join(map(str, matrix.shape))


def headline(result: ScanResult) -> str:
    verdict = result.verdict
    if verdict.should_stop:
        return f"STOP at {result.unit} {verdict.position}"
    if verdict.status is Status.CONTINUE and verdict.position is not None:
        return f"CONTINUE; the best so far is {result.unit} {verdict.position}"
    return verdict.status.upper()


def recommended_path(result: ScanResult) -> str | None:
    """As the user would type it. A log does not know where its checkpoints lie."""
    path = result.verdict.path
    in_folder = path and ("://" in result.run or os.path.isdir(result.run)) and result.run != "."
    return f"{result.run}/{path}" if in_folder else path


def evidence(result: ScanResult) -> list[str]:
    lines = []
    row = result.at(result.verdict.position) if result.verdict.position is not None else None
    if row and row.indicator:
        found = row.indicator
        among = f"{result.unit}s {span(*result.window)}" if result.window else "the run"
        lines.append(
            f"Indicator {signed(found.value)} (d* {found.threshold:.3f}, d̃ {found.ks:.3f}, "
            f"α {found.alpha:.2f}), the best of {among}."
        )
    if result.peak:
        peak = result.peak
        where = "this checkpoint" if peak.position is None else f"{result.unit} {peak.position}"
        remark = "" if peak.value > 0 else ", never positive"
        lines.append(
            f"The paper's peak: {where} ({signed(peak.value)} at x_min {peak.x_min:.3g}{remark})."
        )
    else:
        lines.append("The paper's peak: none, as no tail is long enough at its x_min.")
    if not any(row.fit for row in result):
        lines.append(f"No checkpoint has a fit: {result[-1].no_fit}.")
    if found_metric := validation(result):
        lines.append(found_metric)
    return lines


def validation(result: ScanResult) -> str | None:
    if (found := result.validation) is None:
        return None
    best = f"{number(found.best, 4)} at {result.unit} {found.best_position:.10g}"
    if found.value is None:
        return f"The best {found.metric} is {best}."
    off = "" if found.regret is None else f"{percent(found.regret, 1)} from "
    about = "about " * found.interpolated
    return f"{found.metric} there is {about}{number(found.value, 4)}, {off}the best ({best})."


def next_step(result: ScanResult) -> str:
    verdict = result.verdict
    if verdict.should_stop and result.settings.rule == "peak":  # a later peak can always come
        return "End the job and keep this checkpoint."
    if verdict.should_stop:
        return (
            f"End the job and keep this checkpoint (known since {result.unit} {verdict.known_at})."
        )
    if verdict.status is Status.CONTINUE:
        return "Keep training and scan again, or follow the job with `specstop watch`."
    return NEXT_IF_INCONCLUSIVE.get(
        verdict.reason_code, "Decide by validation loss, or try other matrices: `specstop survey`."
    )


def phase_table(result: ScanResult) -> tuple[list[str], list[list[str]]]:
    header = ["phase", f"{result.unit}s", "median α", "x_min", INDICATOR, "heavy-tailed"]
    rows = []
    for phase in result.phases:
        own = [row for row in result if row.phase == phase.phase]
        fits = [row.fit for row in own if row.fit]
        values = [row.indicator.value for row in own if row.indicator]
        rows.append(
            [
                f"{phase.phase:<3} {PHASE_MEANINGS[phase.phase]}",
                span(phase.first, phase.last),
                number(median(fit.alpha for fit in fits) if fits else None),
                number(median(fit.x_min for fit in fits) if fits else None),
                signed(median(values) if values else None),
                f"{sum(fit.heavy_tailed for fit in fits)} of {len(own)}",
            ]
        )
    return header, rows


def checkpoint_table(result: ScanResult) -> tuple[list[str], list[list[object]]]:
    header = [result.unit, "phase", "α", "x_min", "n_tail", "heavy", "d*", "d̃", INDICATOR]
    rows: list[list[object]] = []
    for row in result:
        if (fit := row.fit) is None:
            rows.append([row.position, row.phase, f"no fit: {row.no_fit}"])
            continue
        found = row.indicator
        fixed = (
            [number(found.threshold), number(found.ks), signed(found.value)]
            if found
            else [None] * 3
        )
        free = [number(fit.alpha), number(fit.x_min), fit.n_tail, yes_no(fit.heavy_tailed)]
        rows.append([row.position, row.phase, *free, *fixed])
    return header, rows


def yes_no(value: bool) -> str:
    return "yes" if value else "no"


def ranking_table(result: SurveyResult) -> tuple[list[str], list[list[object]]]:
    header = ["rank", "matrix", "verdict", result.unit, "heavy-tailed", "unsteadiness", "last α"]
    rows: list[list[object]] = []
    for entry in result.matrices:
        verdict, fit = entry.scan.verdict, entry.scan[-1].fit
        figures = [
            percent(entry.heavy_share),
            number(entry.unsteadiness),
            number(fit.alpha if fit else None),
        ]
        rows.append([entry.rank, entry.name, verdict.status, verdict.position, *figures])
    return header, rows


def survey_findings(result: SurveyResult) -> list[str]:
    lines, count, agreement = [], len(result.matrices), result.agreement
    if result.default:
        lines.append(f"The default, {result.default.name}, ranks {result.default.rank} of {count}.")
    else:
        lines.append("The default matrix is not among those ranked.")
    lines.append(
        f"Verdicts: {agreement.stop} stop, {agreement.continue_} continue, "
        f"{agreement.inconclusive} inconclusive."
    )
    if agreement.stop:
        lines[-1] += (
            f" The stops lie at {result.unit}s {span(agreement.earliest, agreement.latest)}, "
            f"with a median of {agreement.median}."
        )
    return lines


def command(name: str, run: object, options: dict[str, object]) -> str:
    """A command line with the options that affect results; none of them holds a credential."""
    words = ["specstop", name, str(run)]
    for option, value in options.items():
        if value not in (None, False) and option not in (
            "log",
            "jobs",
            "scheduler",
            "device",
            "progress",
        ):
            words += [f"--{option.replace('_', '-')}", *([] if value is True else [str(value)])]
    return shlex.join(words)
