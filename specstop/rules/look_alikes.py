"""Other causes of a drop in the loss where an epoch begins. Any of them rules out the sign.

A log cannot show every cause: see `TrainingRecord.shuffled`.
"""

import math

import numpy as np

from specstop.rules.sawtooth import Sawtooth
from specstop.run.clock import EPSILON
from specstop.spectral.spectrum import Floats

ROUGHER = 2.2  # an epoch's first entries, against its last
REPEATS = 0.5  # the correlation of an epoch's changes with the last one's
SIGMAS = 2.0  # standard errors of that correlation
RATE_CUT = 0.3
LEAST_LEFT = 0.02  # of the drop, once a possible cause is allowed for
EXPLANATIONS = {
    "running_mean": "the loss looks like a running mean that starts again in each epoch",
    "fixed_order": "the loss repeats its ups and downs, as when the data has a fixed order",
    "rate_cut": "the learning rate is cut there",
    "one_event": "that rests on one event, and has not come back at another epoch",
    "rising": "the loss is rising from one epoch to the next",
    "last_batch": "that comes from the last batch of each epoch alone",
}


def in_entries(epochs: Floats, losses: Floats, drop: float) -> str | None:
    """A cause that shows in the noise of the entries."""
    if not (noise := _noise(epochs, losses, drop)):
        return None
    at, changes = noise
    within = at - np.ceil(at - EPSILON) + 1
    if _calming(within, changes) > ROUGHER:
        return "running_mean"
    return "fixed_order" if _repeats(epochs, at, changes) else None


def _noise(epochs: Floats, losses: Floats, drop: float) -> tuple[Floats, Floats] | None:
    """The changes of ln(loss) inside epochs, less their trend, each with its time in epochs."""
    if len(epochs) < 8:
        return None
    whole = np.ceil(epochs - EPSILON)
    logs = np.log(losses + 0.05 * losses.mean())
    # An epoch's first entry may hold some of the last epoch's batches, unless that ended on one.
    ended = np.abs(epochs - whole) < np.median(np.diff(epochs)) / 4
    mixed = np.r_[False, (np.diff(whole) > 0) & ~ended[:-1]]
    inside = (np.diff(whole) == 0) & ~mixed[:-1]
    at, changes = epochs[1:][inside], np.diff(logs)[inside]
    if len(at) < 6:
        return None
    trend = np.column_stack([at**0, 1 / at, 1 / at**2])
    changes = changes - trend @ np.linalg.lstsq(trend, changes, rcond=None)[0]
    if changes.std() < drop / 2000:  # there is no noise to go by
        return None
    return at, changes


def _calming(within: Floats, changes: Floats) -> float:
    """How much more the loss moves early in an epoch than late, as a running mean does."""
    early, late = changes[within <= 0.4 + EPSILON], changes[within > 0.6]
    return _size(early) / (_size(late) or 1e-12) if min(len(early), len(late)) >= 2 else 0.0


def _size(changes: Floats) -> float:
    return float(np.sqrt(np.mean(changes**2)))


def _repeats(epochs: Floats, at: Floats, changes: Floats) -> bool:
    """Whether the changes correlate with those one epoch earlier, beyond chance."""
    spacing = np.median(np.diff(epochs))
    earlier = np.searchsorted(at, at - 1 - spacing / 2)
    paired = np.abs(at[earlier] - (at - 1)) <= spacing / 2
    now, then = changes[paired], changes[earlier[paired]]
    if len(now) < 4 or not (scale := _size(now) * _size(then)):
        return False
    correlation = float(np.mean(now * then)) / scale
    return correlation > REPEATS and correlation * math.sqrt(len(now)) > SIGMAS


def in_bins(sawtooth: Sawtooth, rates: Floats) -> str | None:
    """A cause that takes most of the drop away when the fit allows for it."""
    drop, _ = sawtooth.fit()

    def survives(free: set[int]) -> bool:
        left, error = sawtooth.fit(free)
        return len(free) < len(sawtooth.boundaries) and left > max(drop / 2, LEAST_LEFT, 2 * error)

    cuts = {at for at in sawtooth.boundaries if _is_cut(sawtooth, rates, at, drop)}
    if not survives(cuts) or not all(survives(cuts | {at}) for at in _suspects(sawtooth)):
        return "rate_cut" if cuts else "one_event"
    last = np.floor(sawtooth.ends + EPSILON) > np.floor(sawtooth.starts + EPSILON)
    return None if sawtooth.fit(rows=~last)[0] > drop / 2 else "last_batch"


def _suspects(sawtooth: Sawtooth) -> list[int]:
    """The boundaries at which one event could be. Of many, those where the loss moves most."""
    return sorted(sawtooth.boundaries, key=sawtooth.change_at)[:8]


def _is_cut(sawtooth: Sawtooth, rates: Floats, boundary: int, drop: float) -> bool:
    """Whether the rate falls at once there, by enough to cause this drop."""
    at = int(np.searchsorted(sawtooth.ends, boundary - EPSILON))
    near = rates[max(0, at - 3) : at + 4]
    if len(near) < 3 or not (near > 0).all():
        return False
    *others, largest = np.sort(-np.diff(np.log(near)))
    return bool(largest > 4 * others[-1] and -math.expm1(-largest) > min(RATE_CUT, 2 * drop))
