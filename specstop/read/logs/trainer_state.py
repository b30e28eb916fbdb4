"""The Hugging Face Trainer's trainer_state.json, or its `log_history` alone."""

import heapq
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from specstop.read.log_lines import MALFORMED, decode_record
from specstop.read.logs.meanings import OURS
from specstop.read.logs.table import RankedBy, Table
from specstop.run.record import PASSES, TrainingRecord

ENDLESS = 2**62  # the Trainer's number of epochs for a stream


def read(source: str, state: Any, named: Sequence[str] = ()) -> Table:
    state = state if isinstance(state, dict) else {"log_history": state}
    if not isinstance(state.get("log_history"), list):
        raise ValueError("it has no log_history")
    done, planned, epochs = (
        value if type(value := state.get(key)) in (int, float) and 0 < value < math.inf else 0
        for key in ("global_step", "max_steps", "num_train_epochs")
    )
    rows = [row for row in state["log_history"] if isinstance(row, dict)]
    ours = _callbacks_record(state, source)
    if epochs > ENDLESS:  # the fraction is then of max_steps, and only the whole part counts passes
        known = (ours.rows[:, PASSES] > 0).any()
        rows = [row | {"epoch": None if known else _whole(row.get("epoch"))} for row in rows]
    if len(ours):
        names = "step", "epoch", OURS["loss"], OURS["lr"]
        own = (dict(zip(names, row, strict=True)) for row in ours.rows.tolist())
        rows = list(heapq.merge(own, rows, key=_step))
    table = Table.of(source, rows, named)
    table.planned, table.finished = int(planned) or None, 0 < planned <= done
    table.shuffled, table.chosen = ours.shuffled, _ranked_by(table, state)
    return table


def _whole(epoch: object) -> float | None:
    return max(0, epoch - 1e-9) // 1 if isinstance(epoch, int | float) else None


def _step(row: Mapping[str, Any]) -> float:
    return step if isinstance(step := row.get("step"), int | float) else 0


def _callbacks_record(state: Mapping[str, Any], source: str) -> TrainingRecord:
    """Our callback has every step's loss, however seldom the Trainer logged it."""
    found = [TrainingRecord()]
    with suppress(*MALFORMED):
        for key, entry in state["stateful_callbacks"].items():
            if key.startswith("specstop(") and (
                line := entry["attributes"]["_saved"].get("record")
            ):
                found.append(decode_record(line, TrainingRecord(), source))
    return max(found, key=len)


def _ranked_by(table: Table, state: Mapping[str, Any]) -> RankedBy | None:
    """The state has the best value of `metric_for_best_model` and not its name, so look it up."""
    best, step = state.get("best_metric"), state.get("best_global_step")
    if not isinstance(best, int | float):
        return None
    steps, found = table.dense("step" if "step" in table.columns else None), []
    for name, (rows, values) in table.columns.items():
        if name.startswith("eval_") and (same := values == best).any():
            lowest, highest = best == np.nanmin(values), best == np.nanmax(values)
            goal = None if lowest == highest else "min" if lowest else "max"
            found.append(((step not in steps[rows[same]], goal is None), RankedBy(name, goal)))
    return min(found, key=lambda pair: pair[0])[1] if found else None
