"""What the public functions return."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from specstop.checkpoints.selection import MatrixInfo
from specstop.dynamics.rules import Status
from specstop.settings import Settings
from specstop.spectral.indicator import Indicator
from specstop.spectral.spectrum import Floats
from specstop.spectral.tail import TailFit


@dataclass(frozen=True)
class Checkpoint:
    """One row of a scan or fit. `no_fit` gives the reason where `fit` is None."""

    path: str | None
    position: int | None
    epoch: float | None
    step: int | None
    eigenvalues: Floats = field(repr=False, compare=False)
    fit: TailFit | None
    no_fit: str | None = None
    phase: str | None = None
    indicator: Indicator | None = None

    @property
    def n_eigenvalues(self) -> int:
        return len(self.eigenvalues)

    @property
    def lambda_max(self) -> float:
        return float(self.eigenvalues[-1])


@dataclass(frozen=True)
class Phase:
    phase: str
    first: int | None
    last: int | None


@dataclass(frozen=True)
class Peak:
    """Where the paper's indicator is largest over the whole run."""

    position: int | None
    x_min: float
    value: float


@dataclass(frozen=True)
class Verdict:
    """`position` is the checkpoint to keep; under `continue`, the best so far."""

    status: Status
    position: int | None
    path: str | None
    known_at: int | None
    reason_code: str
    reason: str

    @property
    def should_stop(self) -> bool:
        return self.status is Status.STOP


@dataclass(frozen=True)
class Skipped:
    path: str
    reason: str


@dataclass(frozen=True)
class Validation:
    """A metric at the recommended checkpoint beside the run's best. It never enters the verdict."""

    source: str
    metric: str
    value: float | None
    best: float
    best_position: float | None
    regret: float | None
    interpolated: bool
    curves: dict[str, tuple[Floats, Floats]] = field(repr=False, compare=False)


@dataclass(frozen=True)
class FitResult:
    """Also a sequence of its checkpoints. Their paths are relative to `run`."""

    run: str
    matrix: MatrixInfo
    unit: str
    settings: Settings
    checkpoints: tuple[Checkpoint, ...]
    skipped: tuple[Skipped, ...]
    warnings: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.checkpoints)

    def __iter__(self) -> Iterator[Checkpoint]:
        return iter(self.checkpoints)

    def __getitem__(self, index: int) -> Checkpoint:
        return self.checkpoints[index]

    def at(self, position: int | None) -> Checkpoint | None:
        return next((row for row in self.checkpoints if row.position == position), None)


@dataclass(frozen=True)
class ScanResult(FitResult):
    """`settings.x_min` is the number that the indicator used; `window`, where the rule looked."""

    phases: tuple[Phase, ...]
    peak: Peak | None
    window: tuple[int | None, int | None] | None
    verdict: Verdict
    cautions: tuple[str, ...] = ()
    validation: Validation | None = None
