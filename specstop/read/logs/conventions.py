"""What trainers mean by their rows, whichever format holds them."""

import numpy as np

from specstop.read.logs.table import Table
from specstop.spectral.spectrum import Floats


def rename_columns(table: Table) -> None:
    """fairseq's, LLaMA-Factory's and our own names."""
    columns = table.columns
    for name in {"train_num_updates", "valid_num_updates"} & columns.keys():
        table.add("num_updates", columns.pop(name))
    if "update" in columns and "num_updates" in columns:  # the epoch, with its fraction
        columns["epoch"] = columns.pop("update")
    table.shuffled |= "specstop_shuffled" in columns  # the Lightning callback's
    if "total_steps" in columns and "current_steps" in columns:
        planned = columns.pop("total_steps").values[-1]
        if 0 < planned < 2**63:
            table.planned = int(planned)
            table.finished = bool(columns["current_steps"].values[-1] >= planned)


def drop_trainer_summary(table: Table, step: str | None) -> None:
    """The Trainer's closing row, and what follows at its step: a reloaded model, or a test set."""
    runtime, flos, mean = (
        table.columns[name].rows if name in table.columns else np.empty(0, int)
        for name in ("train_runtime", "total_flos", "train_loss")
    )
    # With include_num_input_tokens_seen, every row has the runtime.
    for name, column in table.columns.items():
        if name == "loss" or name.startswith("eval_"):
            runtime = runtime[np.isin(runtime, mean) | ~np.isin(runtime, column.rows)]
    if not (closing := np.r_[runtime, flos[np.isin(flos, mean)]]).size:
        return
    steps, rows = table.dense(step), np.arange(table.size)
    latest = np.maximum.accumulate(np.where(np.isin(rows, closing), rows, -1))
    after = (latest >= 0) & ((steps == steps[latest]) | (rows == latest))
    if "loss" in table.columns:
        after[table.columns["loss"].rows] = False
    table.drop(rows[after])


def separate_clocks(steps: Floats, epochs: Floats, trained: np.ndarray) -> None:
    """Where rows of validation count epochs under the name of the step, move them to `epochs`.

    The training row before each shows it. `trained` are the rows that have a training loss.
    """
    others = ~np.isnan(steps) & np.isnan(epochs)
    others[trained] = False
    rows = np.flatnonzero(others)
    rows = rows[rows > trained[0]]
    before = trained[np.searchsorted(trained, rows) - 1]
    lagging = steps[rows] < steps[before] / 1.5
    rows, before = rows[lagging], before[lagging]
    if (
        not rows.size
        or lagging.mean() < 0.5
        or len(np.unique(before)) < len(np.unique(steps[rows]))
    ):
        return
    stated, epoch = steps[rows], epochs[before]
    if not np.isnan(epoch).any():
        if (np.abs(stated - epoch) <= 1).all() or (not stated.any() and len(rows) > 1):
            steps[rows], epochs[rows] = np.nan, stated if (epoch % 1).any() else epoch
    elif len(np.unique(stated)) > 1:
        paces = steps[before] / (stated + (stated[0] == 0))
        if paces.max() < 1.5 * paces.min():
            steps[rows], epochs[rows] = steps[before], stated


def closing_rows(steps: Floats, epochs: Floats, losses: Floats) -> np.ndarray:
    """The rows at the end that were written after the training. `losses` is NaN where it has none.

    A summary goes back to the start with the final loss, where a restart would have the first.
    Lightning's `validate` after `fit` moves on an epoch with no training.
    """
    clock = epochs if np.isnan(steps).all() else steps
    rows = np.flatnonzero(~np.isnan(clock))
    later = rows[clock[rows] > clock[rows[:1]]] if rows.size else rows
    if len(later) < 2:
        return rows[:0]
    tail: np.ndarray = rows[rows > later[-1]]
    if tail.size:
        own, curve = (part[~np.isnan(part)] for part in (losses[tail], losses[: later[-1] + 1]))
        is_final = len(own) == 1 and len(curve) and abs(own - curve[-1]) < abs(own - curve[0])
        return tail if not own.size or is_final else tail[:0]
    last, before = rows[-1], rows[-2]
    idle = steps[last] - steps[before] <= 1 <= epochs[last] - epochs[before]
    many_steps = steps[last] > 2 * (epochs[last] + 1)
    return rows[-1:] if idle and many_steps and np.isnan(losses[last]) else rows[:0]
