"""Monitor: the verdict from inside a training loop."""

import logging
import sys
import warnings
from collections.abc import Mapping
from typing import Any, Unpack

from specstop.analysis.options import Options, split
from specstop.analysis.results import Checkpoint, Verdict
from specstop.analysis.scan import scan_row, verdict_of
from specstop.analysis.subject import Fits, Subject, assumptions
from specstop.checkpoints.loading import about
from specstop.checkpoints.log import Line, LogWriter, decode, encode
from specstop.checkpoints.positions import Stamp, arrange
from specstop.checkpoints.reading import Reading
from specstop.checkpoints.selection import choose
from specstop.dynamics.rules import decide
from specstop.errors import LogError, MatrixError, OptionError
from specstop.live.model import live_model
from specstop.settings import PATIENCE, check_count
from specstop.spectral.spectrum import NOT_FINITE, Floats, eigenvalues, eigenvalues_on


def is_first_rank() -> bool:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return bool(distributed.get_rank() == 0)
    return True


class Monitor:
    """Follows one matrix of a live model. It changes neither the model nor any random state.

    `matrix` says what is read, `verdict` is the verdict so far, and `latest` is the last
    position's row as in a scan. With `log`, it goes on from what that spectrum log holds.
    """

    def __init__(
        self,
        model: Any,
        matrix: str | None = None,
        *,
        unit: str = "epoch",
        patience: int = PATIENCE,
        **options: Unpack[Options],
    ) -> None:
        self._settings, self._read_options, work = split(options)
        check_count("patience", patience)
        if unit not in ("epoch", "step"):
            raise OptionError(f"unit is {unit!r}.", "choose epoch or step.")
        self._module, self._unit, self._patience, self._device = model, unit, patience, work.device
        with about("the model"):
            opened = live_model(model, self._read_options)
            self._target = choose(matrix, opened.targets)
            self.matrix = opened.describe(self._target)
        self._notes = opened.notes
        for note in (*opened.notes, *assumptions(self.matrix)):
            warnings.warn(note, stacklevel=2)

        self._fits = Fits(self._settings)
        self._from_zero = False
        self._writer = LogWriter(work.log) if work.log and is_first_rank() else None
        logged = self._writer.log.lines.values() if self._writer else ()
        own = [line.reading for line in logged if not line.dropped and self._is_own(line.reading)]
        self._history = sorted(own, key=self._position)
        self._decide()

    def update(self, position: int) -> Verdict:
        """Read the matrix, and return the verdict so far.

        A position that is not past the last one replaces the history from there on. If the
        matrix is sharded, every process must call this.
        """
        return self._observe(position, self._weights())

    def state_dict(self) -> dict[str, Any]:
        """The history as plain lists and numbers: the lines of a spectrum log."""
        return {"readings": [encode(Line(reading)) for reading in self._history]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        try:
            readings = [decode(record, "the state").reading for record in state["readings"]]
        except (KeyError, TypeError, ValueError, AttributeError):
            raise LogError(
                "this is not the state of a Monitor.", "pass its state_dict()."
            ) from None
        if other := next((reading for reading in readings if not self._is_own(reading)), None):
            raise MatrixError(
                f"the state is of another matrix or unit: {other.target.raw} {other.target.shape}.",
                f"this Monitor follows {self.matrix.key} by {self._unit}; make it as it was made.",
            )
        self._replace_history(readings)

    def _is_own(self, reading: Reading) -> bool:
        return (
            reading.target.identity == self._target.identity
            and reading.matrix is not None
            and reading.matrix.shape == self.matrix.shape
            and getattr(reading.stamp, self._unit) is not None
        )

    def _position(self, reading: Reading) -> float:
        return float(getattr(reading.stamp, self._unit))

    def _weights(self) -> Floats:
        with about("the model"):
            model = live_model(self._module, self._read_options)
            return model.read(model.find(self._target))

    def _observe(self, position: float, weights: Floats) -> Verdict:
        if isinstance(position, float) and position.is_integer():
            position = int(position)
        check_count("position", position, least=0)
        history = [reading for reading in self._history if self._position(reading) < position]
        try:
            spectrum = (
                eigenvalues_on(self._device, weights) if self._device else eigenvalues(weights)
            )
        except MatrixError:
            _warn(f"{self.matrix.name} {NOT_FINITE} at {self._unit} {position}, which is skipped.")
        else:
            by_epoch = self._unit == "epoch"
            stamp = (
                Stamp(int(position), from_zero=self._from_zero)
                if by_epoch
                else Stamp(step=int(position))
            )
            history.append(
                Reading(
                    "",
                    stamp,
                    self._target,
                    self.matrix,
                    spectrum,
                    numbered=False,
                    notes=self._notes,
                )
            )
        self._replace_history(history)
        return self.verdict

    def _replace_history(self, history: list[Reading]) -> None:
        old, new = set(self._history), set(history)
        lines = [Line(reading, dropped=True) for reading in self._history if reading not in new]
        lines += [Line(reading) for reading in history if reading not in old]
        self._history = history
        self._decide()
        try:
            if self._writer:
                self._writer.append(lines)
        except LogError as error:  # a full disk is no reason to end the training
            _warn(error.message)

    def _decide(self) -> None:
        _, places, _ = arrange([reading.stamp for reading in self._history])
        placed = list(zip(places, self._history, strict=True))
        trajectory = self._fits.trajectory(self._unit, placed)
        decision = decide(trajectory, self._settings, self._patience)
        self.verdict = verdict_of(trajectory, decision)
        subject = Subject("", self.matrix, self._unit, placed, (), ())
        last = len(placed) - 1
        self.latest: Checkpoint | None = (
            scan_row(subject, trajectory, decision, self._settings, last) if placed else None
        )


def _warn(message: str) -> None:
    try:
        warnings.warn(f"specstop: {message}", stacklevel=4)
    except UserWarning:  # warnings are errors here, and this must not end the training
        logging.getLogger("specstop").warning(message)
