"""Checkpoints that repeat a later one, as where the final model was uploaded by mistake."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from specstop.errors import CheckpointError
from specstop.run.reading import Reading
from specstop.run.run import Save


class RepeatError(CheckpointError):
    """A checkpoint is a copy of a later one, with others between them."""


def repeats_among(ledgers: Iterable[Sequence[Save]]) -> dict[float, list[Reading]]:
    """By its time, the readings of each repeat, with the error that says so.

    A training never returns to the same weights. Neighbours may be alike, since it can stand still.
    """
    checkpoints: dict[float, list[Reading]] = defaultdict(list)
    for save in (save for saves in ledgers for save in saves if save.finite):
        checkpoints[save.time] += [save.reading] if save.reading else []
    latest: dict[tuple[bytes, ...], list[Reading]] = {}
    twins: dict[float, str] = {}
    following: list[Reading] = []
    for time, own in sorted(checkpoints.items(), reverse=True):
        twin = latest.setdefault(tuple(reading.digest for reading in own), own)
        is_copy = twin is not own and not any(map(_has_moved, own, twin))
        if is_copy and any(map(_has_moved, own, following)):
            twins[time] = twin[0].path or "checkpoint"
        else:
            following = own
    if len(set(twins.values())) > 1 and 3 * len(twins) >= len(checkpoints):
        return {}  # a whole stretch was trained again, and the first time is as true as the second
    return {
        time: [
            replace(reading, error=RepeatError(f"has the same weights as the later {twin}."))
            for reading in checkpoints[time]
        ]
        for time, twin in sorted(twins.items())
    }


def _has_moved(first: Reading, second: Reading) -> bool:
    """In 16 bits, a few weights can flip and flip back."""
    if first.sample is None or second.sample is None or first.sample.shape != second.sample.shape:
        return first.digest != second.digest
    return bool(np.isclose(first.sample, second.sample, rtol=1e-7, atol=0).mean() < 0.75)
