"""The view of a list of matrices."""

from collections.abc import Iterable, Sequence

from specstop.commands.matrices import Listed
from specstop.errors import OptionError
from specstop.naming.keys import NAME
from specstop.views.common import shape
from specstop.views.machine import Document, Row, attributes_of, grid_of, shape_cell
from specstop.views.text import WIDTH, Grid, safe, table, wrap


def notices(listed: Sequence[Listed]) -> list[str]:
    assumed = dict.fromkeys(f"Assumed: {m.assumed}." for m in listed if m.assumed)
    return [*assumed, *[matrix.problem for matrix in listed if matrix.problem][:1]]


def lines(listed: Sequence[Listed]) -> list[str]:
    """Keys stay whole so that they can be copied; a row that is too long takes a second line."""
    rows = [(m.name if NAME.fullmatch(m.name) else None, shape(m), m.dtype) for m in listed]
    header, *starts = table(("name", "shape", "dtype"), rows, left=3)
    indent = max(map(len, (header, *starts))) + 2
    lines = [header.ljust(indent) + "key and slice"]
    for start, m in zip(starts, listed, strict=True):
        key = m.key if NAME.fullmatch(m.name) else m.name  # which then ends in its part, as in :v
        cut = f" [{m.slice}{', assumed' if m.assumed else ''}]" if m.slice else ""
        text = safe(key + cut + (" [unreadable]" if m.problem else ""))
        if indent + len(text) <= WIDTH:
            lines.append(start.ljust(indent) + text)
        else:
            lines += [start, *wrap(text, "  ")]
    return lines


def summary(listed: Sequence[Listed]) -> tuple[str, Grid]:
    return "", grid_of(rows(listed))


def document(listed: Sequence[Listed]) -> Document:
    return {"matrices": [attributes_of(matrix) for matrix in listed]}


def rows(listed: Sequence[Listed]) -> Iterable[Row]:
    return (vars(matrix) | {"shape": shape_cell(matrix)} for matrix in listed)


def figure(listed: Sequence[Listed]) -> None:
    raise OptionError("a list of matrices has no figure.", "plot fit(path, all=True).")
