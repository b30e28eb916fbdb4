"""The Hugging Face Trainer's trainer_state.json, or its `log_history` alone."""

import math
from collections.abc import Sequence
from typing import Any

from specstop.read.logs.table import Table

ENDLESS = 2**62  # the Trainer's number of epochs for a stream


def read(source: str, state: Any, named: Sequence[str] = ()) -> Table:
    state = state if isinstance(state, dict) else {"log_history": state}
    if not isinstance(state.get("log_history"), list):
        raise ValueError("it has no log_history")
    done, planned, epochs = (
        value if type(value := state.get(key)) in (int, float) and 0 < value < math.inf else 0
        for key in ("global_step", "max_steps", "num_train_epochs")
    )
    table = Table.of(source, (row for row in state["log_history"] if isinstance(row, dict)), named)
    table.planned, table.finished = int(planned) or None, 0 < planned <= done
    if epochs > ENDLESS and "epoch" in table.columns:
        # On a stream, the fraction is of max_steps and only the whole part counts passes.
        values = table.columns["epoch"].values
        values[:] = (values - 1e-9).clip(0) // 1
    return table
