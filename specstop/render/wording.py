"""The sentences about a result, shared by the terminal and the report."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING

from specstop.analysis.results import FitResult, ScanResult
from specstop.render.text import number, percent, plural, signed, span
from specstop.rules.verdict import Status
from specstop.weights.selection import MatrixInfo

if TYPE_CHECKING:
    from specstop.analysis.survey import SurveyResult

INDICATOR = "indicator"
EVIDENCE = {"window": "Spectrum", "loss": "Training loss"}
LIMITS_OF_TRUST = (
    "If you have validation data, use it: early stopping by validation loss does better.",
    "Memorising shows only after two passes, in a loss that is logged several times a pass. "
    "A model can overfit without that sign, and can go on improving with it.",
    "The data must be shuffled for each pass: a fixed order can look like memorising.",
    "A stop from the spectrum alone marks a plateau, not overfitting.",
    "We tested small models and small public projects. Run `backtest` on your own runs before "
    "you let it stop a job.",
)
PHASE_MEANINGS = {"I": "exploration", "II": "stable heavy tail", "III": "saturation"}


def describe_run(result: FitResult) -> str:
    if not len(result):
        return "a training record alone"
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
    if result.finished:
        keep = "" if verdict.position is None else f"; keep {result.unit} {verdict.position}"
        return f"FINISHED{keep}" if verdict.status is Status.CONTINUE else "FINISHED; INCONCLUSIVE"
    if verdict.status is Status.CONTINUE and verdict.position is not None:
        return f"CONTINUE; the best so far is {result.unit} {verdict.position}"
    return verdict.status.upper()


def recommended_path(result: ScanResult) -> str | None:
    """As the user would type it. A log does not know where its checkpoints lie."""
    path = result.verdict.path
    in_folder = path and ("://" in result.run or os.path.isdir(result.run)) and result.run != "."
    return f"{result.run}/{path}" if in_folder else path


def papers_findings(result: ScanResult) -> list[str]:
    if not len(result):
        return []
    if not any(row.fit for row in result):
        return [f"No checkpoint has a fit: {result[-1].no_fit}."]
    lines, second = [], [row for row in result if row.phase == "II"]
    if second and sum(bool(row.fit and row.fit.heavy_tailed) for row in second) < len(second) / 2:
        lines.append(
            "Phase II means a steady α below 3. The last column is Algorithm 1's stricter test, "
            "which a short or cut-off tail fails."
        )
    if peak := result.peak:
        where = "this checkpoint" if peak.position is None else f"{result.unit} {peak.position}"
        remark = "" if peak.value > 0 else ", never positive"
        value = f"indicator {signed(peak.value)} at x_min {peak.x_min:.3g}{remark}"
        return [*lines, f"The paper's peak: {where} ({value})."]
    return [*lines, "The paper's peak: none, as no tail is long enough at its x_min."]


def evidence(result: ScanResult) -> list[str]:
    """What each kind of evidence says alone. A reason that is the verdict's is not repeated."""
    lines = []
    for rule, own in result.evidence.items():
        if own.reason_code == "too_few_checkpoints" and not len(result):
            lines.append(f"{EVIDENCE[rule]}: none, as there are no weights.")
            continue
        says = f"stop at {result.unit} {own.position}" if own.should_stop else own.status
        why = "" if own.reason == result.verdict.reason else f" {own.reason}"
        lines.append(f"{EVIDENCE[rule]}: {says}.{why}")
    if training := result.training:
        files = ", ".join(_within(path, result.run) for path in training.source.split(", "))
        order = [training.columns.get(meaning) for meaning in ("loss", "step", "epoch", "lr")]
        lines.append(f"Read from {files}: {', '.join(filter(None, order))}.")
    return lines


def _within(path: str, run: str) -> str:
    return path.removeprefix(f"{run}/")


def about_choice(result: ScanResult) -> list[str]:
    """The figures of the checkpoint that the verdict names."""
    lines, position = [], result.verdict.position
    row = result.at(position) if position is not None else None
    if (
        row
        and (found := row.indicator)
        and (result.window or result.verdict.reason_code.startswith("peak"))
    ):
        among = f"{result.unit}s {span(*result.window)}" if result.window else "the run"
        lines.append(
            f"Indicator at {result.unit} {position}: {signed(found.value)} (α {found.alpha:.2f}), "
            f"the largest of {among}."
        )
    if metric := result.validation:
        best = f"{number(metric.best, 4)} at {result.unit} {metric.best_position:.10g}"
        extreme = "lowest" if metric.goal == "min" else "highest"
        if metric.value is not None:
            off = "" if metric.regret is None else f"{percent(metric.regret, 1)} from "
            value = "about " * metric.interpolated + number(metric.value, 4)
            here = f"{metric.metric} at {result.unit} {position}"
            text = f"{here} is {value}, {off}its {extreme} ({best})."
        else:
            text = f"The {extreme} {metric.metric} is {best}."
            if position is not None:
                text += f" At {result.unit} {position} it is NaN, or was not logged."
        own_file = not result.training or result.training.source != metric.source
        lines.append(text + f" From {_within(metric.source, result.run)}." * own_file)
    return lines


def next_step(result: ScanResult) -> str:
    verdict, metric, unit = result.verdict, result.validation, result.unit
    better = ""
    if metric and metric.better is not None:
        better = f"{unit} {metric.better}, which {metric.metric} shows to be clearly better"
    keep = better or (
        "this checkpoint"
        if len(result) or verdict.path
        else f"the checkpoint nearest to {unit} {verdict.position}"
    )
    known = (
        ""
        if verdict.known_at is None or verdict.reason_code == "peak_passed"
        else f" (stop known since {unit} {verdict.known_at})"
    )
    if result.finished and (better or verdict.position is not None):
        return f"The run has finished. Keep {keep}{known}."
    if verdict.should_stop:
        return f"End the job and keep {keep}{known}."
    if better:
        return f"Hold on to {better} than {unit} {verdict.position}."
    if verdict.status is Status.CONTINUE and not result.finished:
        return "Keep training and scan again, or follow the job with `specstop watch`."
    if (
        result.finished
        and verdict.reason_code.startswith("too_few_")
        and verdict.reason_code != "too_few_entries"
    ):
        return "The run has finished. Choose a checkpoint by validation loss."
    return "The run has finished. " * result.finished + verdict.advice


def yes_no(value: bool) -> str:
    return "yes" if value else "no"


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
    if result.winner is None:
        return [*lines, "No matrix gives a verdict, so none wins."]
    if result.winner is not result.default:
        lines.append(
            f"{result.winner.name} wins, but only the default's stops have been tested. Before you "
            "act on another's, run `specstop backtest` with that --matrix on past runs."
        )
    return lines


def command(name: str, runs: Sequence[object], options: dict[str, object]) -> str:
    """A command line with the options that affect results; none of them holds a credential."""
    words = ["specstop", name, *map(str, runs)]
    for option, value in options.items():
        if value not in (None, False) and option not in (
            "log",
            "jobs",
            "scheduler",
            "device",
            "progress",
        ):
            for each in value if isinstance(value, list | tuple) else [value]:
                words += [f"--{option.replace('_', '-')}", *([] if each is True else [str(each)])]
    return shlex.join(words)
