"""report: a scan as one self-contained HTML page."""

import base64
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Unpack

import jinja2
from matplotlib.figure import Figure

from specstop.analysis.options import Options
from specstop.analysis.results import Checkpoint, ScanResult
from specstop.analysis.scan import scan
from specstop.analysis.survey import survey as run_survey
from specstop.checkpoints.selection import is_pattern
from specstop.checkpoints.storage import PathLike
from specstop.errors import OptionError
from specstop.render import text, wording
from specstop.render.figures.fit import spectrum_figure
from specstop.render.figures.scan import scan_figure
from specstop.render.figures.style import render
from specstop.render.figures.survey import survey_figure
from specstop.render.output import PAGES, check_output, write_output
from specstop.version import __version__


def report(
    run: PathLike = ".",
    output: PathLike = "report.html",
    *,
    matrix: str | None = None,
    survey: bool = False,
    metrics: PathLike | None = None,
    metric: str | None = None,
    **options: Unpack[Options],
) -> ScanResult:
    """Write the page to `output`, and return the scan that it shows."""
    check_output(output, PAGES)
    if is_pattern(matrix):
        raise OptionError(
            "a report is about one matrix.", "name one, and add --survey for the rest."
        )
    result: ScanResult = scan(run, matrix, metrics=metrics, metric=metric, **options)
    ranking = run_survey(run, **options) if survey else None
    given = {"matrix": matrix, "metrics": metrics, "metric": metric, **options}
    default = ranking.default.name if ranking and ranking.default else None

    template = jinja2.Template(
        Path(__file__).with_name("report.html.j2").read_text("utf-8"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: (
            value
            if hasattr(value, "__html__")
            else text.NONE
            if value is None
            else text.safe(value)
        ),
    )
    page = template.render(
        result=result,
        ranking=ranking,
        wording=wording,
        version=__version__,
        command=wording.command("report", run, given | {"survey": survey, "output": output}),
        scan_image=_image(partial(scan_figure, result)),
        spectra=[(row, _image(partial(spectrum_figure, result, row))) for row in _typical(result)],
        survey_image=ranking
        and _image(partial(survey_figure, [entry.scan for entry in ranking.matrices], default)),
    )
    write_output(output, page.encode())
    return result


def _image(draw: Callable[[], Figure]) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(render(draw, "svg")).decode()


def _typical(result: ScanResult) -> list[Checkpoint]:
    """The middle checkpoint of each phase."""
    stretches = ([row for row in result if row.phase == phase.phase] for phase in result.phases)
    return [rows[(len(rows) - 1) // 2] for rows in stretches]
