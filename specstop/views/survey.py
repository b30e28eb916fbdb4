"""The view of a survey. `command` is one that shows the winner's tail."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from specstop.commands.survey import SurveyResult
from specstop.views.common import heading, skips
from specstop.views.machine import Document, Row, attributes_of
from specstop.views.scans import plateau_note
from specstop.views.text import Grid, number, percent, safe, shorten, span, table, wrap
from specstop.views.verdict import verdict_document

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def notices(result: SurveyResult) -> list[str]:
    return [*skips([entry.scan for entry in result.matrices]), *result.warnings]


def lines(result: SurveyResult, command: str | None) -> list[str]:
    lines = []
    if result.matrices:
        header, rows = ranking_table(result)
        rows = [[row[0], shorten(row[1], 18), *row[2:]] for row in rows]
        lines = [heading(result.matrices[0].scan)[0], "", *table(header, rows, left=3), ""]
        lines += wrap(
            "Over the later half of the run: how often each is heavy-tailed, then how much "
            "α and x_min jump between checkpoints."
        )
        for entry in result.matrices:
            if len(entry.name) > 18:
                lines += wrap(entry.name, f"{entry.rank}: ")
        lines += [line for text in survey_findings(result) for line in wrap(text)]
    for entry_left_out in result.unfitted:
        lines += wrap(f"Not ranked, {entry_left_out.name}: {entry_left_out.reason}", rest="  ")
    lines += plateau_note([entry.scan for entry in result.matrices])[1:]
    return lines + (["", "See the winner's tail:", f"  {safe(command)}"] if command else [])


def ranking_table(result: SurveyResult) -> Grid:
    header = ["rank", "matrix", "verdict", result.unit, "heavy-tailed", "jumps", "last α"]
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
    heavy = result.heavy_tailed
    lines.append(
        f"Heavy-tailed at the last checkpoint: {len(heavy)} of {count}"
        + (f", {', '.join(heavy)}." if 0 < len(heavy) < count else ".")
    )
    if result.default:
        lines.append(f"The default, {result.default.name}, ranks {result.default.rank} of {count}.")
    else:
        lines.append("The default matrix is not among those ranked.")
    lines.append(
        f"Verdicts: {agreement.stop} stop, {agreement.continue_} continue, "
        f"{agreement.inconclusive} inconclusive."
    )
    if agreement.stop and agreement.earliest == agreement.latest:
        lines[-1] += f" The stop is at {result.unit} {agreement.median}."
    elif agreement.stop:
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


def summary(result: SurveyResult) -> tuple[str, Grid]:
    return result.run, ranking_table(result)


def document(result: SurveyResult) -> Document:
    skipped = dict.fromkeys(s for entry in result.matrices for s in entry.scan.skipped)
    return {
        "run": result.run,
        "unit": result.unit,
        "settings": attributes_of(result.settings),
        "matrices": [
            vars(entry.scan.matrix)
            | {
                "rank": entry.rank,
                "heavy_share": entry.heavy_share,
                "unsteadiness": entry.unsteadiness,
                "verdict": verdict_document(entry.scan.verdict),
                "positions": [row.position for row in entry.scan],
                "alpha": [row.fit and row.fit.alpha for row in entry.scan],
                "x_min": [row.fit and row.fit.x_min for row in entry.scan],
                "heavy_tailed": [row.fit and row.fit.heavy_tailed for row in entry.scan],
            }
            for entry in result.matrices
        ],
        "unfitted": [attributes_of(entry) for entry in result.unfitted],
        "default": result.default and {"name": result.default.name, "rank": result.default.rank},
        "agreement": {name.rstrip("_"): value for name, value in vars(result.agreement).items()},
        "heavy_tailed": result.heavy_tailed,
        "winner": result.winner and result.winner.name,
        "command": None,
        "skipped": [attributes_of(s) for s in skipped],
        "warnings": result.warnings,
    }


def rows(result: SurveyResult) -> Iterable[Row]:
    names = ("rank", "name", "key", "heavy_share", "unsteadiness", "status", "position", "reason")
    heavy = set(result.heavy_tailed)
    for entry in result.matrices:
        verdict = entry.scan.verdict
        own = (entry.rank, entry.name, entry.scan.matrix.key, entry.heavy_share, entry.unsteadiness)
        yield dict(
            zip(names, (*own, verdict.status, verdict.position, verdict.reason), strict=True),
            heavy_tailed=entry.name in heavy,
        )
    for unfitted in result.unfitted:
        yield dict.fromkeys([*names, "heavy_tailed"]) | vars(unfitted)


def figure(result: SurveyResult) -> "Figure":
    from specstop.views.figures.survey import survey_figure

    return survey_figure(
        [entry.scan for entry in result.matrices], result.default.name if result.default else None
    )
