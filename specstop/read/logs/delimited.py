"""CSV files: Lightning's, timm's, an export of Weights & Biases, or one typed by hand."""

import csv
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice

import numpy as np

from specstop.read.logs.meanings import is_position, meaning_of
from specstop.read.logs.numerals import read_cells
from specstop.read.logs.table import (
    KEY_COLUMNS,
    SPLIT_COLUMNS,
    SPLITS,
    Column,
    RowNumbers,
    Table,
    column_names,
    plain_name,
)

TITLE_ROWS = 20
CHUNK = 1024
SEPARATORS = ",;\t|"
STARTS_A_NUMBER = re.compile(r"['\s]*[-+−]?\.?\d")


def read(source: str, lines: Iterator[str], named: Sequence[str], clocks: Sequence[str]) -> Table:
    """`named` are the columns that the user named, and `clocks` those for an epoch or a step."""
    head = list(islice(lines, TITLE_ROWS + 1))
    top, separator, names = _header(head, clocks)
    body = chain(head[top + 1 :], lines)
    reader = csv.reader(
        map(str.strip, body) if separator == " " else body,
        delimiter=separator,
        skipinitialspace=True,
        strict=True,
    )
    cells = _Cells(names, clocks, partial(column_names, source, named=named))
    line = top + 2
    try:
        while chunk := list(islice(reader, CHUNK)):
            cells.add_rows(chunk, line)
            line += len(chunk)
    except csv.Error as error:
        raise ValueError(
            f"a quote is broken by line {top + 1 + reader.line_num} ({error})"
        ) from None
    return replace(cells.table(source, line), header=None if cells.renamed else head[top])


def _is_header(cells: Sequence[str], clocks: Sequence[str]) -> bool:
    names = [name for name in map(plain_name, cells) if name]
    return len(names) > 1 and any(is_position(name, clocks) for name in names)


def _header(lines: list[str], clocks: Sequence[str]) -> tuple[int, str, list[str]]:
    """The line, separator and names of the widest early row that names an epoch or step."""
    found: list[tuple[int, str, list[str]]] = []
    for index, line in enumerate(lines[:TITLE_ROWS]):
        if found and STARTS_A_NUMBER.match(line.lstrip('",;|')):
            break
        below = next((text for text in lines[index + 1 :] if text.strip()), "")
        # Spaces separate columns only where the next row has as many; otherwise this is a title.
        spaced = len(line.split()) == len(below.split()) and not set(line) & set(SEPARATORS)
        for separator in " " if spaced else SEPARATORS[::-1]:
            cells = csv.reader([line.strip(" \r\n")], delimiter=separator, skipinitialspace=True)
            with suppress(csv.Error):
                if _is_header(names := next(cells, []), clocks):
                    found.append((index, separator, names))
    if not found:
        raise ValueError("no row names an epoch or step column")
    return max(found[::-1], key=lambda header: sum(map(bool, header[2])))


