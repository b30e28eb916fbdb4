"""report: a scan as one self-contained HTML page."""

import base64
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack, overload

import jinja2
from matplotlib.figure import Figure

from specstop.analysis.options import Options
from specstop.commands.backtest import several
from specstop.commands.compare import CompareResult, compare
from specstop.commands.diff import DiffResult, compare_pair
from specstop.commands.results import Checkpoint, ScanResult
from specstop.commands.survey import SurveyResult
from specstop.commands.survey import survey as run_survey
from specstop.errors import SpecstopError
from specstop.keywords import PathLike, ScanOptions, public
from specstop.read.request import Request
from specstop.read.storage import locate
from specstop.read.weights import lora
from specstop.read.weights.pair import open_pair
from specstop.version import __version__
from specstop.views import diff as diffs
from specstop.views import tables, text, wording
from specstop.views.figures.fit import spectrum_figure
from specstop.views.figures.style import render
from specstop.views.notebook import drawing
from specstop.views.output import PAGES, check_output, write_output

QUICK_DIFF = 2e11  # multiplications for one set of Gram matrices; BERT-base has 1e11


@overload
def report(
    run: PathLike = ".",
    output: PathLike = "report.html",
    *,
    matrix: str | None = None,
    survey: bool = False,
    diff: bool = False,
    **options: Unpack[ScanOptions],
) -> ScanResult: ...
@overload
def report(
    run: list[PathLike] | tuple[PathLike, ...],
    output: PathLike = "report.html",
    *,
    matrix: str | None = None,
    survey: bool = False,
    diff: bool = False,
    **options: Unpack[ScanOptions],
) -> CompareResult: ...
@public
def report(
    run: PathLike | Sequence[PathLike] = ".",
    output: PathLike = "report.html",
    *,
    matrix: str | None = None,
    survey: bool = False,
    diff: bool = False,
    **options: Unpack[ScanOptions],
) -> ScanResult | CompareResult:
    """Write the page to `output`, and return the scan that it shows; for a list, the comparison."""
    check_output(output, PAGES)
    Request.of_one(matrix, "report")
    paths = several(run, Options.of(options))
    compared = compare(paths, matrix, **options)
    shared: dict[str, Any] = dict(options)
    sections = [
        (
            *_section(result, run_survey(path, **shared) if survey and len(result) else None),
            *_changes(result, Options.of(options), asked=diff),
        )
        for path, result in zip(paths, compared.runs, strict=True)
    ]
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
    given = {"matrix": matrix, **options, "survey": survey, "diff": diff, "output": output}
    page = template.render(
        sections=sections,
        compared=compared,
        compare_image=_image(drawing(compared)) if paths[1:] else None,
        wording=wording,
        tables=tables,
        diffs=diffs,
        version=__version__,
        command=wording.command("report", paths, given),
    )
    write_output(output, page.encode())
    return compared.runs[0] if isinstance(run, str | os.PathLike) else compared


def _section(result: ScanResult, ranking: SurveyResult | None) -> tuple[object, ...]:
    spectra = [(row, _image(partial(spectrum_figure, result, row))) for row in _typical(result)]
    return result, _image(drawing(result)), spectra, ranking, ranking and _image(drawing(ranking))


def _changes(
    result: ScanResult, options: Options, asked: bool
) -> tuple[DiffResult | None, str | None]:
    """The kept checkpoint against its base or the first one, with a figure; or why not."""
    paths = [row.path for row in result if row.path]
    if not paths or not (asked or len(paths) > 1 or lora.NOTE in result.warnings):
        return None, None
    root, read = locate(result.run), replace(options.read, glob=None, position_regex=None)
    kept = result.verdict.path if result.verdict.path not in (None, paths[0]) else paths[-1]
    base = read.base or (None if lora.NOTE in result.warnings else (root / paths[0]).path)
    try:
        with open_pair(base, (root / str(kept)).path, read) as pair:
            cost = sum(math.prod(t.shape) * min(t.shape) for t in pair.shared if pair.may_differ(t))
            if cost > QUICK_DIFF and not asked:
                return None, "For a model of this size, pass --diff to have this section."
            found = compare_pair(pair, replace(options, work=replace(options.work, scheduler=None)))
    except SpecstopError as error:
        return None, f"The checkpoints cannot be compared: {error.message}" if asked else None
    which = "The checkpoint to keep" if kept == result.verdict.path else "The last checkpoint"
    from_first = base and not read.base
    found = replace(found, tuned=which, base="the first one" if from_first else found.base)
    return found, _image(drawing(found))


def _image(draw: Callable[[], Figure]) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(render(draw, "svg")).decode()


def _typical(result: ScanResult) -> list[Checkpoint]:
    """The middle checkpoint of each phase."""
    stretches = ([row for row in result if row.phase == phase.phase] for phase in result.phases)
    return [rows[(len(rows) - 1) // 2] for rows in stretches]
