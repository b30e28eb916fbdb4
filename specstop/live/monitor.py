"""Monitor: the verdict from inside a training loop."""

import warnings
from collections.abc import Mapping
from typing import Any, SupportsFloat, Unpack

from specstop.analysis.options import Options
from specstop.analysis.results import Checkpoint
from specstop.errors import OptionError
from specstop.keywords import MonitorOptions, public
from specstop.live.losses import Losses
from specstop.live.tracker import Tracker
from specstop.rules.verdict import Verdict
from specstop.settings import check_count
from specstop.weights.selection import MatrixInfo


class Monitor:
    """Follows one matrix of a live model. It changes neither the model nor any random state.

    With `log`, it goes on from what that spectrum log holds.
    """

    @public
    def __init__(
        self,
        model: Any,
        matrix: str | None = None,
        *,
        unit: str = "epoch",
        **options: Unpack[MonitorOptions],
    ) -> None:
        checked = Options.of(options)
        if unit not in ("epoch", "step"):
            raise OptionError(f"unit is {unit!r}.", "choose epoch or step.")
        self.tracker = Tracker(model, matrix, unit, checked.settings.patience, checked)
        self._losses = Losses(unit, checked.record.steps_per_epoch)
        for note in self.tracker.notes:
            warnings.warn(note, stacklevel=2)

    @property
    def matrix(self) -> MatrixInfo:
        """What is read."""
        return self.tracker.matrix

    @property
    def verdict(self) -> Verdict:
        return self.tracker.verdict

    @property
    def latest(self) -> Checkpoint | None:
        """The last position's row, as in a scan."""
        return self.tracker.latest

    def record(
        self,
        loss: SupportsFloat,
        *,
        step: int | None = None,
        passes: float | None = None,
        learning_rate: float | None = None,
    ) -> None:
        """Note a batch's training loss, or the mean since the last call.

        Without `step` or `passes`, the losses are spread evenly up to the next `update`.
        """
        self._losses.add(loss, step, passes, learning_rate)

    def update(self, position: int) -> Verdict:
        """Read the matrix, and return the verdict so far.

        A position that is not past the last one replaces the history from there on. If the
        matrix is sharded, every process must call this.
        """
        if isinstance(position, float) and position % 1 == 0:
            position = int(position)
        check_count("position", position, least=0)
        tracker, weights = self.tracker, self.tracker.weights()
        tracker.rewind(position)
        record = self._losses.joined_to(tracker.history.record, *tracker.span_to(position))
        return tracker.observe(int(position), weights, record)

    def state_dict(self) -> dict[str, Any]:
        """The history as plain lists and numbers: the lines of a spectrum log."""
        return self.tracker.state() | self._losses.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.tracker.restore(state)
        self._losses.restore(state)
