"""A live model's History and its verdict: the inside of Monitor and of the callbacks."""

import logging
import sys
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from specstop.analysis.options import Options
from specstop.analysis.results import NO_MATRIX, Checkpoint
from specstop.analysis.run_summary import assumptions
from specstop.analysis.scan import scan_replay, scan_rows
from specstop.errors import LogError, MatrixError
from specstop.history.history import History
from specstop.history.lines import MALFORMED, decode, decode_record, encode, encode_record
from specstop.history.record import TrainingRecord
from specstop.history.snapshot import Snapshot, sample_of
from specstop.history.spectrum_log import SpectrumLog
from specstop.live.model import live_model
from specstop.rules import rule_class
from specstop.rules.verdict import Verdict
from specstop.runs.positions import Counters
from specstop.spectral.spectrum import NOT_FINITE, Floats, eigenvalues, eigenvalues_on
from specstop.weights.loading import about
from specstop.weights.selection import Target, choose

# Marks the looks of a rule that reads no weights, on a model that has no attention matrix.
STAND_IN = Target("none")


def is_first_rank() -> bool:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return bool(distributed.get_rank() == 0)
    return True


def warn(message: str) -> None:
    try:
        warnings.warn(f"specstop: {message}", stacklevel=4)
    except UserWarning:  # warnings are errors here, and this must not end the training
        logging.getLogger("specstop").warning(message)