class _Cells:
    """Turns rows into numbers a chunk at a time. A row's index is its line."""

    def __init__(
        self, header: list[str], clocks: Sequence[str], plain: Callable[[list[str]], list[str]]
    ) -> None:
        self._names, self._clocks, self._plain_names = plain(header), clocks, plain
        self._plain: dict[tuple[str, int], list[Column]] = defaultdict(list)
        self._odd: dict[tuple[str, int], list[tuple[int, str]]] = defaultdict(list)
        self.renamed = False  # by a new header part-way
        self._splits: dict[str, list[RowNumbers]] = defaultdict(list)
        self._runs: set[str] = set()

    @property
    def _clock_columns(self) -> list[int]:
        return [i for i, name in enumerate(self._names) if is_position(name, self._clocks)]

    def _counts_steps(self, name: str) -> bool:
        return meaning_of(name) == "step" or name in self._clocks[:1]

    def add_rows(self, chunk: list[list[str]], first: int) -> None:
        if set(map(len, chunk)) == {len(self._names)}:
            columns = list(zip(*chunk, strict=True))
            for cells in (columns[index] for index in self._clock_columns):
                if all(cells) and "".join(cells).replace(".", "").isdecimal():
                    return self._store(
                        columns, np.arange(first, first + len(chunk), dtype=np.int32)
                    )
        return self._add_each(chunk, first)

    def _add_each(self, chunk: list[list[str]], first: int) -> None:
        kept: dict[int, list[str]] = {}

        def store() -> None:
            if kept:
                self._store(list(zip(*kept.values(), strict=True)), np.array(list(kept)))
                kept.clear()

        clock_columns = self._clock_columns
        for line, cells in enumerate(chunk, first):
            width = len(self._names)
            if any(STARTS_A_NUMBER.match(cells[i]) for i in clock_columns if i < len(cells)):
                if any(cell.strip() for cell in cells[width:]):
                    raise ValueError(
                        f"line {line} has more cells than the header (decimal commas?)"
                    )
                kept[line] = (cells + [""] * width)[:width]
            elif _is_header(cells, self._clocks):
                store()  # a new header, as when a resumed job appends to the file
                self._names, self.renamed = self._plain_names(cells), True
                clock_columns = self._clock_columns
        store()

    def _spread(self, columns: list[tuple[str, ...]]) -> list[tuple[str, tuple[str, ...]]]:
        """The columns by name. A long table, with a row for each value, gains one for each key."""
        named = list(zip(self._names, columns, strict=True))
        own = dict(named)
        keys = next((own[name] for name in KEY_COLUMNS if name in own), None)
        if keys is None or "value" not in own:
            return named
        self._runs.update(own.get("run_id") or own.get("run_uuid") or ())
        if len(self._runs) > 1:
            raise ValueError(f"it holds {len(self._runs)} runs; export one alone")
        pairs = list(zip(map(plain_name, keys), own["value"], strict=True))
        return named + [
            (name, tuple(value if key == name else "" for key, value in pairs))
            for name in dict(pairs)
        ]

    def _store(self, columns: list[tuple[str, ...]], lines: RowNumbers) -> None:
        for index, (name, cells) in enumerate(self._spread(columns)):
            if not name:
                continue
            if name in SPLIT_COLUMNS:
                words = np.array([SPLITS.get(cell.strip().lower(), "") for cell in cells])
                for split in set(words.tolist()) - {""}:
                    self._splits[split].append(lines[words == split])
                continue
            rows, texts, index = lines, cells, min(index, len(columns))
            if "" in cells:
                texts = tuple(filter(None, cells))
                rows = lines[list(map(bool, cells))] if texts else lines[:0]
            try:
                if self._counts_steps(name) and re.search(r"\.\d{3}(,|$)", ",".join(texts)):
                    raise ValueError("these may be thousands")
                if texts and texts[0] == texts[-1] and len(set(texts)) == 1:  # as an epoch often is
                    values = np.full(len(texts), float(texts[0]))
                else:
                    values = np.fromiter(map(float, texts), np.float64, len(texts))
                self._plain[name, index].append(Column(rows, values))
            except ValueError:
                odd = self._odd[name, index]
                if not odd or any(map(STARTS_A_NUMBER.match, texts)):  # or it is a column of words
                    odd += zip(rows.tolist(), texts, strict=True)

    def table(self, source: str, size: int) -> Table:
        splits = {split: np.concatenate(rows) for split, rows in self._splits.items()}
        table = Table(source, size, splits=splits)
        for key in sorted({*self._plain, *self._odd}, key=lambda key: key[1]):
            name, parts = key[0], self._plain.pop(key, [])
            if key in self._odd:
                try:
                    parts.append(
                        read_cells(name, self._odd[key], bool(parts), self._counts_steps(name))
                    )
                except ValueError as error:
                    table.unreadable[name] = str(error)
                    continue
            rows, values = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
            order = np.argsort(rows, kind="stable") if key in self._odd else slice(None)
            table.add(name, Column(rows[order], values[order]))
        return table
