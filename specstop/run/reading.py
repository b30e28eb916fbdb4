"""One matrix of one checkpoint as its eigenvalues, and with its position and fit."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from specstop.errors import SpecstopError
from specstop.naming.targets import MatrixInfo, Target
from specstop.options import Settings
from specstop.read.checkpoints.numbering import Counters, Position
from specstop.spectral.indicator import Indicator, indicator
from specstop.spectral.profile import Profile, profile
from specstop.spectral.spectrum import NOT_FINITE, Floats
from specstop.spectral.tail import TailFit

FAILURE = "failure"
SAMPLED = 64
SnapshotKey = tuple[str, Counters | str | None]


@dataclass(frozen=True, eq=False)
class Snapshot:
    """Either `matrix` and `eigenvalues` are set, or `error`, which continues "<path> …"."""

    path: str
    counters: Counters
    target: Target
    matrix: MatrixInfo | None = None
    eigenvalues: Floats | None = None
    error: SpecstopError | None = None
    numbered: bool = True  # false for a name such as last.ckpt, which trainers write over
    version: str = ""
    modified: float = 0.0
    notes: tuple[str, ...] = ()
    sample: Floats | None = None  # a few of the weights, which tell one run from another
    shuffled: float | None = None  # the largest eigenvalue with the weights in a random order
    options: str = ""  # with which it was read
    default: bool = False  # it was read as the model's default matrix
    dropped: bool = False  # it no longer belongs to the run

    @property
    def key(self) -> SnapshotKey:
        """A later snapshot with the same key replaces an earlier one.

        A failure replaces no spectrum: it may come from a checkpoint that is being deleted.
        """
        unique = self.counters if not self.path or not (self.numbered or self.error) else None
        return self.path, FAILURE if self.error and self.path else unique

    @property
    def not_finite(self) -> bool:
        return self.error is not None and NOT_FINITE in self.error.message

    def same_spectrum(self, other: "Snapshot") -> bool:
        ours, theirs = self.eigenvalues, other.eigenvalues
        if ours is None or theirs is None or ours.shape != theirs.shape:
            return False
        return bool(np.abs(ours - theirs).max() <= 1e-10 * ours[-1])


@dataclass(frozen=True, eq=False)
class FittedCheckpoint:
    """A snapshot at its position in the run, with its free fit."""

    at: Position
    snapshot: Snapshot
    eigenvalues: Floats
    fit: TailFit | None
    _indicators: dict[float, Indicator | None] = field(default_factory=dict)

    @property
    def time(self) -> float:
        return self.at.time

    @property
    def position(self) -> int | None:
        return self.at.position

    @cached_property
    def profile(self) -> Profile | None:
        return profile(self.eigenvalues)

    def indicator(self, x_min: float, settings: Settings) -> Indicator | None:
        """A live run asks again after every new checkpoint, so the latest few are remembered."""
        known = self._indicators
        if x_min not in known:
            if len(known) > 3:
                del known[next(iter(known))]
            known[x_min] = indicator(self.eigenvalues, x_min, settings.C, settings.min_tail)
        return known[x_min]


def sample_of(weight: Floats) -> Floats:
    """The same entries of every matrix of one shape, spread by the golden ratio."""
    at = (np.arange(SAMPLED) * 0.6180339887498949 % 1 * weight.size).astype(np.intp)
    return weight[np.unravel_index(at, weight.shape)]
