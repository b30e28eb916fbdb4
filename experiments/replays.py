"""The verdict on spectra or on a training record that lie in no file."""

from collections.abc import Iterable

from specstop.commands.results import Checkpoint, ScanResult
from specstop.naming.targets import Target
from specstop.options import Settings
from specstop.rules.replay import Replay
from specstop.rules.verdict import Verdict
from specstop.run.clock import Counters
from specstop.run.ledger import Ledger
from specstop.run.reading import Reading
from specstop.run.record import TrainingRecord
from specstop.run.run import Run
from specstop.spectral.spectrum import Floats

MATRIX = Target("V")


def verdict_on_spectra(spectra: Iterable[tuple[Counters, Floats]], rule: str = "auto") -> Verdict:
    ledger = Ledger(settings := Settings(rule))
    for counters, values in spectra:
        ledger.append(Reading("", counters, MATRIX, eigenvalues=values))
    run = Run(
        clock=ledger.clock, saves=tuple(ledger.saves), spectra={MATRIX: tuple(ledger.spectra)}
    )
    return Replay(settings, MATRIX).catch_up(run).verdict()


def verdict_on_losses(rows: Floats, rule: str = "auto") -> Verdict:
    """Each row has a step, the epochs done, the loss and the learning rate."""
    return Replay(Settings(rule)).catch_up(Run(record=TrainingRecord(rows))).verdict()


def counters_of(result: ScanResult, row: Checkpoint) -> Counters:
    return Counters(row.position) if result.unit == "epoch" else Counters(step=row.position)
