"""JSON Lines: LLaMA-Factory's trainer_log.jsonl, fairseq's log, or a loop's own."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from specstop.records.table import Table


def read(source: str, lines: Iterable[str]) -> Table:
    table = Table.of(source, _entries(lines))
    if not table.size:
        raise ValueError("no line holds a JSON object")
    columns = table.columns
    if "update" in columns and "num_updates" in columns:  # fairseq's epoch, with its fraction
        columns["epoch"] = columns.pop("update")
    if "total_steps" in columns and "current_steps" in columns:
        planned = columns.pop("total_steps").values[-1]
        if 0 < planned < 2**63:
            table.planned = int(planned)
            table.finished = bool(columns["current_steps"].values[-1] >= planned)
    return table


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
        for split in ("train", "valid"):
            if f"{split}_num_updates" in entry:
                entry["num_updates"] = entry.pop(f"{split}_num_updates")
        yield entry
