"""The Hugging Face Trainer's trainer_state.json, or its `log_history` alone."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from specstop.records.table import Table

ENDLESS = 2**62  # the Trainer's number of epochs for a stream


def read(source: str, state: Any) -> Table:
    state = state if isinstance(state, dict) else {"log_history": state}
    if not isinstance(state.get("log_history"), list):
        raise ValueError("it has no log_history")
    done, planned, epochs = (
        value if type(value := state.get(key)) in (int, float) and 0 < value < math.inf else 0
        for key in ("global_step", "max_steps", "num_train_epochs")
    )
    table = Table.of(source, _while_training(state["log_history"]))
    table.planned, table.finished = int(planned) or None, 0 < planned <= done
    if epochs > ENDLESS and "epoch" in table.columns:
        # On a stream, the fraction is of max_steps and only the whole part counts passes.
        values = table.columns["epoch"].values
        values[:] = (values - 1e-9).clip(0) // 1
    return table


def _while_training(entries: Iterable[Any]) -> Iterator[dict[str, Any]]:
    """What follows the closing summary at its step is of a reloaded model, or of a test set."""
    ended = None
    for entry in entries:
        if not isinstance(entry, dict):
            continue
        if "train_runtime" in entry or ("total_flos" in entry and "train_loss" in entry):
            ended = entry.get("step", ended)
        elif "loss" in entry or ended is None or entry.get("step") != ended:
            yield entry