class Tracker:
    from_zero = False  # the positions are the indices of epochs, as in Lightning

    def __init__(
        self, module: Any, matrix: str | None, unit: str, patience: int, options: Options
    ) -> None:
        self._module, self._options, self.unit = module, options, unit
        self._said: set[str] = set()
        self.notes: tuple[str, ...] = ()
        try:
            with about("the model"):
                model = live_model(module, options.read)
                self._target = choose(matrix, model.targets)
                self.matrix = model.describe(self._target)
            self._notes, self.notes = model.notes, (*model.notes, *assumptions(self.matrix))
            if model.notes:  # an adapter that cannot be merged must fail now, and not at a look
                with about("the model"):
                    model.read(self._target)
            if frozen := model.remark_if_frozen(self._target):
                self.notes += (frozen,)
        except MatrixError as error:
            if matrix:
                raise
            if rule_class(options.settings.rule).reads_weights:
                hint = f"{error.hint} Or pass rule='loss', which needs no matrix."
                raise MatrixError(error.message, hint) from None
            self._target, self._notes = STAND_IN, ()
            self.matrix = replace(NO_MATRIX, name=STAND_IN.key, key=STAND_IN.key, shape=(1, 1))
        self._log = (
            SpectrumLog.to_write(options.work.log)
            if options.work.log and is_first_rank()
            else SpectrumLog()
        )
        self.history = History(options.settings, self._journal)
        self.history.unit = unit
        self.history.load(s for s in self._log.snapshots if self._is_own(s))
        self.history.rebuild()
        self.history.set_record(self._log.record if self.history.checkpoints else TrainingRecord())
        self.replay = scan_replay(self.history, patience)
        self._decide()

    def _is_own(self, snapshot: Snapshot) -> bool:
        return (
            snapshot.target.identity == self._target.identity
            and (snapshot.matrix is None or snapshot.matrix.shape == self.matrix.shape)
            and getattr(snapshot.counters, self.unit) is not None
        )

    def _journal(self, snapshots: list[Snapshot]) -> None:
        try:
            self._log.append(snapshots)
        except LogError as error:  # a full disk is no reason to end the training
            self._say_once(error.message)

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warn(message)

    def _decide(self) -> Verdict:
        self.verdict = self.replay.catch_up().verdict()
        rows = scan_rows(self.replay)
        self.latest: Checkpoint | None = rows[-1] if rows else None
        return self.verdict

    def weights(self) -> Floats:
        """If the matrix is sharded this is a collective gather, so every process calls it."""
        if self._target is STAND_IN:
            return np.ones((1, 1))
        with about("the model"):
            model = live_model(self._module, self._options.read)
            return model.read(model.find(self._target))

    def span_to(self, position: int) -> tuple[float, float]:
        """The times of the last look, and of one at this position."""
        checkpoints = self.history.checkpoints
        if not checkpoints:
            return 0, position + (self.unit == "epoch" and (self.from_zero or position == 0))
        last = (self.history.not_finite or [checkpoints[-1].at])[-1]
        return last.time, position + last.time - (last.position or 0)

    def rewind(self, position: int) -> None:
        """Forget the looks from this position on, and the record since the last that is left."""
        revision, count = self.history.revision, len(self.history.checkpoints)
        self.history.rewind(position)
        if (revision, count) != (self.history.revision, len(self.history.checkpoints)):
            record = self.history.record
            kept = np.searchsorted(record.times(self.unit), self.span_to(position)[0] + 1e-9)
            self.history.set_record(replace(record, rows=record.rows[:kept]))
            self._decide()

    def observe(self, position: int, weights: Floats, record: TrainingRecord) -> Verdict:
        counters = (
            Counters(position, from_zero=self.from_zero)
            if self.unit == "epoch"
            else Counters(step=position)
        )
        snapshot = Snapshot("", counters, self._target, notes=self._notes)
        try:
            device = self._options.work.device
            spectrum = eigenvalues_on(device, weights) if device else eigenvalues(weights)
            snapshot = replace(
                snapshot, matrix=self.matrix, eigenvalues=spectrum, sample=sample_of(weights)
            )
        except MatrixError:
            self._say_once(f"{self.matrix.name} {NOT_FINITE}, and is skipped while it does.")
            snapshot = replace(snapshot, error=MatrixError(f"{NOT_FINITE}."))
        self.history.rewind(position)
        self.history.set_record(record)
        self.history.append(snapshot)
        if (
            len(self.history.checkpoints) == 2
            and self.history.frozen_since()
            and self._target is not STAND_IN
        ):
            self._say_frozen()
        try:
            self._log.keep(record)
        except LogError as error:
            self._say_once(error.message)
        return self._decide()

    def _say_frozen(self) -> None:
        others = [
            t for t in live_model(self._module, self._options.read).targets if t.name and t.trains
        ]
        others = [target for target in others if target.identity != self._target.identity]
        advice = f"Try {others[-1].label}." if others else "No other attention matrix trains."
        self._say_once(f"{self.matrix.name} has not changed since the first look. {advice}")

    def state(self, record: bool = True) -> dict[str, Any]:
        snapshots = sorted(self.history.snapshots(), key=lambda snapshot: snapshot.counters.key)
        state: dict[str, Any] = {"readings": [encode(snapshot) for snapshot in snapshots]}
        if record and len(self.history.record):
            state["record"] = encode_record(self.history.record)
        return state

    def restore(self, state: Mapping[str, Any]) -> None:
        try:
            snapshots = [decode(line, "the state") for line in state["readings"]]
            record = (
                decode_record(state["record"], TrainingRecord(), "the state")
                if "record" in state
                else TrainingRecord()
            )
        except MALFORMED:
            raise LogError(
                "this is not the state of a Monitor.", "pass its state_dict()."
            ) from None
        if other := next((s for s in snapshots if not self._is_own(s)), None):
            raise MatrixError(
                f"the state is of another matrix or unit: {other.target.raw} {other.target.shape}.",
                f"this Monitor follows {self.matrix.key} by {self.unit}; make it as it was made.",
            )
        known = sorted(self.history.snapshots(), key=lambda snapshot: snapshot.counters.key)
        pairs = enumerate(zip(known, snapshots, strict=False))
        shared = next(
            (i for i, (a, b) in pairs if a.counters != b.counters or not a.same_spectrum(b)),
            min(len(known), len(snapshots)),
        )
        if shared < len(known):
            self.history.rewind(getattr(known[shared].counters, self.unit))
        for snapshot in snapshots[shared:]:
            self.history.append(snapshot)
        self.history.set_record(record)
        self._decide()
