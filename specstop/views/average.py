"""The view of a mean."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict

import click

from specstop.commands.average import AverageResult
from specstop.views.machine import Document, Row
from specstop.views.text import plural, span, wrap


def notices(result: AverageResult) -> Sequence[str]:
    return result.warnings


def _headline(result: AverageResult) -> str:
    count, where = len(result.checkpoints), span(result.start, result.end)
    where = f"{result.unit}{'' if result.start == result.end else 's'} {where}"
    what = f"the mean of {plural(count, 'checkpoint') if count else 'the checkpoints'}, {where}"
    if result.start == result.end:
        what = f"{result.checkpoints[0] if count else 'the checkpoint'} alone ({where})"
    return f"Wrote {result.output}: {what}." if result.output else f"Would write {what}."


def lines(result: AverageResult) -> list[str]:
    lines = [
        click.style(line, bold=True)
        for line in wrap(_headline(result), rest="  ", split_words=False)
    ]
    lines += wrap(result.reason, "  ")
    if len(result.checkpoints) > 1:
        first, *_, last = result.checkpoints
        lines += wrap(f"From {result.run}: {first} to {last}.", "  ", split_words=False)
    if len(set(result.weights)) > 1:
        lines += wrap("They are unevenly spaced, so each counts for the time since the last.", "  ")
    return lines


def document(result: AverageResult) -> Document:
    return asdict(result)


def rows(result: AverageResult) -> Iterable[Row]:
    """A row for each checkpoint of the mean."""
    shared = {name: getattr(result, name) for name in ("unit", "start", "end", "reason_code")}
    for path in result.checkpoints or [None]:
        yield {"path": path, **shared, "output": result.output}


def one_line(result: AverageResult) -> str:
    """For a trainer's log."""
    return " ".join([_headline(result), result.reason, *result.warnings])
