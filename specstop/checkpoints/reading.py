"""One matrix of one checkpoint, reduced to its eigenvalues; and a run made from such readings."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from specstop.checkpoints.positions import Place, Stamp, arrange
from specstop.checkpoints.selection import MatrixInfo, Target
from specstop.errors import MatrixError, RunError, SpecstopError
from specstop.spectral.spectrum import Floats

FAILURE = "failure"


@dataclass(frozen=True, eq=False)
class Reading:
    """Either `matrix` and `eigenvalues` are set, or `error`, which continues "<path> …"."""

    path: str
    stamp: Stamp
    target: Target
    matrix: MatrixInfo | None = None
    eigenvalues: Floats | None = None
    error: SpecstopError | None = None
    numbered: bool = True  # false for a name such as last.ckpt, which trainers write over
    version: str = ""
    modified: float = 0.0
    notes: tuple[str, ...] = ()

    @property
    def slot(self) -> tuple[str, str, Stamp | str | None]:
        """A later reading of the same slot replaces an earlier one.

        A failure replaces no spectrum: it may come from a checkpoint that is being deleted.
        """
        which = FAILURE if self.error else None if self.numbered else self.stamp
        return self.target.identity, self.path, which

    def same_spectrum(self, other: "Reading") -> bool:
        ours, theirs = self.eigenvalues, other.eigenvalues
        if ours is None or theirs is None or ours.shape != theirs.shape:
            return False
        return bool(np.allclose(ours, theirs, rtol=0, atol=1e-10 * ours[-1]))


@dataclass(frozen=True)
class Series:
    """The readings of one matrix in order, each checkpoint once."""

    unit: str
    placed: list[tuple[Place, Reading]]
    failed: list[Reading]
    warnings: list[str]


def assemble(readings: Iterable[Reading]) -> Series:
    ordered = sorted(readings, key=_natural)
    broken = {reading.path for reading in ordered if reading.error and reading.numbered}
    good = [r for r in ordered if r.error is None and r.path not in broken]
    numbered = [reading for reading in good if reading.numbered]
    # Beside a numbered series, a file such as train.bin that fails was never a checkpoint.
    failed = [r for r in ordered if r.error is not None and (r.numbered or not numbered)]
    extras = [r for r in good if not r.numbered and (r.stamp or not numbered)]
    if any(reading.stamp for reading in extras):
        extras = [reading for reading in extras if reading.stamp]
    extras = [r for r in extras if not any(map(r.same_spectrum, numbered))]

    # Copies must not sway the choice of unit, so the numbered checkpoints choose it.
    unit, places, guessed = arrange([reading.stamp for reading in numbered + extras])
    if numbered and arrange([reading.stamp for reading in numbered])[0] != unit:
        extras = []
        unit, places, guessed = arrange([reading.stamp for reading in numbered])

    at: dict[int | None, list[tuple[Place, Reading]]] = defaultdict(list)
    for place, reading in zip(places, numbered + extras, strict=True):
        here = at[place.position]
        may_clash = reading.numbered or not numbered
        if not here or (may_clash and not reading.same_spectrum(here[0][1])):
            here.append((place, reading))
    warnings = []
    if len(at) > 1 and (unplaced := at.pop(None, [])):
        names = ", ".join(reading.path for _, reading in unplaced[:5])
        warnings.append(f"Left out, as it has no {unit}: {names}.")
    for position, (first, *others) in at.items():
        if others:
            raise _clash(
                first[1], others[0][1], f"{unit} {position}" if position is not None else ""
            )
    placed = sorted((here[0] for here in at.values()), key=lambda pair: pair[0].time)
    _check_shapes([reading for _, reading in placed])
    if guessed and len(placed) > 1:
        warnings.append(
            f"The names do not say whether they count epochs or steps; they are taken as {unit}s. "
            "A group named epoch or step in --position-regex settles it."
        )
    return Series(unit, placed, failed, warnings)


def _natural(reading: Reading) -> tuple[float, float, float, int, str]:
    stamp = reading.stamp
    return stamp.step or 0, stamp.epoch or 0, stamp.number or 0, len(reading.path), reading.path


def _clash(first: Reading, second: Reading, where: str) -> RunError:
    if where:
        return RunError(
            f"{first.path} and {second.path} are both at {where} but differ: two runs are mixed.",
            "pick one run with --glob, or say where the position is with --position-regex.",
        )
    return RunError(
        f"{first.path} and {second.path} have no epoch or step to put them in order.",
        "number the files, say where the position is with --position-regex, or give one file.",
    )


def _check_shapes(readings: list[Reading]) -> None:
    shapes = [(reading.path, reading.matrix) for reading in readings if reading.matrix]
    for path, matrix in shapes[1:]:
        first_path, first = shapes[0]
        if matrix.shape != first.shape:
            raise MatrixError(
                f"the shape of {first.name} changes from {first.shape} in {first_path} "
                f"to {matrix.shape} in {path}.",
                "these are different models: pick one run with --glob.",
            )


def abandoned(fresh: list[Reading], older: list[Reading]) -> list[Reading]:
    """Those of `older` that a restart has replaced: a newer checkpoint lies no later in the run."""
    stale: dict[Reading, None] = {}
    for new in (reading for reading in fresh if reading.error is None):
        identity = new.target.identity
        peers = [old for old in older if old.error is None and old.target.identity == identity]
        later = [
            old
            for old in peers
            if new.modified > old.modified
            and new.stamp.is_no_later_than(old.stamp)
            and (new.numbered or not old.numbered)
        ]
        if later and not any(map(new.same_spectrum, peers)):  # a copy is no restart
            stale |= dict.fromkeys(later)
    return list(stale)
