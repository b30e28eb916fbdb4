"""Options and printing that the commands have in common."""

import io
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import click

from specstop.errors import OptionError, OutputError
from specstop.render.text import labelled
from specstop.settings import GOALS, PATIENCE, RULES

if TYPE_CHECKING:
    from specstop.analysis.results import FitResult

F = TypeVar("F", bound=Callable[..., Any])
LISTED_SKIPS = 10


def group(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def apply(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def _x_min(ctx: click.Context, param: click.Parameter, text: str | None) -> float | str | None:
    if text is None or text.lower() == "auto":
        return text and "auto"
    try:
        return float(text)
    except ValueError:
        raise OptionError(f"--x-min is {text!r}.", "give a number above 0, or auto.") from None


def option(name: str, metavar: str, help: str, **more: Any) -> Callable[[F], F]:
    return click.option(name, name[2:].replace("-", "_"), metavar=metavar, help=help, **more)


def matrix_option(patterns: bool = False) -> Callable[[F], F]:
    more = " * matches several." * patterns
    return option(
        "--matrix",
        "NAME",
        f"A name or tensor key.{more} [default: the first V that trains, as en.0.s.a.v]",
    )


def x_min_option(help: str) -> Callable[[F], F]:
    return option("--x-min", "X|auto", help, callback=_x_min)


# An option that is left out is None, and the library's default applies.
tail_options = group(
    option("--p-threshold", "P", "Heavy-tailed needs p below this. [default: 0.1]", type=float),
    option("--min-tail", "N", "The fewest eigenvalues in a tail. [default: 10]", type=int),
)
indicator_options = group(
    x_min_option("The indicator's threshold. [default: auto; 0.1 for the paper's peak]"),
    option("--C", "C", "The constant in d* = C / sqrt(n). [default: 2]", type=float),
    tail_options,
)
rule_options = group(
    option(
        "--rule",
        "RULE",
        "auto, loss, window, or the paper's peak. [default: auto]",
        type=click.Choice(RULES),
    ),
    indicator_options,
)
patience_option = option(
    "--patience", "N", f"Checkpoints that a peak must stand, live. [default: {PATIENCE}]", type=int
)
record_options = group(
    option(
        "--metrics",
        "FILE",
        "The trainer's log, if it is not found; may be repeated.",
        multiple=True,
    ),
    option("--loss-column", "NAME", "The log's column for the training loss, or none."),
    option("--lr-column", "NAME", "That for the learning rate."),
    option("--step-column", "NAME", "That for the step."),
    option("--epoch-column", "NAME", "That for the epoch."),
    option("--steps-per-epoch", "N", "For a log that has no epochs.", type=float),
)
metrics_options = group(
    record_options,
    option("--metric", "NAME", "A column to compare with. [default: the validation loss]"),
    option("--metric-goal", "min|max", "Where its name does not say.", type=click.Choice(GOALS)),
)
read_options = group(
    option("--glob", "PATTERN", "Take these files or folders as the checkpoints."),
    option(
        "--position-regex",
        "REGEX",
        "Where a path has its position, as a group; name it epoch or step.",
    ),
    option("--within", "KEY", "The part of a nested file to read, such as ema."),
    option("--config", "PATH", "The model's config.json, where the run has none."),
    option("--heads", "N", "Attention heads, for a fused tensor.", type=int),
    option("--kv-heads", "N", "Key/value heads, for a fused tensor.", type=int),
    option("--layout", "stacked|per-head", "How a fused tensor holds Q, K and V."),
    option("--base", "DIR", "The base model of a LoRA adapter."),
)
work_options = group(
    read_options,
    option("--log", "FILE", "Keep the eigenvalues in this spectrum log, and reuse them."),
    option("--jobs", "N", "Worker threads. [default: all cores, within memory]", type=int),
    option("--scheduler", "ADDRESS", "Do the work on this Dask cluster."),
    option("--device", "DEVICE", "Solve through torch on this device, such as cuda."),
)
format_options = group(
    click.option("--json", "as_json", is_flag=True, help="Print JSON."),
    click.option("--csv", "as_csv", is_flag=True, help="Print CSV."),
)
plot_option = option("--plot", "FILE", "Draw the figure to a .png, .svg or .pdf file.")


def example(*lines: str) -> str:
    return "\b\nExample:\n" + "\n".join(f"  specstop {line}" for line in lines)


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
            from specstop.render.output import FIGURES, check_output

            check_output(self.plot, FIGURES)

    def show(
        self,
        lines: Callable[[], list[str]],
        document: Callable[[], dict[str, Any]],
        rows: Callable[[], Iterable[dict[str, object]]],
    ) -> None:
        from specstop.render import documents, spreadsheet

        if self.json:
            emit(documents.dumps(document()) + "\n")
        elif self.csv:
            emit(spreadsheet.dumps(rows()))
        else:
            emit("\n".join(lines()) + "\n")

    def draw(self, result: object) -> None:
        if self.plot:
            from specstop.render.figures.style import save
            from specstop.render.notebook import drawing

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
