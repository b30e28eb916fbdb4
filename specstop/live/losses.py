"""Training losses as a loop reports them, until the next look gives them their places."""

from collections.abc import Mapping
from typing import Any, SupportsFloat

import numpy as np

from specstop.errors import OptionError
from specstop.history.record import PASSES, STEP, TrainingRecord


class Losses:
    def __init__(self, unit: str, steps_per_epoch: float | None) -> None:
        self._unit, self._pace = unit, steps_per_epoch
        self._waiting: list[list[float | None]] = []

    def add(
        self,
        loss: Any,
        step: SupportsFloat | None,
        passes: SupportsFloat | None,
        rate: SupportsFloat | None,
    ) -> None:
        values = (step, passes, loss.detach() if hasattr(loss, "detach") else loss, rate)
        try:
            self._waiting.append([None if value is None else float(value) for value in values])
        except (TypeError, ValueError, RuntimeError):
            raise OptionError(
                "record takes single numbers.", "pass the batch's mean loss."
            ) from None

    def joined_to(self, record: TrainingRecord, start: float, end: float) -> TrainingRecord:
        """The record with what has come since, which lies between these two times."""
        if not self._waiting:
            return record
        rows, self._waiting = np.array(self._waiting, dtype=np.float64), []
        own, other = (PASSES, STEP) if self._unit == "epoch" else (STEP, PASSES)
        count = np.arange(1, len(rows) + 1)
        if np.isnan(rows[:, own]).any():
            rows[:, own] = start + (end - start) * count / len(rows)
        kept = int(np.searchsorted(record.times(self._unit), rows[0, own] - 1e-9))
        if np.isnan(rows[:, other]).any() and other == STEP:
            rows[:, STEP] = count + (record.rows[kept - 1, STEP] if kept else 0)
        elif self._pace and other == PASSES:
            rows[:, PASSES] = rows[:, STEP] / self._pace
        return record.continued(kept, rows)

    def state(self) -> dict[str, Any]:
        return {"waiting": [list(row) for row in self._waiting]} if self._waiting else {}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._waiting = [list(row) for row in state.get("waiting", ())]
