"""Validation metrics from CSV files and trainer_state.json. No verdict ever sees them."""

import csv
import json
import math
import re
from dataclasses import dataclass
from typing import Any

from specstop.checkpoints.storage import Location, cause
from specstop.errors import CheckpointError, MetricsError

EPOCHS, STEPS = ("epoch", "epochs"), ("step", "steps", "global_step", "iteration", "iter")
VALIDATION = r"(?:val|valid|validation|eval|dev)"
VALIDATION_LOSS = re.compile(rf"{VALIDATION}_?loss(_epoch)?|loss_{VALIDATION}")
HIGHER_IS_BETTER = re.compile(r"(?<![a-z])(acc|accuracy|bleu|rouge\w*|f1|auc|chrf|top\d|score)\b")
MISSING = ("", "nan", "na", "n/a", "#n/a", "none", "null", "-", "–", "—")
POSITIONS = ("epoch", "step")
TITLE_ROWS = 20

Row = dict[str, float]


class NoSuchMetricError(MetricsError):
    """The file is sound, but lacks the column."""


@dataclass(frozen=True)
class Table:
    """Numeric columns by plain name (`val_loss`); `epoch` and `step` are among them."""

    source: str
    rows: list[Row]
    unreadable: dict[str, str]  # for a column, its first cell that is not a number

    @property
    def columns(self) -> list[str]:
        names = dict.fromkeys([*(name for row in self.rows for name in row), *self.unreadable])
        return [name for name in names if name not in POSITIONS]

    def pick(self, metric: str | None) -> str:
        """The column that --metric names, or the validation loss."""
        wanted = re.compile(re.escape(plain_name(metric))) if metric else VALIDATION_LOSS
        name = next((name for name in self.columns if wanted.fullmatch(name)), None)
        if name is None:
            raise NoSuchMetricError(
                f"{self.source} has no values for {metric or 'a validation loss'}.",
                f"pass --metric with one of: {', '.join(self.columns[:15]) or 'none found'}.",
            )
        if name in self.unreadable:
            raise MetricsError(
                f"{self.source}, {self.unreadable[name]} is not a number.",
                "correct that cell, or leave it empty.",
            )
        return name


def plain_name(text: str) -> str:
    name = re.sub(r"[\W_]+", "_", text.lower()).strip("_")
    return "epoch" if name in EPOCHS else "step" if name in STEPS else name


def higher_is_better(name: str) -> bool:
    return "loss" not in name and bool(HIGHER_IS_BETTER.search(name.replace("_", " ")))


def find_metrics(folders: list[Location]) -> Location | None:
    names = ("metrics.csv", "trainer_state.json")
    return next((f / name for f in folders for name in names if (f / name).is_file()), None)


def read_metrics(location: Location) -> Table:
    try:
        data = location.read_bytes()
        text = data.decode(json.detect_encoding(data), errors="replace")
        is_json = text.lstrip().startswith(("{", "["))
        table = _from_json(str(location), text) if is_json else _from_csv(str(location), text)
    except (OSError, ValueError, csv.Error, RecursionError, CheckpointError) as error:
        raise MetricsError(
            f"{location} cannot be read as metrics: {cause(getattr(error, 'message', error))}.",
            "give --metrics a trainer_state.json, or a CSV file with an epoch or step column.",
        ) from None
    return table


def _from_json(source: str, text: str) -> Table:
    document: Any = json.loads(text)
    history = document.get("log_history") if isinstance(document, dict) else document
    if not isinstance(history, list):
        raise ValueError("it has no log_history")
    rows = [
        {
            plain_name(name): float(value)
            for name, value in entry.items()
            if type(value) in (int, float) and abs(value) < 1e300
        }
        for entry in history
        if isinstance(entry, dict)
    ]
    return Table(source, rows, {})


def _header(lines: list[str]) -> tuple[int, str, list[str]]:
    """The line, separator and names of the widest early row that names an epoch or step."""
    found = []
    for index, line in enumerate(lines[:TITLE_ROWS]):
        below = "".join(lines[index + 1 : index + 2])
        # Spaces separate columns only where the next row has as many; otherwise this is a title.
        spaced = [" "] if len(line.split()) == len(below.split()) else []
        for separator in [mark for mark in ",;\t|" if mark in line] or spaced:
            names = [plain_name(cell) for cell in next(_cells([line], separator), [])]
            if len(names) > 1 and set(POSITIONS) & set(names):
                found.append((index, separator, names))
    if not found:
        raise ValueError("no row names an epoch or step column")
    return max(found, key=lambda header: sum(map(bool, header[2])))


def _from_csv(source: str, text: str) -> Table:
    lines = text.splitlines()
    top, separator, names = _header(lines)
    rows: list[Row] = []
    unreadable: dict[str, str] = {}
    for number, cells in enumerate(_cells(lines[top + 1 :], separator), top + 2):
        places = [cell for name, cell in zip(names, cells, strict=False) if name in POSITIONS]
        if not any(re.match(r"['\s]*\d", cell) for cell in places):
            continue  # an empty row, a repeated header, a note or a total
        if any(cell.strip() for cell in cells[len(names) :]):
            raise ValueError(f"line {number} has more cells than the header (decimal commas?)")
        row = {}
        for name, cell in zip(names, cells, strict=False):
            try:
                if name and math.isfinite(value := _number(cell, whole=name == "step")):
                    row[name] = value
            except ValueError:
                unreadable.setdefault(name, f"line {number}: {cell.strip()!r} under {name}")
        rows.append(row)
    if bad := unreadable.get("epoch") or unreadable.get("step"):
        raise ValueError(f"{bad} is not a number")
    return Table(source, rows, unreadable)


def _cells(lines: list[str], separator: str) -> Any:
    return csv.reader(
        (line.strip(" ") for line in lines), delimiter=separator, skipinitialspace=True
    )


def _number(cell: str, whole: bool) -> float:
    text = re.sub(r"[\s']", "", cell).replace("−", "-")
    if text.lower() in MISSING:
        return math.nan
    if whole and re.fullmatch(r"[1-9]\d{0,2}([.,]\d{3})+", text):
        text = re.sub("[.,]", "", text)
    elif "," in text and "." in text:  # the last mark is the decimal one
        text = text.replace("," if text.rfind(".") > text.rfind(",") else ".", "")
    scale = 100 if text.endswith("%") else 1
    return float(text.removesuffix("%").replace(",", ".")) / scale
