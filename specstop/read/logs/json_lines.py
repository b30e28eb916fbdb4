"""JSON Lines: from LLaMA-Factory, ms-swift, fairseq, mmengine and Detectron2; a loop's own."""

import json
import re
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
        if found := re.fullmatch(r"(\d+)/(\d+)", str(entry.get("global_step/max_steps"))):
            entry |= {"current_steps": found[1], "total_steps": found[2]}  # ms-swift
        if "log_history" not in entry:  # a closing line that repeats the others
            yield entry
