"""JSON Lines: the logs of LLaMA-Factory, fairseq, mmengine and Detectron2, or a loop's own."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from specstop.read.logs.table import Table


def read(source: str, lines: Iterable[str], named: Sequence[str]) -> Table:
    table = Table.of(source, _entries(lines), named)
    if not table.size:
        raise ValueError("no line holds a JSON object")
    return replace(table, header="")


def _entries(lines: Iterable[str]) -> Iterator[dict[str, Any]]:
    for number, line in enumerate(lines, 1):
        start = line.find('{"')  # fairseq puts a date and a logger's name first
        if start < 0 and (start := line.find("{")) != 0:
            continue
        try:
            entry = json.loads(line[start:])
        except ValueError:
            if start or not line.endswith("\n"):  # other output, or a line still being written
                continue
            raise ValueError(f"line {number} is not JSON") from None
        yield entry
