"""The checkpoints of a run that are on disk now, and so can be recommended."""

import os
from pathlib import Path

import numpy as np

from specstop.read.checkpoints.discovery import Run
from specstop.read.checkpoints.kept import copies_in
from specstop.read.checkpoints.numbering import Counters, from_name
from specstop.run.ledger import History, Save
from specstop.run.record import PASSES, STEP


def saves_on_disk(run: Run, history: History) -> list[Save] | None:
    """None if there are checkpoints, but nothing says when they were saved."""
    if history.checkpoints:
        if history.checkpoints[0].position is None:
            return None
        there = (c for c in history.checkpoints if c.snapshot not in history.deleted)
        times = {checkpoint.snapshot.path: checkpoint.time for checkpoint in there}
    else:  # no matrix was read, so their names must tell
        saved = [each for each in run.candidates if each.weights and each.numbered]
        named = {each.path: _time(each.counters, history) for each in saved}
        if not (times := {path: time for path, time in named.items() if time is not None}):
            return None
    for copy in copies_in(Path(run.folder.path)):
        time = _time(from_name(copy.name, copy.is_dir()), history)
        if time is not None and time not in times.values():
            times[os.path.relpath(copy, run.root.path)] = time
    root = run.root.absolute()
    return sorted(
        Save(time, path, (root if path == "." else root / path).path)
        for path, time in times.items()
    )


def _time(counters: Counters, history: History) -> float | None:
    """When a checkpoint was saved, on the clock of the training record."""
    step, epoch, rows = counters.step, counters.epoch, history.record.rows
    steps, epochs = (np.r_[0, rows[:, column]] for column in (STEP, PASSES))
    if epoch is not None:
        epoch += counters.from_zero
    elif step is None and (number := counters.number) is not None:
        step, epoch = (None, number) if number <= epochs[-1] + 1 else (number, None)
    own, other = (step, epoch) if history.unit == "step" else (epoch, step)
    if own is not None or other is None:
        return own
    known, wanted = (epochs, steps) if history.unit == "step" else (steps, epochs)
    time = other * wanted[-1] / known[-1] if known[-1] else np.nan
    return None if np.isnan(time) else round(time, 0 if history.unit == "step" else 3)
