"""Plain text for an 80-column terminal: tables, wrapping, numbers and harmless names."""

import shutil
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any
from unicodedata import category

WIDTH = 80
NONE = "–"
Grid = tuple[list[str], list[list[Any]]]  # a table's header and rows


def columns() -> int:
    """The terminal's width, for tables of long names. Sentences stay within WIDTH."""
    return max(WIDTH, shutil.get_terminal_size((WIDTH, 24)).columns)


def safe(text: object) -> str:
    """Text from a file with its control codes spelled out."""
    return "".join(
        c if c.isprintable() or category(c) == "Zs" else ascii(c)[1:-1] for c in str(text)
    )


def wrap(
    text: str, first: str = "", rest: str | None = None, split_words: bool = True
) -> list[str]:
    return textwrap.wrap(
        safe(text),
        WIDTH,
        initial_indent=first,
        subsequent_indent=" " * len(first) if rest is None else rest,
        break_long_words=split_words,
        break_on_hyphens=False,
    )


def labelled(label: str, text: str) -> str:
    """A message for standard error. Paths stay whole, so that they can be copied."""
    indent = " " * max(7, len(label) + 2)
    first, *others = text.split("\n")
    lines = wrap(first, f"{label}:".ljust(len(indent)), indent, split_words=False)
    for line in others:
        start = indent + "  " * line.startswith(" ")
        flag = line.startswith("  --")  # to be pasted, so it stays on one line
        lines += [start + safe(line.strip())] if flag else wrap(line.strip(), start, None, False)
    return "\n".join(lines)


def shorten(text: object, width: int) -> str:
    """Keep the end, where paths and keys differ."""
    shown = safe(text)
    return shown if len(shown) <= width else "…" + shown[1 - width :]


def number(value: float | None, digits: int = 3) -> str:
    if value is None:
        return NONE
    return f"{value:#.{digits}g}".replace(".e", "e").rstrip(".")


def interval(ends: tuple[float, float]) -> str:
    return f"{number(ends[0])}–{number(ends[1])}"


def signed(value: float | None) -> str:
    return NONE if value is None else f"{value:+.3f}"


def probability(value: float) -> str:
    return "<.001" if value < 0.001 else f"{value:.3f}"


def percent(value: float | None, decimals: int = 0) -> str:
    return NONE if value is None else f"{value:.{decimals}%}"


def span(first: object, last: object) -> str:
    return NONE if first is None else str(first) if first == last else f"{first}–{last}"


def plural(count: int, noun: str, nouns: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else nouns or noun + 's'}"


def named_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    """A table whose first column, of names, takes the room that the others leave."""
    rest = max(map(len, table(header[1:], [row[1:] for row in rows], left=0, gap="  ")))
    room = max(16, columns() - rest - 2)
    return table(header, [[shorten(row[0], room), *row[1:]] for row in rows], gap="  ")


def table(
    header: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1, gap: str = ""
) -> list[str]:
    """The first `left` columns align left. A row shorter than the header ends in a remark."""
    cells = [[NONE if cell is None else safe(cell) for cell in row] for row in (header, *rows)]
    full = [row for row in cells if len(row) == len(header)]
    widths = [max(map(len, column)) for column in zip(*full, strict=True)]
    gap = gap or ("  " if sum(widths) + 2 * len(widths) <= WIDTH else " ")
    lines = []
    for row in cells:
        padded = [
            cell + pad if i < left or (len(row) < len(header) and i == len(row) - 1) else pad + cell
            for i, (cell, width) in enumerate(zip(row, widths, strict=False))
            for pad in [" " * (width - len(cell))]
        ]
        line = gap.join(padded).rstrip()
        lines += wrap(line, rest="    ") if len(row) < len(header) else [line]
    return lines
