"""A trainer's log as columns of numbers, whatever its format."""

import re
from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specstop.spectral.spectrum import Floats

Rows = NDArray[np.integer]
SPLIT_COLUMNS = ("split", "phase", "mode", "stage", "set", "subset")
SPLITS = {
    **dict.fromkeys(("train", "training", "fit"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "eval", "dev"), "val"),
    "test": "test",
}


class Column(NamedTuple):
    """The rows that have a value, ascending. A NaN here is one that the trainer logged."""

    rows: Rows
    values: Floats


@dataclass
class Table:
    source: str
    size: int = 0
    columns: dict[str, Column] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)  # a column, and what is wrong with it
    splits: dict[str, Rows] = field(default_factory=dict)  # where a row is of one split alone
    planned: int | None = None  # steps
    finished: bool = False

    @classmethod
    def of(cls, source: str, entries: Iterable[Mapping[str, object]]) -> "Table":
        found: dict[str, tuple[array[int], array[float]]] = {}
        splits: dict[str, list[int]] = {}
        row = -1
        for row, entry in enumerate(entries):
            for name, value in entry.items():
                if type(value) is str and name in SPLIT_COLUMNS and value.lower() in SPLITS:
                    splits.setdefault(SPLITS[value.lower()], []).append(row)
                elif isinstance(value, int | float | str) and type(value) is not bool:
                    try:
                        number = float(value)
                    except (ValueError, OverflowError):
                        continue
                    if name not in found:
                        found[name] = array("q"), array("d")
                    found[name][0].append(row)
                    found[name][1].append(number)
        table = cls(source, row + 1, splits={name: np.array(at) for name, at in splits.items()})
        for name, (rows, values) in found.items():
            table.add(plain_name(name), Column(np.asarray(rows), np.asarray(values)))
        return table

    def add(self, name: str, column: Column) -> None:
        """Two columns of one name are one, unless they disagree in some row."""
        if (other := self.columns.get(name)) is not None:
            rows, values = (np.concatenate(both) for both in zip(other, column, strict=True))
            order = np.argsort(rows, kind="stable")
            rows, values = rows[order], values[order]
            again = np.flatnonzero(np.diff(rows) == 0)
            if not np.array_equal(values[again], values[again + 1], equal_nan=True):
                self.unreadable[name] = f"two columns are named {name}, and they differ"
            column = Column(np.delete(rows, again), np.delete(values, again))
        if name and len(column.rows):
            self.columns[name] = column

    def dense(self, name: str | None) -> Floats:
        values = np.full(self.size, np.nan)
        if name:
            values[self.columns[name].rows] = self.columns[name].values
        return values


@lru_cache(maxsize=4096)
def plain_name(text: str) -> str:
    """`val_loss` for "Val/Loss", and for "my-run - val/loss" in an export of Weights & Biases."""
    return re.sub(r"[\W_]+", "_", text.rpartition(" - ")[2].lower()).strip("_")
