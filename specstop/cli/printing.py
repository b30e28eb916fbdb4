"""Printing: results, warnings and progress."""

import io
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from specstop.errors import OptionError, OutputError
from specstop.views.text import labelled

if TYPE_CHECKING:
    from specstop.commands.results import FitResult

LISTED_SKIPS = 10


def given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value not in (None, ())}


class Output:
    """Takes the output options from a command's options and checks them before any work."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.json, self.csv = options.pop("as_json"), options.pop("as_csv")
        self.plot: str | None = options.pop("plot", None)
        if self.json and self.csv:
            raise OptionError("--json and --csv exclude each other.", "choose one.")
        if self.plot is not None:
            from specstop.views.output import FIGURES, check_output

            check_output(self.plot, FIGURES)

    def show(
        self,
        lines: Callable[[], list[str]],
        document: Callable[[], dict[str, Any]],
        rows: Callable[[], Iterable[dict[str, object]]],
    ) -> None:
        from specstop.views import documents, spreadsheet

        if self.json:
            emit(documents.dumps(document()) + "\n")
        elif self.csv:
            emit(spreadsheet.dumps(rows()))
        else:
            emit("\n".join(lines()) + "\n")

    def draw(self, result: object) -> None:
        if self.plot:
            from specstop.views.figures.style import save
            from specstop.views.notebook import drawing

            save(drawing(result), self.plot)


def emit(text: str) -> None:
    try:
        click.echo(text, nl=False)
    except BrokenPipeError:
        raise
    except OSError as error:
        sys.stdout = io.StringIO()  # or Python would try the rest again as it exits
        raise OutputError(
            f"standard output cannot be written: {error.strerror}.", "send it where there is room."
        ) from None


def tell(label: str, text: str) -> None:
    click.echo(labelled(label, text), err=True)


def skips(results: "Sequence[FitResult]") -> list[str]:
    """The skipped files of some results, each once."""
    lines = list(
        dict.fromkeys(f"Skipped {s.path}: it {s.reason}." for r in results for s in r.skipped)
    )
    if len(lines) > LISTED_SKIPS:
        lines[LISTED_SKIPS:] = [f"Skipped {len(lines) - LISTED_SKIPS} more; --json lists them all."]
    return lines


def notices(results: "Sequence[FitResult]") -> list[str]:
    """Their skipped files, then their warnings, each once."""
    return skips(results) + list(dict.fromkeys(w for result in results for w in result.warnings))


def warn(texts: Iterable[str]) -> None:
    for text in texts:
        tell("warning", text)


@contextmanager
def progress_bar(what: str) -> Iterator[Callable[[int, int], None] | None]:
    """A bar on standard error while the work lasts, if that is a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(what, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
