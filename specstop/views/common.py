"""What the views of fits and scans share."""

import shlex
from collections.abc import Sequence

from specstop.commands.results import Checkpoint, FitResult
from specstop.naming.targets import MatrixInfo
from specstop.spectral.tail import TailFit
from specstop.views.machine import SCHEMA, Document, Row, attributes_of, columns_of
from specstop.views.text import WIDTH, plural, shorten, span, wrap

LISTED_SKIPS = 10
CHECKPOINT_COLUMNS = ("path", "position", "epoch", "step", "n_eigenvalues", "lambda_max")


def heading(result: FitResult) -> list[str]:
    folders = {(row.path or "").rpartition("/")[0] for row in result}
    folder = folders.pop() if len(folders) == 1 else ""
    run = folder if result.run == "." and folder else "/".join(filter(None, (result.run, folder)))
    about = describe_run(result)
    matrix = wrap(describe_matrix(result.matrix), rest="  ") if len(result) else []
    return [f"{shorten(run, WIDTH - len(about) - 2)}: {about}", *matrix]


def describe_run(result: FitResult) -> str:
    if not len(result):
        return (
            "judged without its spectrum"
            if getattr(result, "scores", ())
            else "judged by the trainer's log alone"
        )
    text = plural(len(result), "checkpoint")
    first, last = result[0].position, result[-1].position
    if first is not None:
        text += f", {result.unit}{'' if first == last else 's'} {span(first, last)}"
    return text + (f", {len(result.skipped)} skipped" if result.skipped else "")


def describe_matrix(matrix: MatrixInfo) -> str:
    key = "" if matrix.name == matrix.key else f" = {matrix.key}"
    assumed = " (assumed)" if matrix.assumed else ""
    cut = f", {matrix.slice}{assumed}" if matrix.slice else ""
    part = " (V of a fused tensor)" if matrix.slice and matrix.name[-1] == "v" else ""
    return f"{matrix.name}{key}{cut}{part}, {shape(matrix)}"


def shape(matrix: MatrixInfo) -> str:
    return "×".join(map(str, matrix.shape))


def yes_no(value: bool) -> str:
    return "yes" if value else "no"


def skips(results: Sequence[FitResult]) -> list[str]:
    """The skipped files of some results, each once."""
    lines = list(
        dict.fromkeys(f"Skipped {s.path}: it {s.reason}." for r in results for s in r.skipped)
    )
    if len(lines) > LISTED_SKIPS:
        lines[LISTED_SKIPS:] = [f"Skipped {len(lines) - LISTED_SKIPS} more; --json lists them all."]
    return lines


def skips_and_warnings(results: Sequence[FitResult]) -> list[str]:
    """Their skipped files, then their warnings, each once."""
    return skips(results) + list(dict.fromkeys(w for result in results for w in result.warnings))


def row_start(row: Checkpoint | None) -> Row:
    own = {name: getattr(row, name, None) for name in CHECKPOINT_COLUMNS}
    return own | columns_of(TailFit, row and row.fit)


def run_document(result: FitResult, checkpoints: list[Document], own: Document) -> Document:
    start = {
        "schema": SCHEMA,
        "run": result.run,
        "matrix": attributes_of(result.matrix) if len(result) else None,
        "unit": result.unit,
        "settings": attributes_of(result.settings),
        "checkpoints": checkpoints,
    }
    skipped = [attributes_of(each) for each in result.skipped]
    return start | own | {"frozen": result.frozen, "skipped": skipped, "warnings": result.warnings}


def checkpoint_start(row: Checkpoint) -> Document:
    return {name: getattr(row, name) for name in (*CHECKPOINT_COLUMNS, "no_fit")}


def command_line(name: str, runs: Sequence[object], options: dict[str, object]) -> str:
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
